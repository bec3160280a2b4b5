"""Picks the strategy for the way in which a Trainer runs in parallel, or refuses that way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from ..config import ConfigLike
from ..hooks.manual_all_reduce import redirect_data_all_reduce
from ..hooks.wrappers import pipeline_all_reduces_turned_off
from ..paddle_compat.topology import Topology
from ..paddle_compat.trainers import is_trainer_class
from ..sync.agreement import agree_on_job
from ..sync.factory import Job, data_parallel_part, make_strategy
from ..sync.strategy import Strategy


def refuse_other_modes(args: Any) -> None:
    if getattr(args, "enable_auto_parallel", False) and args.world_size > 1:
        raise NotImplementedError(
            "qcomm cannot compress auto parallel, in which Paddle's compiler places the "
            "collectives. Turn that off, or train without qcomm."
        )


def strategy_for(
    trainer: Any, config: ConfigLike, broadcast: bool, on_manual_all_reduce: Callable[[], None]
) -> Strategy:
    """Install the strategy for a Trainer's mode.

    In data parallel the stock Trainer still wraps the model, so subclasses find what they expect
    and a resumed run gets rank 0's weights. Only its reducer and the manual all-reduce rest.
    """
    topology, model = Topology.current(), trainer.model_wrapped
    scaler = trainer.scaler if trainer.do_grad_scaling else None
    has_experts = getattr(trainer.args, "use_expert_parallel", False)
    if has_experts and agree_on_job(trainer.model, config, topology).diloco:
        raise NotImplementedError("diloco cannot be used with experts that ranks share")
    job = Job("Trainer", trainer.model, trainer.optimizer, scaler, topology, broadcast=broadcast)
    if topology.sharding > 1:
        return make_strategy(replace(job, sharded=model), config)
    # Fleet's wrappers have no reducer, and sync by the manual all-reduce alone.
    is_hybrid = isinstance(model, MetaParallelBase)
    if trainer.args.world_size > 1 and not (is_hybrid or isinstance(model, paddle.DataParallel)):
        raise NotImplementedError(
            "qcomm expects the Trainer to wrap the model in DataParallel or one of fleet's, but "
            f"{type(trainer).__name__} trains a {type(model).__name__}, whose own sync "
            "it cannot turn off."
        )
    why_no_overlap = ""
    if is_hybrid and hasattr(model, "train_batch"):
        why_no_overlap = "the model runs all its micro-batches in one call"
    elif not _has_stock_training_step(trainer):
        why_no_overlap = "this Trainer's own training_step may read the gradients"
    inner, group = trainer.model if is_hybrid else model, topology.replica_group
    job = replace(job, model=inner, group=group, why_no_overlap=why_no_overlap)
    strategy = make_strategy(job, config)
    island = data_parallel_part(strategy)
    island.hooks.enter_context(pipeline_all_reduces_turned_off(model))
    if trainer.args.world_size > 1:
        ours = [parameter.tensor for parameter in island.parameters]
        island.hooks.enter_context(redirect_data_all_reduce(group, ours, on_manual_all_reduce))
    return strategy


def _has_stock_training_step(trainer: Any) -> bool:
    stock: Any = next(filter(is_trainer_class, reversed(type(trainer).__mro__)))
    return getattr(trainer.training_step, "__func__", None) is stock.training_step
