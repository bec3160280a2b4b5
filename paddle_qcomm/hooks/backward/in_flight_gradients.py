"""Takes a gradient off its parameter while it travels, so that nothing else can write to it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import Tensor

from ...compression.parameters import Parameter
from ...paddle_compat import tensors
from ..swap import swapped


class InFlightGradient(ABC):
    """A gradient that is off its parameter. A later contribution starts a new one.

    A marker takes the gradient's place, and shows what the loop did to it. None would not.
    """

    def __init__(self, parameter: Parameter) -> None:
        self._tensor, self.gradient = parameter.tensor, parameter.dense_gradient()
        self.was_cleared = self.was_changed = False
        self._marker: Any = None

    @property
    @abstractmethod
    def late_gradient(self) -> Tensor | None:
        """What the parameter has been given since. Ask after `remove_marker`."""

    @abstractmethod
    def remove_marker(self) -> None: ...

    def end(self) -> None:
        self.remove_marker()
        if not self.was_cleared:
            if (late := self.late_gradient) is not None:
                self.gradient.add_(late)
            self._give_back()

    @abstractmethod
    def _give_back(self) -> None: ...


def detach_gradient(parameter: Parameter) -> InFlightGradient:
    has_master = getattr(parameter.tensor, "main_grad", None) is not None
    return _MasterGradient(parameter) if has_master else _PlainGradient(parameter)


class _PlainGradient(InFlightGradient):
    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter)
        # A slice is a tensor of its own, and keeps the memory that clearing lets go of.
        self.gradient = tensors.narrow(self.gradient, 0, self.gradient.shape[0])
        self._stock_clear = self._tensor.clear_gradient
        self._release_gradient()
        self._marker = paddle._C_ops.full([1], math.nan, self.gradient.dtype, self.gradient.place)
        self._tensor._copy_gradient_from(self._marker)
        self._address, self._undo = self._marker.data_ptr(), ExitStack()
        self._undo.enter_context(swapped(self._tensor, "clear_gradient", self._clear))

    @property
    def late_gradient(self) -> Tensor | None:
        return self._tensor.grad

    def remove_marker(self) -> None:
        if self._marker is None:
            return
        found, self._marker = self._tensor.grad, None
        if found is None:
            self.was_cleared = True
        elif found.inplace_version or found.data_ptr() != self._address:
            self.was_changed = True
        self._release_gradient()

    def end(self) -> None:
        self._undo.close()
        super().end()

    def _release_gradient(self) -> None:
        # Not the parameter's own method, which reports a clear as the loop's.
        Tensor.clear_gradient(self._tensor, False)

    def _clear(self, *args: Any, **kwargs: Any) -> None:
        self.remove_marker()
        self.was_cleared = True
        self._stock_clear(*args, **kwargs)

    def _give_back(self) -> None:
        self._tensor._copy_gradient_from(self.gradient)


class _MasterGradient(InFlightGradient):
    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter)
        self._tensor.main_grad = self._marker = _AbsentMaster(self, self._tensor)

    @property
    def late_gradient(self) -> Tensor | None:
        return self._tensor.main_grad

    def remove_marker(self) -> None:
        if self._marker is None:
            return
        if self._tensor.main_grad is self._marker:
            self._tensor.main_grad = None
        else:
            self.was_cleared = True
        self._marker = None

    def _give_back(self) -> None:
        self._tensor.main_grad = self.gradient


class _AbsentMaster:
    """Stands in for a master gradient, to which Paddle's hook adds before ours runs."""

    def __init__(self, detached: InFlightGradient, parameter: Tensor) -> None:
        self._detached, self._parameter = detached, parameter

    def add_(self, late: Tensor) -> None:
        self._detached.remove_marker()
        self._parameter.main_grad = tensors.copy_of(late.astype("float32"))

    def zero_(self) -> None:
        self._parameter.main_grad = None

    _clear = zero_

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"main_grad has no {name} while qcomm averages it. Call GradSync.wait() first, or "
            "set `overlap: false`."
        )
