"""Gradients that combine by MAX, across micro-batches and across ranks."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from ..paddle_compat import tensors
from .parameters import Parameter


class RunningMax:
    """Keeps the maximum of a parameter's gradients, beside the sum that Paddle keeps."""

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self.value: Tensor | None = None

    def register(self) -> Any:
        tensor = self.parameter.tensor
        # A frozen parameter takes no hook, but may be unfrozen later.
        frozen, tensor.stop_gradient = tensor.stop_gradient, False
        handle = tensor.register_hook(self._on_gradient)
        tensor.stop_gradient = frozen
        return handle

    def store_in(self, gradient: Tensor, others_have_one: bool) -> None:
        """Make `gradient` this rank's candidate for the maximum, and start afresh."""
        if self.value is not None:
            candidate = self.value
        elif others_have_one:
            candidate = paddle.full_like(gradient, -math.inf, "float32")
        else:
            candidate = _comparable(gradient)
        paddle.assign(candidate.astype(gradient.dtype), gradient)
        self.value = None

    def _on_gradient(self, gradient: Tensor) -> None:
        with tensors.plain_ops():
            master = getattr(self.parameter.tensor, "main_grad", None)
            if gradient is not None and tensors.has_memory(gradient):
                latest = _comparable(gradient)
            elif master is not None:  # An earlier hook has moved the gradient there.
                latest = _comparable(master)
                master.zero_()
            else:
                return
            self.value = latest if self.value is None else paddle.maximum(self.value, latest)


def _comparable(gradient: Tensor) -> Tensor:
    """A copy in which NaN and -inf are +inf, since a maximum could drop them."""
    values = gradient if gradient.dtype == paddle.float64 else gradient.astype("float32")
    return paddle.where(values * 0.0 == 0, values, paddle.full_like(values, math.inf))
