"""Many flat runs of a few tensors. Kernels need only their addresses, and a view takes Paddle
several microseconds to make, of which a sharded step would need thousands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, overload

from paddle import Tensor

from ..paddle_compat import tensors

Run = tuple[int, int, int]
"""The number of a contiguous tensor, and the start and stop of some of its values."""
Memory = tuple[int, int, int]
"""An address, the kernels' name for the dtype, and the bytes of one value."""


class Views(Sequence[Tensor]):
    """Runs of tensors, as a sequence that makes a view only when one is asked for."""

    def __init__(self, sources: Sequence[Tensor], runs: Sequence[Run]) -> None:
        self.sources, self.runs = sources, runs

    def __len__(self) -> int:
        return len(self.runs)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> Views: ...
    def __getitem__(self, index: int | slice) -> Tensor | Views:
        if isinstance(index, slice):
            return Views(self.sources, self.runs[index])
        number, start, stop = self.runs[index]
        source = self.sources[number]
        return tensors.narrow(source if source.ndim == 1 else source.reshape([-1]), start, stop)

    def only(self, indices: Sequence[int]) -> Views:
        return Views(self.sources, [self.runs[index] for index in indices])

    @cached_property
    def memory(self) -> list[Memory]:
        used = {number for number, _, _ in self.runs}
        of = {number: _memory_of(self.sources[number]) for number in used}
        return [(of[at][0] + start * of[at][2], of[at][1], of[at][2]) for at, start, _ in self.runs]


def views_of(values: Sequence[Tensor]) -> Views:
    """Contiguous tensors as `Views`, with one run for each whole tensor."""
    if isinstance(values, Views):
        return values
    return Views(values, [(at, 0, tensors.count_of(tensor)) for at, tensor in enumerate(values)])


def memory_of(values: Sequence[Tensor], wanted: Iterable[int]) -> list[Memory] | dict[int, Memory]:
    """The `Memory` of the tensors by index, for at least those that are wanted."""
    if isinstance(values, Views):
        return values.memory
    return {index: _memory_of(values[index]) for index in wanted}


def first_tensor(values: Sequence[Tensor]) -> Tensor:
    """A tensor on the values' device, without making a view."""
    return _sources(values)[0]


def dtypes_of(values: Sequence[Tensor]) -> list[Any]:
    return list({tensor.dtype for tensor in _sources(values)})


def _sources(values: Sequence[Tensor]) -> Sequence[Tensor]:
    return values.sources if isinstance(values, Views) else values


def _memory_of(tensor: Tensor) -> Memory:
    return tensor.data_ptr(), tensors.ELEMENTS.get(tensor.dtype, 0), tensor.element_size()
