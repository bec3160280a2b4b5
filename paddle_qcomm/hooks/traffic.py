"""Tells of all that Paddle sends, and of each optimizer update, and changes none of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer

from ..paddle_compat import tensors
from ..paddle_compat.collective_calls import collective_methods
from ..paddle_compat.layers import is_never_synced, sparse_weights
from ..paddle_compat.optimizers import parameters_in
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


def watch_updates(listener: Callable[[Any, list[Tensor]], None]) -> None:
    """From now on, calls back before each update, with the optimizer and its weights."""
    groups_done: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def notice(
        optimizer: Any, loss: Any, startup_program: Any, params_grads: Any, *_: Any, **__: Any
    ) -> None:
        if not isinstance(params_grads, dict):
            return listener(optimizer, [weight for weight, _ in params_grads])
        # An update takes one call for each group, and AdamW does not say which group that is.
        done = groups_done.get(optimizer, 0)
        groups_done[optimizer] = (done + 1) % len(optimizer._param_groups)
        if not done:
            listener(optimizer, list(parameters_in(optimizer)))

    def apply(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            notice(*args, **kwargs)
        return stock(*args, **kwargs)

    wrap_for_good(Optimizer, "_apply_optimize", apply)


class ReducerListener(Protocol):
    def reducing(self, group: Any, dtype: Any, nbytes: int) -> AbstractContextManager[None]: ...
    def gathering_rows(self, group: Any, nbytes: int) -> AbstractContextManager[None]: ...
    def backward_pass(self) -> AbstractContextManager[None]: ...


class _WatchedReducer:
    """Brackets the hook that Paddle's reducer has on each gradient, and in which it sends."""

    def __init__(self, wrapper: Any, listener: ReducerListener) -> None:
        self._sparse = {id(weight) for weight in sparse_weights(wrapper).values()}
        shared = (one for one in wrapper.parameters() if one.trainable and not is_never_synced(one))
        dense = sorted(
            (one for one in shared if id(one) not in self._sparse), key=tensors.nbytes_of
        )
        self._listener, self._group = listener, wrapper.group
        self._dtype = dense[-1].dtype if dense else None
        self._nbytes = sum(map(tensors.nbytes_of, dense))
        self.is_asked = self.is_syncing = False
        self._open = ExitStack()

    def before_hook_of(self, weight: Tensor) -> Callable[[], None]:
        is_sparse = id(weight) in self._sparse
        return partial(self._before_rows, ref(weight)) if is_sparse else self._before_dense

    def after_hook(self) -> None:
        self._open.close()

    def _before_dense(self) -> None:
        nbytes, self.is_asked = self._nbytes if self.is_asked else 0, False
        self._open.enter_context(self._listener.reducing(self._group, self._dtype, nbytes))

    def _before_rows(self, weak: Callable[[], Any]) -> None:
        weight = weak()
        if self.is_syncing and weight.grad is not None and weight.grad.is_selected_rows():
            nbytes = len(weight.grad.rows()) * tensors.nbytes_of(weight) // len(weight)
            self._open.enter_context(self._listener.gathering_rows(self._group, nbytes))


def watch_reducers(listener: ReducerListener) -> None:
    """From now on, tells of `DataParallel`'s C++ reducer, whose calls never pass through Python."""
    by_wrapper: WeakKeyDictionary[Any, _WatchedReducer] = WeakKeyDictionary()

    def init_reducer(stock: Callable[[Any], None], wrapper: Any) -> None:
        watched = by_wrapper[wrapper] = _WatchedReducer(wrapper, listener)
        weights = [weight for weight in wrapper.parameters() if weight.trainable]
        # Paddle runs a gradient's hooks in the order in which they were added.
        for weight in weights:
            weight._register_backward_hook(watched.before_hook_of(weight))
        stock(wrapper)
        for weight in weights:
            weight._register_backward_hook(watched.after_hook)

    def prepare(stock: Callable[..., None], reducer: Any, *args: Any) -> None:
        for wrapper, watched in by_wrapper.items():
            watched.is_asked |= wrapper._reducer is reducer
        stock(reducer, *args)

    def run_backward(stock: Callable[..., None], *args: Any) -> None:
        for watched in by_wrapper.values():
            watched.is_syncing = watched.is_asked
        if not any(watched.is_asked for watched in by_wrapper.values()):
            return stock(*args)
        with listener.backward_pass():
            stock(*args)

    wrap_for_good(paddle.DataParallel, "init_reducer", init_reducer)
    wrap_for_good(paddle.base.core.EagerReducer, "prepare_for_backward", prepare)
    wrap_for_good(paddle.base.core.eager, "run_backward", run_backward)
