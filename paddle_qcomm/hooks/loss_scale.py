"""Keeps a `GradScaler` and our sync in step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..comm.exact import exact_all_reduce
from ..comm.transport import Transport
from ..compression.gradient_channel import GradientChannel
from ..paddle_compat import tensors
from ..paddle_compat.optimizers import parameters_in
from ..paddle_compat.versions import require
from .swap import SharedHook, swapped, wrapped


@dataclass(eq=False)
class _ScaledModel:
    """The gradients of one model. Several models may share a scaler."""

    channel: GradientChannel
    sums_come_first: bool
    island: Callable[[], Transport | None]
    is_unscaled: bool = False


class _ScalerHook(SharedHook):
    """Wraps one scaler's methods, for listeners of the type `_ScaledModel`."""

    def __init__(self, scaler: Any) -> None:
        require(scaler, "_unscale", "_enable", "_scale", "_update")
        super().__init__(self._wrap)
        self._scaler: Any = weakref.ref(scaler)
        # Reading it waits for the device, so that happens once in a step.
        self._scale_now = functools.cache(lambda: float(self._scaler()._scale))

    def scale_of(self, model: _ScaledModel) -> float:
        is_scaled = self._scaler()._enable and (model.sums_come_first or not model.is_unscaled)
        return self._scale_now() if is_scaled else 1.0

    @contextmanager
    def _wrap(self) -> Iterator[None]:
        scaler = self._scaler()
        self._scale_now.cache_clear()
        # Fleet gives a scaler its own method, which knows master gradients and the other ranks.
        unscale = functools.partial(self._unscale, "_unscale" not in vars(scaler))
        with wrapped(scaler, "_unscale", unscale), wrapped(scaler, "_update", self._update):
            yield

    def _unscale(self, is_plain: bool, stock: Callable[[Any], None], optimizer: Any) -> None:
        scaler, models = self._scaler(), self._models_of(optimizer)
        if not scaler._enable:
            return
        maxima = [
            gradient
            for model in models
            for maximum in model.channel.policy.maxima.values()
            if model.sums_come_first and (gradient := maximum.parameter.gradient) is not None
        ]
        kept = list(map(tensors.copy_of, maxima))
        with _all_reduce_within(group := models[0].island()):
            stock(optimizer)
        for model in models:
            model.is_unscaled = True
        # Under DiLoCo an island's ranks see the same gradients, and other islands need not skip.
        world = None if models[0].channel.config.diloco else Transport.of()
        with tensors.plain_ops():
            if is_plain:
                scaler._found_inf = _found_anywhere(scaler, optimizer, group or world)
            for gradient, before in zip(maxima, kept):
                paddle.assign(before, gradient)

    def _update(self, stock: Callable[[], None]) -> None:
        stock()
        self._scale_now.cache_clear()
        for model in self.listeners:
            model.is_unscaled = False

    def _models_of(self, optimizer: Any) -> list[_ScaledModel]:
        """The models that the optimizer updates. All, if it holds only buffers or slices."""
        if len(self.listeners) == 1:
            return self.listeners
        updated = set(map(id, parameters_in(optimizer)))
        return [
            model
            for model in self.listeners
            if any(id(weight.tensor) in updated for weight in model.channel.policy.parameters)
        ] or self.listeners


_HOOKS: weakref.WeakKeyDictionary[Any, _ScalerHook] = weakref.WeakKeyDictionary()


@contextmanager
def track_loss_scale(
    scaler: Any,
    channel: GradientChannel,
    sums_come_first: bool,
    island: Callable[[], Transport | None] = lambda: None,
) -> Iterator[None]:
    """Tells the channel the scale, and makes all ranks skip the same steps.

    `sums_come_first` is true if gradients are always summed before they are unscaled. `island`
    returns the ranks that skip a step together, if those are not all.
    """
    hook = _HOOKS.setdefault(scaler, _ScalerHook(scaler))
    model = _ScaledModel(channel, sums_come_first, island)
    with hook.listening(model), swapped(channel, "loss_scale", lambda: hook.scale_of(model)):
        yield


def _all_reduce_within(group: Transport | None) -> AbstractContextManager[None]:
    """Confines to `group` the all-reduce by which fleet's scalers ask all ranks for an overflow."""
    if group is None:
        return nullcontext()
    return swapped(dist, "all_reduce", lambda flag, op, **_: exact_all_reduce(flag, op, group))


def _found_anywhere(scaler: Any, optimizer: Any, world: Transport | None) -> Tensor:
    """Whether a gradient overflowed. Paddle's plain scaler misses masters and others' experts."""
    found = scaler._found_inf.astype("int32")
    masters = [getattr(weight, "main_grad", None) for weight in parameters_in(optimizer)]
    if masters := [master for master in masters if master is not None]:
        _, in_masters = paddle._C_ops.check_finite_and_unscale_(masters, scaler._scale)
        found = found + in_masters.astype("int32")
    if world:
        exact_all_reduce(found, ReduceOp.MAX, world)
    return found.astype("bool")
