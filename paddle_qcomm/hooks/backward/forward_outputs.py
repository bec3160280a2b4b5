"""Follows a model's outputs, to tell whether a further backward pass could come through them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any
from weakref import WeakSet

from paddle import Tensor

from .end import BACKWARD_PASS


class ForwardOutputs:
    """The outputs of some forward passes. It keeps neither them nor their graphs alive."""

    def __init__(self) -> None:
        self.unreached: WeakSet[_OutputHook] = WeakSet()
        """The hooks of unreached outputs. Only the graph holds one, so it goes with its output."""
        self.were_reached = False
        """Whether a backward pass has come through one, since the owner last reset this."""

    def watch(self, outputs: Any) -> None:
        forward = _Forward()
        for output in tensors_in(outputs):
            if not (output.stop_gradient or output.is_leaf):
                self.unreached.add(hook := _OutputHook(self, forward))
                output.register_hook(hook)

    @property
    def may_be_reached(self) -> bool:
        """Whether the loop could run another backward pass through one."""
        return BACKWARD_PASS.retains_graph or bool(self.unreached)

    @property
    def has_unreached_forward(self) -> bool:
        """Whether the loop holds the outputs of a forward pass, of which it has used none."""
        return any(not hook.forward.is_reached for hook in self.unreached)


class _Forward:
    is_reached = False


class _OutputHook:
    def __init__(self, outputs: ForwardOutputs, forward: _Forward) -> None:
        self._outputs, self.forward = outputs, forward

    def __call__(self, gradient: Tensor) -> None:
        if BACKWARD_PASS.is_running:
            self._outputs.were_reached = self.forward.is_reached = True
            self._outputs.unreached.discard(self)


def tensors_in(outputs: Any, objects: int = 3) -> Iterator[Tensor]:
    """Yields the tensors in containers, and in attributes of objects nested `objects` deep."""
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, (Mapping, list, tuple)):
        for inner in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from tensors_in(inner, objects)
    elif objects and is_dataclass(outputs):  # It may have slots.
        yield from tensors_in(
            [getattr(outputs, one.name, None) for one in fields(outputs)], objects - 1
        )
    elif objects and not callable(outputs):
        yield from tensors_in(getattr(outputs, "__dict__", ()), objects - 1)
