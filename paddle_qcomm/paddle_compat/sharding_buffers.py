"""Finds the parameters' gradients in the tensors that Paddle's sharding sends."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from paddle import Tensor

from . import tensors
from .layers import gradient_of
from .versions import padding_in


class Gradient(NamedTuple):
    """Where one parameter's gradient lies in a flat tensor that Paddle wants summed."""

    parameter: Tensor
    buffer: Tensor
    offset: int


def index_of(tensor: Tensor, parameters: Iterable[Tensor]) -> int | None:
    """The index of the parameter whose gradient the tensor is, or None."""
    address = tensor.data_ptr()
    for index, gradient in enumerate(map(gradient_of, parameters)):
        if gradient is not None and gradient._is_initialized() and gradient.data_ptr() == address:
            return index
    return None


def fused_members(sharding: Any) -> dict[int, list[tuple[Tensor, int]]]:
    """The model's parameters and their offsets in each buffer of tensor fusion, by its id."""
    members: dict[int, list[tuple[Tensor, int]]] = {}
    for rank, fused_parameters in sharding._rank2fused.items():
        for fused in fused_parameters:
            for parameter in sharding._rank2params[rank]:
                offset = (parameter.data_ptr() - fused.data_ptr()) // fused.element_size()
                if parameter.trainable and 0 <= offset < fused.shape[0]:
                    members.setdefault(id(fused), []).append((parameter, offset))
    return members


def in_fused_buffer(buffer: Any, tensor: Tensor) -> list[Gradient]:
    views = getattr(buffer, "_sharding_param_grad_view", None)

    def offset(name: str) -> int:
        if views:
            return int(views[name]._index)
        return (buffer._grads_to_addr[name] - tensor.data_ptr()) // tensor.element_size()

    return [Gradient(parameter, tensor, offset(parameter.name)) for parameter in buffer._params]


def in_storage(storages: Any, tensor: Tensor) -> list[Gradient]:
    (storage,) = (storage for storage in storages if storage.buffer is tensor)
    padding = padding_in(storage)
    sizes = [tensors.count_of(weight) + int(padding[weight.name]) for weight in storage._params]
    offsets = accumulate(sizes, initial=0)
    return [Gradient(weight, tensor, offset) for weight, offset in zip(storage._params, offsets)]


def offsets_in(buffer: Tensor, weights: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The offset and the number of each weight that lies in the buffer's memory, in its order."""
    start, size, count = buffer.data_ptr(), buffer.element_size(), tensors.count_of(buffer)
    offsets = [((weight.data_ptr() - start) // size, at) for at, weight in enumerate(weights)]
    return sorted((offset, at) for offset, at in offsets if 0 <= offset < count)
