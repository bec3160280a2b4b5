"""Many flat runs of a few tensors. Kernels need only their addresses, and a view takes Paddle
several microseconds to make, of which a sharded step would need thousands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from paddle import Tensor

from ..paddle_compat import tensors
from .interned import interned

Run = tuple[int, int, int]
"""The number of a contiguous tensor, and the start and stop of some of its values."""
Memory = tuple[int, int, int]
"""An address, the kernels' name for the dtype, and the bytes of one value."""


class Views(Sequence[Tensor]):
    """Runs of tensors, as a sequence that makes a view only when one is asked for."""

    def __init__(self, sources: Sequence[Tensor], runs: Sequence[Run] | np.ndarray) -> None:
        """Thousands of runs are best given as the int64 rows of an array."""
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
        number, start, stop = map(int, self.runs[index])
        return tensors.narrow(tensors.flat(self.sources[number]), start, stop)

    @property
    def key(self) -> tuple[Run, ...]:
        """The runs, as a key."""
        runs = self.runs
        return interned(map(tuple, runs.tolist()) if isinstance(runs, np.ndarray) else runs)

    def only(self, indices: Sequence[int] | np.ndarray) -> Views:
        return Views(self.sources, np.asarray(self.runs)[np.asarray(indices, np.int64)])

    def memory_table(self) -> tuple[np.ndarray, ...]:
        """The `Memory` of all runs as three columns, and a fourth with their numbers of values."""
        numbers, starts, stops = np.asarray(self.runs).T
        used = np.bincount(numbers).nonzero()[0].tolist()
        sources = np.zeros((len(self.sources), 3), np.int64)
        sources[used] = [_memory_of(self.sources[number]) for number in used]
        addresses, elements, sizes = sources[numbers].T
        return addresses + starts * sizes, elements, sizes, stops - starts


def views_of(values: Sequence[Tensor]) -> Views:
    """Contiguous tensors as `Views`, with one run for each whole tensor."""
    if type(values) is Views:
        return values
    return Views(values, [(at, 0, tensors.count_of(tensor)) for at, tensor in enumerate(values)])


def memory_of(values: Sequence[Tensor], wanted: Iterable[int]) -> dict[int, Memory]:
    """The `Memory` of some of the tensors, by index."""
    if type(values) is not Views:
        return {index: _memory_of(values[index]) for index in wanted}
    memory = {}
    for index in wanted:
        number, start, _ = map(int, values.runs[index])
        address, element, size = _memory_of(values.sources[number])
        memory[index] = address + start * size, element, size
    return memory


def first_tensor(values: Sequence[Tensor]) -> Tensor:
    """A tensor on the values' device, without making a view."""
    return _sources(values)[0]


def dtypes_of(values: Sequence[Tensor]) -> list[Any]:
    return list({tensor.dtype for tensor in _sources(values)})


def _sources(values: Sequence[Tensor]) -> Sequence[Tensor]:
    return values.sources if type(values) is Views else values  # isinstance is slow on an ABC.


def _memory_of(tensor: Tensor) -> Memory:
    return tensor.data_ptr(), tensors.ELEMENTS.get(tensor.dtype, 0), tensor.element_size()
