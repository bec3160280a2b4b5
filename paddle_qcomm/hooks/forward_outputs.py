"""Follows a model's outputs, to tell whether a further backward pass could come through them."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import paddle
from paddle import Tensor

from .backward_end import BACKWARD_PASS


class ForwardOutputs:
    """The outputs of some forward passes. It keeps neither them nor their graphs alive."""

    def __init__(self) -> None:
        self.unreached: WeakSet[_Mark] = WeakSet()
        """Only the graph holds a mark, so it leaves this set when the loop drops the output."""
        self.were_reached = False
        """Whether a backward pass has come through one, since the owner last reset this."""

    def watch(self, outputs: Any) -> None:
        for output in paddle.utils.flatten(outputs):
            if isinstance(output, Tensor) and not (output.stop_gradient or output.is_leaf):
                self.unreached.add(mark := _Mark(self))
                output.register_hook(mark)

    @property
    def may_be_reached(self) -> bool:
        """Whether the loop could run another backward pass through one."""
        return BACKWARD_PASS.retains_graph or bool(self.unreached)


class _Mark:
    def __init__(self, outputs: ForwardOutputs) -> None:
        self._outputs = outputs

    def __call__(self, gradient: Tensor) -> None:
        if BACKWARD_PASS.is_running:
            self._outputs.were_reached = True
            self._outputs.unreached.discard(self)
