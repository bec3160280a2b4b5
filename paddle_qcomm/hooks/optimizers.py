"""Tells of each optimizer step, and of each gradient that is cleared."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer
from paddle.optimizer import Optimizer

from ..paddle_compat.optimizers import nested_optimizers, parameters_in
from .swap import SharedHook, wrapped


def before_each_update(
    optimizer: Any, callback: Callable[[], None]
) -> AbstractContextManager[None]:
    """Calls back before each update, after all that the optimizer's wrappers do to gradients."""
    *_, innermost = nested_optimizers(optimizer)
    return preceded_by(innermost, "_apply_optimize", lambda *args, **kwargs: callback())


def preceded_by(
    owner: object, name: str, notice: Callable[..., Any]
) -> AbstractContextManager[None]:
    def wrapper(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        notice(*args, **kwargs)
        return stock(*args, **kwargs)

    return wrapped(owner, name, wrapper)


@contextmanager
def _install() -> Iterator[None]:
    # Hooks on classes: GradSync gets no optimizer, and a copy of a model would copy an attribute.
    with (
        preceded_by(Optimizer, "_apply_optimize", _notice_update),
        preceded_by(EagerParamBase, "clear_gradient", _notice_clearing),
        preceded_by(MixPrecisionOptimizer, "clear_grad", _notice_clearing_of_masters),
    ):
        yield


OPTIMIZER_EVENTS = SharedHook(_install)
"""Calls each listener's `before_update(weights)` and `before_clearing(weight)`."""


@contextmanager
def _install_step_starts() -> Iterator[None]:
    scaler, kinds = paddle.amp.GradScaler, [Optimizer]
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child not in kinds]
    with ExitStack() as stack:
        for kind in (*kinds, MixPrecisionOptimizer):
            for name in {"step", "minimize"} & vars(kind).keys():
                stack.enter_context(wrapped(kind, name, _start_step))
        for name in ("step", "minimize", "unscale_"):
            stack.enter_context(wrapped(scaler, name, _start_scaled_step))
        yield


STEP_STARTS = SharedHook(_install_step_starts)
"""Calls each listener with the optimizer, before that or its loss scaler looks at any gradient."""
_is_stepping = False


def _start_step(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    with _stepping(optimizer):
        return stock(optimizer, *args, **kwargs)


def _start_scaled_step(
    stock: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    with _stepping(optimizer):
        return stock(scaler, optimizer, *args, **kwargs)


@contextmanager
def _stepping(optimizer: Any) -> Iterator[None]:
    """Tells the listeners of a step once, though a scaler's optimizer may call another."""
    global _is_stepping
    was_stepping, _is_stepping = _is_stepping, True
    try:
        if not was_stepping and paddle.in_dynamic_mode():
            for listener in list(STEP_STARTS.listeners):
                listener(optimizer)
        yield
    finally:
        _is_stepping = was_stepping


def _notice_update(
    optimizer: Any, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any
) -> None:
    if paddle.in_dynamic_mode():
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        weights = [weight for weight, gradient in pairs if gradient is not None]
        for listener in OPTIMIZER_EVENTS.listeners:
            listener.before_update(weights)


def _notice_clearing(weight: paddle.Tensor, *args: Any, **kwargs: Any) -> None:
    if getattr(weight, "main_grad", None) is None:  # Else the gradient that counts stays.
        for listener in OPTIMIZER_EVENTS.listeners:
            listener.before_clearing(weight)


def _notice_clearing_of_masters(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    for weight in parameters_in(optimizer):
        for listener in OPTIMIZER_EVENTS.listeners:
            listener.before_clearing(weight)
