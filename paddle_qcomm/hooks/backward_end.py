"""Calls back at the end of a whole backward pass.

Paddle's own final hook also runs at the end of each pass that recompute nests inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from ..paddle_compat.versions import require
from .distributed import swapped

_callbacks: list[Callable[[], None]] = []
_patch = ExitStack()


@contextmanager
def after_each_backward(callback: Callable[[], None]) -> Iterator[None]:
    """Blocks may end in any order."""
    eager = paddle.base.core.eager
    require(eager, "run_backward")
    if not _callbacks:
        _patch.enter_context(swapped(eager, "run_backward", _calling_back(eager.run_backward)))
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        if not _callbacks:
            _patch.close()


def _calling_back(stock: Callable[..., None]) -> Callable[..., None]:
    depth = 0

    def run_backward(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        try:
            stock(*args, **kwargs)
            if depth == 1:
                for callback in list(_callbacks):
                    callback()
        finally:
            depth -= 1

    return run_backward
