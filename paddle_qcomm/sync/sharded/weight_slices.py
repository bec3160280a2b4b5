"""The runs of weights that travel as one payload each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from ...codecs.views import Views
from ...comm.transport import Transport
from ...compression.parameters import Parameter
from ...kernels.formats import CHANGES_TILE
from ...paddle_compat import tensors

_GLOO_VALUES = 1 << 20  # Gloo's calls block, so only small rounds let kernels and wire overlap.


class Span(NamedTuple):
    """Where a parameter lies in the tensor that travels."""

    start: int
    parameter: Parameter
    is_exact: bool
    """Whether no codec may round it."""


@dataclass(frozen=True, eq=False)
class WeightSlice:
    tensor: Tensor
    """A parameter, or Paddle's buffer of many."""
    start: int
    stop: int
    owner: int
    """The rank of the group that updates it."""
    span: Span | None = None
    """The parameter that it starts in, if weights are quantized."""

    @property
    def key(self) -> tuple[int, int, int]:
        return id(self.tensor), self.start, self.stop

    @property
    def values(self) -> Tensor:
        """A view of its values, new each time, since Paddle may give the tensor other memory."""
        return tensors.narrow(self.tensor.reshape([-1]), self.start, self.stop)

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return self.count * self.tensor.element_size()

    def cut(self, most: int, spans: Sequence[Span]) -> Iterator[WeightSlice]:
        """Cut it into at most `most` values each, and at the rising starts of the spans."""
        starts = [span.start for span in spans]
        borders = [self.start, *(at for at in starts if self.start < at < self.stop), self.stop]
        for first, last in zip(borders, borders[1:]):
            span = spans[before - 1] if (before := bisect_right(starts, first)) else None
            for start in range(first, last, most):
                yield WeightSlice(self.tensor, start, min(start + most, last), self.owner, span)


class WeightSlices(list[WeightSlice]):
    """Slices of at most `most` values that travel together, with what no step changes."""

    def __init__(self, slices: Iterable[WeightSlice], rank: int, most: int = 0) -> None:
        super().__init__(slices)
        sources = {id(part.tensor): part.tensor for part in self}
        numbers = {key: number for number, key in enumerate(sources)}
        self._sources, self._most = list(sources.values()), most
        self._runs = np.array([(numbers[id(part.tensor)], part.start, part.stop) for part in self])
        self.owners = [part.owner for part in self]
        self.own = [number for number, owner in enumerate(self.owners) if owner == rank]
        self.sizes = [part.nbytes for part in self]  # In bytes.

    def would_be_the_same_at(self, most: int) -> bool:
        return most == self._most or max(part.count for part in self) < min(most, self._most)

    def values(self) -> Views:
        """Views of all slices, new in each step, since Paddle may give a tensor other memory."""
        return Views(self._sources, self._runs)

    def with_own_from(self, copies: Sequence[Tensor]) -> Views:
        """`values`, with a flat copy in place of each of this rank's own slices."""
        runs, own = self._runs.copy(), np.array(self.own, np.int64)
        runs[own, 0] = len(self._sources) + np.arange(len(own))
        runs[own, 1:] -= runs[own, 1:2]
        return Views([*self._sources, *copies], runs)


def values_for(bucket_mb: float, transport: Transport) -> int:
    """The values in a slice, such that one from each owner fills a few buckets."""
    bucket = int(bucket_mb * 2**18)
    most = _GLOO_VALUES if transport.blocks else bucket
    return in_whole_tiles(min(bucket // 2, 4 * bucket // transport.size, most))


def in_whole_tiles(values: float) -> int:
    return max(1, int(values) // CHANGES_TILE) * CHANGES_TILE
