"""A model's parameters, with the names that rules match and the axis that tokens lie along."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import paddle
from paddle import Tensor, nn

from ..codecs.base import Codec
from ..codecs.pieces import Matrix
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from ..paddle_compat.layers import gradient_of, is_never_synced, parameters_by_every_name
from .token_axes import token_axes


@dataclass(frozen=True)
class Parameter:
    names: tuple[str, ...]  # A tied weight has more than one.
    tensor: Tensor
    token_axis: int | None
    """The axis of its tokens: 1 in a `[hidden, vocab]` head, 0 in other heads and embeddings."""

    @cached_property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_trainable(self) -> bool:
        return not self.tensor.stop_gradient

    @cached_property
    def count(self) -> int:
        return tensors.count_of(self.tensor)

    @property
    def gradient(self) -> Tensor | None:
        return gradient_of(self.tensor)

    def dense_gradient(self) -> Tensor:
        """The gradient in contiguous memory. Zeros if this rank did not use the parameter."""
        gradient = self.gradient
        if gradient is not None:
            # A transposed weight gets a strided gradient. This swaps its memory in place.
            return gradient.contiguous()
        if hasattr(self.tensor, "main_grad"):
            self.tensor.main_grad = self.zero_gradient()
        else:
            self.tensor.grad = self.zero_gradient()
        return self.gradient

    def zero_gradient(self) -> Tensor:
        """New zeros in the shape and dtype of its gradient."""
        is_master = hasattr(self.tensor, "main_grad")
        return paddle.zeros_like(self.tensor, "float32" if is_master else None)

    def matrix(self, codec: Codec) -> Matrix:
        # Adam would turn the noise from a frequent token into full-sized steps for a rare one.
        shape = self.tensor.shape
        if codec.aligns_rows and self.token_axis == 1:
            return Matrix(shape[1], shape[0], transposed=True)
        if codec.aligns_rows and self.token_axis == 0 and shape[1] % TILE:
            return Matrix(*shape)
        return Matrix.flat(self.tensor)


def shared_parameters(model: nn.Layer) -> list[Parameter]:
    """The parameters, without the experts that belong to one data-parallel rank alone."""
    return [weight for weight in parameters_of(model) if not is_never_synced(weight.tensor)]


def parameters_of(model: nn.Layer) -> list[Parameter]:
    """Each parameter once, frozen ones too."""
    axes = token_axes(model)
    names: dict[int, list[str]] = defaultdict(list)
    for name, tensor in parameters_by_every_name(model):
        names[id(tensor)].append(name)
    return [
        Parameter(tuple(dict.fromkeys([name, *names[id(tensor)]])), tensor, axes.get(id(tensor)))
        for name, tensor in model.named_parameters()
        if tensors.count_of(tensor)
    ]


def in_buckets(parameters: Sequence[Parameter], values: float) -> list[list[Parameter]]:
    """The parameters in order, in buckets that each end as soon as they have that many values."""
    buckets: list[list[Parameter]] = []
    filled = values
    for parameter in parameters:
        if filled >= values:
            buckets.append([])
            filled = 0
        buckets[-1].append(parameter)
        filled += parameter.count
    return buckets
