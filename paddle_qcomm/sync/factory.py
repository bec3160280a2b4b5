"""Makes the strategy for a job, whichever way qcomm was turned on."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn

from ..comm.exact import exact_broadcast
from ..comm.transport import Transport
from ..config import ConfigLike
from ..config.names import AUTO, LOSSLESS
from ..hooks.backward.reducer import reducer_turned_off
from ..hooks.loss_scale import track_loss_scale
from ..paddle_compat import tensors
from ..paddle_compat.layers import inside_wrapper, shared_state
from ..paddle_compat.topology import Topology
from ..paddle_compat.versions import warn_if_untested
from .activations.exchanges import Activations
from .agreement import agree_on_activations, agree_on_job, agree_on_setup
from .data_parallel.strategy import DataParallelStrategy
from .diloco.islands import Islands
from .diloco.outer_loop import OuterLoop
from .diloco.replica import Replica
from .diloco.replicated import ReplicatedDiLoCo
from .diloco.sharded import SelfDrivenShardedDiLoCo, ShardedDiLoCo
from .diloco.strategy import island_config
from .sharded.self_driven import SelfDrivenSharding
from .sharded.strategy import ShardedStrategy
from .strategy import Strategy
from .topology import refuse_unsupported

_DRIVERS_THAT_COUNT_STEPS = "GradSync", "Trainer"


@dataclass(frozen=True)
class Job:
    """What a training loop has given us."""

    driver: str
    """What will call the strategy: GradSync, Trainer, or something that has no optimizer."""
    model: nn.Layer
    optimizer: Any = None
    scaler: Any = None
    topology: Topology = field(default_factory=Topology.current)
    sharded: nn.Layer | None = None
    """The model as Paddle's sharding has wrapped it. None if each rank holds all gradients."""
    group: Any = None
    broadcast: bool = False
    why_no_overlap: str = ""


def make_strategy(job: Job, source: ConfigLike) -> Strategy:
    """Agree on the config, and install the strategy. All ranks call it at the same point."""
    strategy = _replicated(job, source) if job.sharded is None else _sharded(job, source)
    # The ranks of a split model have compared their configs only with their replicas.
    is_split = job.topology.splits_model or job.topology.sep > 1
    must_compare = is_split and job.sharded is None and job.driver in _DRIVERS_THAT_COUNT_STEPS
    if must_compare or strategy.channel.config.activation_settings:
        with ExitStack() as on_error:
            on_error.callback(strategy.close)
            _add_activations(strategy, job)
            on_error.pop_all()
    return strategy


def _add_activations(strategy: Strategy, job: Job) -> None:
    if world := Transport.of():  # They also pass between ranks that share no gradients.
        agree_on_activations(strategy.channel.config, world)
        if strategy.channel.config.activation_settings:
            activations = Activations(strategy.channel.policy)
            activations.add_model(job.model)
            strategy.send_activations(activations)


def _sharded(job: Job, source: ConfigLike) -> Strategy:
    config, in_trainer = agree_on_job(job.model, source, job.topology), job.driver == "Trainer"
    parts = job.model, job.sharded, job.optimizer, config, job.topology
    if config.diloco and job.driver in _DRIVERS_THAT_COUNT_STEPS:
        return (ShardedDiLoCo if in_trainer else SelfDrivenShardedDiLoCo)(*parts, job.scaler)
    strategy = (ShardedStrategy if in_trainer else SelfDrivenSharding)(*parts)
    if job.scaler is not None:
        strategy.undo.enter_context(track_loss_scale(job.scaler, strategy.channel, False))
    return strategy


def _replicated(job: Job, source: ConfigLike) -> Strategy:
    model, group, topology = job.model, job.group, job.topology
    driver, scaler = job.driver, job.scaler
    warn_if_untested()
    wrapper = model if isinstance(model, paddle.DataParallel) else None
    if wrapper is not None:
        model, group = inside_wrapper(wrapper), group or wrapper.group
    refuse_unsupported(model, topology, group)
    inside = world = Transport.of(group)
    inner = config = agree_on_setup(model, source, world, topology)
    if world and world.size == 1 and not config.diloco:  # Under pure tensor or pipeline parallel.
        inside = world = None
    if config.diloco and driver not in _DRIVERS_THAT_COUNT_STEPS:
        raise ValueError(f"`diloco` needs a Trainer or GradSync, since {driver} has no optimizer")
    if config.diloco and job.optimizer is None:
        raise TypeError("with `diloco`, pass the optimizer to GradSync, as `optimizer=`")
    if config.weights not in (None, "none", LOSSLESS, AUTO):
        warnings.warn(f"`weights: {config.weights}` has no effect without sharding", stacklevel=4)
    islands = Islands(world, config.diloco, topology) if world and config.diloco else None
    if islands:
        inside, inner = islands.own, island_config(config)
    if world and job.broadcast:
        with tensors.plain_ops():
            for tensor in shared_state(model).values():
                exact_broadcast(tensor.detach(), world)
    strategy: Strategy
    strategy = island = DataParallelStrategy(
        model, inner, topology, inside, driver == "Trainer", job.why_no_overlap
    )
    undo = island.undo
    with ExitStack() as on_error:
        on_error.callback(island.close)
        if scaler is not None:
            undo.enter_context(track_loss_scale(scaler, island.channel, sums_come_first=True))
        if world and wrapper is not None:
            island.hooks.enter_context(reducer_turned_off(wrapper))
        if islands:
            trainable = [weight for weight in island.parameters if weight.is_trainable]
            replica = Replica(trainable, job.optimizer, scaler)
            strategy = ReplicatedDiLoCo(island, OuterLoop(config, replica, islands), topology)
        # One rank alone trains right whatever its loop leaves out. The others call no wait().
        if world and driver in _DRIVERS_THAT_COUNT_STEPS:
            island.hooks.enter_context(island.guard.watching())
        on_error.pop_all()
    return strategy


def data_parallel_part(strategy: Strategy) -> DataParallelStrategy:
    """The part of a replicated strategy that averages in each step. Without DiLoCo, all of it."""
    part = strategy.island if isinstance(strategy, ReplicatedDiLoCo) else strategy
    assert isinstance(part, DataParallelStrategy)
    return part
