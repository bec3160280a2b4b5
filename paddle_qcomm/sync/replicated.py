"""Sets up the strategy for a model that each rank of a group holds whole."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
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
from .agreement import agree_on_setup
from .data_parallel.strategy import DataParallelStrategy
from .diloco.islands import Islands
from .diloco.outer_loop import OuterLoop
from .diloco.replica import Replica
from .diloco.replicated import ReplicatedDiLoCo
from .diloco.strategy import island_config
from .strategy import Strategy
from .topology import refuse_unsupported


def replicated(
    model: nn.Layer,
    source: ConfigLike,
    group: Any,
    broadcast: bool,
    scaler: Any,
    optimizer: Any,
    driver: str = "GradSync",
    why_no_overlap: str = "",
) -> tuple[Strategy, DataParallelStrategy]:
    """The strategy, and the part of it that averages in each step. Without DiLoCo, they are one.

    `driver` names what will call it: GradSync, Trainer, or something that has no optimizer.
    """
    warn_if_untested()
    topology = Topology.current()
    wrapper = model if isinstance(model, paddle.DataParallel) else None
    if wrapper is not None:
        model, group = inside_wrapper(wrapper), group or wrapper.group
    refuse_unsupported(model, topology, group)
    inside = world = Transport.of(group)
    inner = config = agree_on_setup(model, source, world, topology)
    if config.diloco and driver not in ("GradSync", "Trainer"):
        raise ValueError(f"`diloco` needs a Trainer or GradSync, since {driver} has no optimizer")
    if config.diloco and optimizer is None:
        raise TypeError("with `diloco`, pass the optimizer to GradSync, as `optimizer=`")
    if config.weights not in (None, "none", LOSSLESS, AUTO):
        warnings.warn(f"`weights: {config.weights}` has no effect without sharding", stacklevel=3)
    islands = Islands(world, config.diloco, topology) if world and config.diloco else None
    if islands:
        inside, inner = islands.own, island_config(config)
    if world and broadcast:
        with tensors.plain_ops():
            for tensor in shared_state(model).values():
                exact_broadcast(tensor.detach(), world)
    strategy: Strategy
    strategy = island = DataParallelStrategy(
        model, inner, topology, inside, driver == "Trainer", why_no_overlap
    )
    undo = island.undo
    with ExitStack() as on_error:
        on_error.callback(island.close)
        if scaler is not None:
            undo.enter_context(track_loss_scale(scaler, island.channel, sums_come_first=True))
        if world and wrapper is not None:
            undo.enter_context(reducer_turned_off(wrapper))
        if islands:
            trainable = [weight for weight in island.parameters if weight.is_trainable]
            replica = Replica(trainable, optimizer, scaler)
            strategy = ReplicatedDiLoCo(island, OuterLoop(config, replica, islands), topology)
        # One rank alone trains right whatever its loop leaves out. The others call no wait().
        if world and driver in ("GradSync", "Trainer"):
            undo.enter_context(island.guard.watching())
        on_error.pop_all()
    return strategy, island
