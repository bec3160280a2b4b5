"""Picks the strategy for the way in which a Trainer runs in parallel, or refuses that way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from ..config import ConfigLike
from ..hooks.loss_scale import track_loss_scale
from ..hooks.manual_all_reduce import redirect_data_all_reduce
from ..paddle_compat.topology import Topology
from ..paddle_compat.versions import degree, has_pipeline_option
from ..sync.agreement import agree_on_job
from ..sync.replicated import replicated
from ..sync.sharded.strategy import ShardedStrategy
from ..sync.strategy import Strategy

_OTHER_MODES = {
    "sep_parallel_degree": "sep parallel",
    "context_parallel_degree": "context parallel",
    "expert_parallel_degree": "expert parallel groups",
}


def refuse_other_modes(args: Any) -> None:
    modes = [mode for name, mode in _OTHER_MODES.items() if degree(args, name) > 1]
    if getattr(args, "enable_auto_parallel", False):
        modes.append("auto parallel")
    if degree(args, "pipeline_parallel_degree") > 1 and degree(args, "data_parallel_degree") > 1:
        # Either one makes the pipeline all-reduce its own buffers during the backward pass.
        overlaps = ("dp_comm_overlap", "sharding_comm_overlap")
        modes += [f"enable_{option}" for option in overlaps if has_pipeline_option(args, option)]
    if modes and args.world_size > 1:
        raise NotImplementedError(
            "qcomm compresses data parallel and sharding, alone or beside tensor and pipeline "
            f"parallel, and this job uses {' and '.join(modes)}. Turn that off, or train without "
            "qcomm."
        )


def strategy_for(
    trainer: Any, config: ConfigLike, broadcast: bool, on_manual_all_reduce: Callable[[], None]
) -> Strategy:
    """In data parallel the stock Trainer still wraps the model, so subclasses find what they expect
    and a resumed run gets rank 0's weights. Only its reducer and the manual all-reduce rest."""
    topology, model = Topology.current(), trainer.model_wrapped
    scaler = trainer.scaler if trainer.do_grad_scaling else None
    if topology.sharding > 1:
        settings = agree_on_job(trainer.model, config, topology)
        sharded = ShardedStrategy(trainer.model, model, trainer.optimizer, settings, topology)
        if scaler is not None:
            sharded.undo.enter_context(track_loss_scale(scaler, sharded.channel, False))
        return sharded
    # Tensor and pipeline parallel have no reducer, and sync by the manual all-reduce alone.
    wrapper = MetaParallelBase if topology.splits_model else paddle.DataParallel
    if trainer.args.world_size > 1 and not isinstance(model, wrapper):
        raise NotImplementedError(
            f"qcomm expects the Trainer to wrap the model in {wrapper.__name__}, but "
            f"{type(trainer).__name__} trains a {type(model).__name__}, whose own sync "
            "it cannot turn off."
        )
    model, group = trainer.model if topology.splits_model else model, topology.replica_group
    strategy, island = replicated(model, config, group, broadcast, scaler, trainer.optimizer, True)
    if strategy.channel.config.diloco and getattr(trainer.args, "use_expert_parallel", False):
        strategy.close()
        raise NotImplementedError("diloco cannot be used with experts that ranks share")
    if trainer.args.world_size > 1:
        ours = [parameter.tensor for parameter in island.parameters]
        strategy.undo.enter_context(redirect_data_all_reduce(group, ours, on_manual_all_reduce))
    return strategy
