"""Calls back at the end of a whole backward pass.

Paddle's own final hook also runs at the end of each pass that recompute nests inside it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from .swap import SharedHook, wrapped

_depth = 0


def _run_backward(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    global _depth
    _depth += 1
    try:
        stock(*args, **kwargs)
        for callback in BACKWARD_END.listeners * (_depth == 1):
            callback()
    finally:
        _depth -= 1


BACKWARD_END = SharedHook(lambda: wrapped(paddle.base.core.eager, "run_backward", _run_backward))
