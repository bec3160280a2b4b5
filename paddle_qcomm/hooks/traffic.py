"""Tells of all that Paddle sends, and of each optimizer update, and changes none of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer

from ..paddle_compat import tensors
from ..paddle_compat.collective_calls import collective_methods
from ..paddle_compat.layers import is_never_synced
from .swap import wrap_for_good, wrapped


@contextmanager
def around_collectives(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Turns each call on a process group into `wrapper(method, stock, process_group, ...)`."""
    with ExitStack() as stack:
        for name in collective_methods():
            stack.enter_context(
                wrapped(paddle.base.core.ProcessGroup, name, partial(wrapper, name))
            )
        yield


def watch_updates(listener: Callable[[Any, list[tuple[Tensor, Any]]], None]) -> None:
    """From now on, calls back before each update, with the optimizer and its gradients."""

    def apply(
        stock: Any,
        optimizer: Any,
        loss: Any,
        startup_program: Any,
        params_grads: Any,
        **kwargs: Any,
    ) -> Any:
        if paddle.in_dynamic_mode() and not kwargs.get("param_group_idx"):
            pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
            listener(optimizer, pairs)
        return stock(optimizer, loss, startup_program, params_grads, **kwargs)

    wrap_for_good(Optimizer, "_apply_optimize", apply)


class ReducerListener(Protocol):
    def reducing(self, group: Any, dtype: Any, nbytes: int) -> AbstractContextManager[None]: ...
    def backward_pass(self) -> AbstractContextManager[None]: ...


class _WatchedReducer:
    """Brackets the hook that Paddle's reducer has on each gradient, and in which it sends."""

    def __init__(self, wrapper: Any, listener: ReducerListener) -> None:
        shared = (one for one in wrapper.parameters() if one.trainable and not is_never_synced(one))
        weights = sorted(shared, key=tensors.nbytes_of)
        self._listener, self._group = listener, wrapper.group
        self._dtype = weights[-1].dtype if weights else None
        self._nbytes = sum(map(tensors.nbytes_of, weights))
        self.is_asked, self._open = False, ExitStack()

    def before_hook(self) -> None:
        nbytes, self.is_asked = self._nbytes if self.is_asked else 0, False
        self._open.enter_context(self._listener.reducing(self._group, self._dtype, nbytes))

    def after_hook(self) -> None:
        self._open.close()


def watch_reducers(listener: ReducerListener) -> None:
    """From now on, tells of `DataParallel`'s C++ reducer, whose calls never pass through Python."""
    by_wrapper: WeakKeyDictionary[Any, _WatchedReducer] = WeakKeyDictionary()

    def init_reducer(stock: Callable[[Any], None], wrapper: Any) -> None:
        watched = by_wrapper[wrapper] = _WatchedReducer(wrapper, listener)
        weights = [weight for weight in wrapper.parameters() if weight.trainable]
        # Paddle runs a gradient's hooks in the order in which they were added.
        for weight in weights:
            weight._register_backward_hook(watched.before_hook)
        stock(wrapper)
        for weight in weights:
            weight._register_backward_hook(watched.after_hook)

    def prepare(stock: Callable[..., None], reducer: Any, *args: Any) -> None:
        for wrapper, watched in by_wrapper.items():
            watched.is_asked |= wrapper._reducer is reducer
        stock(reducer, *args)

    def run_backward(stock: Callable[..., None], *args: Any) -> None:
        if not any(watched.is_asked for watched in by_wrapper.values()):
            return stock(*args)
        with listener.backward_pass():
            stock(*args)

    wrap_for_good(paddle.DataParallel, "init_reducer", init_reducer)
    wrap_for_good(paddle.base.core.EagerReducer, "prepare_for_backward", prepare)
    wrap_for_good(paddle.base.core.eager, "run_backward", run_backward)
