"""Keeps a `GradScaler` and our sync in step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..collectives.exact import exact_all_reduce
from ..collectives.transport import Transport
from ..compression.channel import Channel
from ..paddle_compat import tensors
from ..paddle_compat.optimizers import parameters_in
from ..paddle_compat.versions import require
from .swap import swapped


@contextmanager
def track_loss_scale(
    scaler: Any,
    channel: Channel,
    sums_come_first: bool,
    island: Callable[[], Transport | None] = lambda: None,
) -> Iterator[None]:
    """`sums_come_first` is true if gradients are always summed before they are unscaled.

    `island` returns the ranks that skip a step together, if those are not all.
    """
    require(scaler, "_unscale", "_enable", "_scale", "_update")
    stock_unscale, stock_update = scaler._unscale, scaler._update
    # Fleet gives a scaler its own method, which knows master gradients and the other ranks.
    is_plain, is_unscaled = "_unscale" not in vars(scaler), False

    # Under DiLoCo an island's ranks see the same gradients, and other islands need not skip.
    world = None if channel.config.diloco else Transport.of()
    # Reading it waits for the device, so that happens once in a step.
    scale_now = functools.cache(lambda: float(scaler._scale))

    def unscale(optimizer: Any) -> None:
        nonlocal is_unscaled
        if not scaler._enable:
            return
        maxima = [maximum.parameter.gradient for maximum in channel.policy.maxima.values()]
        maxima = [gradient for gradient in maxima if sums_come_first and gradient is not None]
        kept = list(map(tensors.copy_of, maxima))
        with _all_reduce_within(group := island()):
            stock_unscale(optimizer)
        is_unscaled = True
        with tensors.plain_ops():
            if is_plain:
                scaler._found_inf = _found_anywhere(scaler, optimizer, group or world)
            for gradient, before in zip(maxima, kept):
                paddle.assign(before, gradient)

    def update() -> None:
        nonlocal is_unscaled
        stock_update()
        is_unscaled = False
        scale_now.cache_clear()

    def scale_of_gradients() -> float:
        is_scaled = scaler._enable and (sums_come_first or not is_unscaled)
        return scale_now() if is_scaled else 1.0

    with (
        swapped(scaler, "_unscale", unscale),
        swapped(scaler, "_update", update),
        swapped(channel, "loss_scale", scale_of_gradients),
    ):
        yield


def _all_reduce_within(group: Transport | None) -> AbstractContextManager[None]:
    """Fleet's scalers ask all ranks of the job for an overflow."""
    if group is None:
        return nullcontext()
    return swapped(dist, "all_reduce", lambda flag, op, **_: exact_all_reduce(flag, op, group))


def _found_anywhere(scaler: Any, optimizer: Any, world: Transport | None) -> Tensor:
    """Paddle's plain scaler overlooks master gradients, and another rank's experts."""
    found = scaler._found_inf.astype("int32")
    masters = [getattr(weight, "main_grad", None) for weight in parameters_in(optimizer)]
    if masters := [master for master in masters if master is not None]:
        _, in_masters = paddle._C_ops.check_finite_and_unscale_(masters, scaler._scale)
        found = found + in_masters.astype("int32")
    if world:
        exact_all_reduce(found, ReduceOp.MAX, world)
    return found.astype("bool")
