"""Keeps `DataParallel`'s C++ reducer out of the way."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary, ref

import paddle

from ...paddle_compat.layers import sparse_weights
from ..swap import SharedHook, swapped, wrapped

_turned_off: WeakKeyDictionary[Any, SharedHook] = WeakKeyDictionary()


class _UnbuiltReducer:
    def __init__(self, wrapper: Any, build: Callable[[Any], None]) -> None:
        self._wrapper, self._build = wrapper, build
        self._trained = [weight for weight in wrapper.parameters() if not weight.stop_gradient]

    def prepare_for_backward(self, outputs: Any) -> None:
        # Paddle would never sync the parameters that have been frozen since the wrapping.
        frozen = [weight for weight in self._trained if weight.stop_gradient]
        for weight in frozen:
            weight.stop_gradient = False
        self._build(self._wrapper)
        for weight in frozen:
            weight.stop_gradient = True
        self._wrapper._reducer.prepare_for_backward(outputs)


def reducers_built_on_demand() -> AbstractContextManager[None]:
    """Makes each new `DataParallel` build its reducer only when it first needs one."""
    # A reducer's hooks cannot be removed, and while it is off, sparse gradients crash them.

    def put_off(build: Callable[[Any], None], wrapper: Any) -> None:
        wrapper._reducer = _UnbuiltReducer(wrapper, build)

    return wrapped(paddle.DataParallel, "init_reducer", put_off)


def reducer_turned_off(wrapper: Any) -> AbstractContextManager[None]:
    """Turns a wrapper's reducer off, until the last such block has ended, in whatever order."""
    _refuse_sparse_gradients(wrapper)
    weak = ref(wrapper)
    hook = SharedHook(lambda: swapped(weak(), "grad_need_sync", False))
    return _turned_off.setdefault(wrapper, hook).listening(None)


def _refuse_sparse_gradients(wrapper: Any) -> None:
    if isinstance(getattr(wrapper, "_reducer", None), (_UnbuiltReducer, type(None))):
        return
    for name in sparse_weights(wrapper._layers):
        raise NotImplementedError(
            f"DataParallel's reducer would crash on the sparse gradient of {name or 'weight'} "
            "while qcomm syncs. Give GradSync a model that was never wrapped, or pass the "
            "callback when you build the Trainer."
        )
