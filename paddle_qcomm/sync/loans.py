"""Takes a gradient off its parameter while it travels, so that nothing else can write to it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from paddle import Tensor

from ..codecs import tensors
from ..collectives.patching import swapped
from .gradients import Parameter


class Loan:
    """Meanwhile the parameter has no gradient, and a later contribution starts a new one."""

    def __init__(self, parameter: Parameter) -> None:
        self._tensor, self._undo = parameter.tensor, ExitStack()
        self._is_master = getattr(self._tensor, "main_grad", None) is not None
        self.gradient = parameter.dense_gradient()
        self.was_cleared = False
        if self._is_master:
            self._tensor.main_grad = _AbsentMaster(self, self._tensor)
            return
        # A slice is a tensor of its own, and keeps the memory that clearing lets go of.
        self.gradient = self.gradient._slice(0, self.gradient.shape[0])
        stock_clear = self._tensor.clear_gradient
        stock_clear(False)

        def clear(*args: Any, **kwargs: Any) -> None:
            self.was_cleared = True
            stock_clear(*args, **kwargs)

        self._undo.enter_context(swapped(self._tensor, "clear_gradient", clear))

    @property
    def late(self) -> Tensor | None:
        """What the parameter has been given since."""
        late = self._tensor.main_grad if self._is_master else self._tensor.grad
        return late if isinstance(late, Tensor) else None

    def end(self) -> None:
        self._undo.close()
        if self.was_cleared:
            return
        if (late := self.late) is not None:
            self.gradient.add_(late)
        if self._is_master:
            self._tensor.main_grad = self.gradient
        else:
            self._tensor._copy_gradient_from(self.gradient)


class _AbsentMaster:
    """Takes what Paddle's hook and optimizers do to a master gradient. None would hide a clear."""

    def __init__(self, loan: Loan, parameter: Tensor) -> None:
        self._loan, self._parameter = loan, parameter

    def add_(self, late: Tensor) -> None:
        self._parameter.main_grad = tensors.copy_of(late.astype("float32"))

    def zero_(self) -> None:
        self._loan.was_cleared, self._parameter.main_grad = True, None

    _clear = zero_

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"main_grad has no {name} while qcomm averages it. Call GradSync.wait() first, or "
            "set `overlap: false`."
        )
