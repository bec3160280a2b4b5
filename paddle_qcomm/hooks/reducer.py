"""Keeps `DataParallel`'s C++ reducer out of the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from ..paddle_compat.versions import require
from .distributed import swapped

_blocks: Counter[int] = Counter()
_was_on: dict[int, bool] = {}


class _Unbuilt:
    def __init__(self, wrapper: Any, build: Callable[[Any], None]) -> None:
        self._wrapper, self._build = wrapper, build

    def prepare_for_backward(self, outputs: Any) -> None:
        self._build(self._wrapper)
        self._wrapper._reducer.prepare_for_backward(outputs)


@contextmanager
def reducers_built_on_demand() -> Iterator[None]:
    """A reducer's hooks cannot be removed, and while it is off, sparse gradients crash them."""
    require(paddle.DataParallel, "init_reducer")
    build = paddle.DataParallel.init_reducer

    def put_off(wrapper: Any) -> None:
        wrapper._reducer = _Unbuilt(wrapper, build)

    with swapped(paddle.DataParallel, "init_reducer", put_off):
        yield


@contextmanager
def reducer_turned_off(wrapper: Any) -> Iterator[None]:
    """Until the last of the blocks for this wrapper has ended, in whatever order they do."""
    key = id(wrapper)
    _was_on.setdefault(key, wrapper.grad_need_sync)
    _blocks[key] += 1
    wrapper.grad_need_sync = False
    try:
        yield
    finally:
        _blocks[key] -= 1
        if not _blocks[key]:
            del _blocks[key]
            wrapper.grad_need_sync = _was_on.pop(key)


def refuse_sparse_reducer(wrapper: Any) -> None:
    if isinstance(getattr(wrapper, "_reducer", None), (_Unbuilt, type(None))):
        return
    for name, layer in wrapper._layers.named_sublayers(include_self=True):
        if getattr(layer, "_sparse", False) and not layer.weight.stop_gradient:
            raise NotImplementedError(
                f"DataParallel's reducer would crash on the sparse gradient of {name or 'weight'} "
                "while qcomm syncs. Give GradSync a model that was never wrapped, or pass the "
                "callback when you build the Trainer."
            )
