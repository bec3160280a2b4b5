"""Calls back at the end of a whole backward pass, and tells whether one is running.

Paddle's own final hook also runs at the end of each pass that recompute nests inside it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle

from ..swap import SharedHook, wrapped


@dataclass
class BackwardPass:
    """The latest outermost pass. `paddle.grad` is none, as it stores no gradient."""

    is_running: bool = False
    retains_graph: bool = False


BACKWARD_PASS = BackwardPass()
"""The process's latest backward pass. It is up to date while `BACKWARD_END` has a listener."""
_depth = 0


def _run_backward(
    stock: Callable[..., None], roots: Any, gradients: Any, retain_graph: bool, *rest: Any
) -> None:
    global _depth
    _depth += 1
    try:
        if _depth > 1:
            return stock(roots, gradients, retain_graph, *rest)
        BACKWARD_PASS.is_running, BACKWARD_PASS.retains_graph = True, retain_graph
        try:
            stock(roots, gradients, retain_graph, *rest)
        finally:
            BACKWARD_PASS.is_running = False
        for callback in list(BACKWARD_END.listeners):
            callback()
    finally:
        _depth -= 1


BACKWARD_END = SharedHook(lambda: wrapped(paddle.base.core.eager, "run_backward", _run_backward))
