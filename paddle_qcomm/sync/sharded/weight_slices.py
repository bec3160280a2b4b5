"""The runs of weights that travel as one payload each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from ...codecs.views import Views
from ...collectives.bucket_size import bucket_mb_for
from ...collectives.transport import Transport
from ...config import Config
from ...kernels.formats import CHANGES_TILE
from ...paddle_compat import tensors

_GLOO_VALUES = 1 << 20
"""Gloo's calls block, so only small rounds let kernels and wire overlap."""


@dataclass(frozen=True, eq=False)
class WeightSlice:
    tensor: Tensor
    """A parameter, or Paddle's buffer of many."""
    start: int
    stop: int
    owner: int
    """The rank of the group that updates it."""
    is_exact: bool = False
    """Whether no codec may round it."""

    @property
    def key(self) -> tuple[int, int, int]:
        return id(self.tensor), self.start, self.stop

    @property
    def values(self) -> Tensor:
        """A new view each time, since Paddle may give the tensor other memory."""
        return tensors.narrow(self.tensor.reshape([-1]), self.start, self.stop)

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.tensor.element_size()

    def cut(self, most: int, exact: Sequence[tuple[int, int]]) -> Iterator[WeightSlice]:
        """Into at most `most` values each, and at the ends of the spans that must stay exact."""
        ends = {end for span in exact for end in span if self.start < end < self.stop}
        borders = sorted({self.start, *ends, self.stop})
        for first, last in zip(borders, borders[1:]):
            is_exact = any(start <= first < stop for start, stop in exact)
            for start in range(first, last, most):
                yield WeightSlice(self.tensor, start, min(start + most, last), self.owner, is_exact)


class WeightSlices(Sequence[WeightSlice]):
    """Those that travel together, with all that stays the same from step to step."""

    def __init__(self, slices: Iterable[WeightSlice], rank: int) -> None:
        self._slices = slices = list(slices)
        sources = {id(part.tensor): part.tensor for part in slices}
        numbers = {key: number for number, key in enumerate(sources)}
        self._sources = list(sources.values())
        self._runs = [(numbers[id(part.tensor)], part.start, part.stop) for part in slices]
        self.owners = [part.owner for part in slices]
        self.own = [number for number, owner in enumerate(self.owners) if owner == rank]
        self.others = [number for number, owner in enumerate(self.owners) if owner != rank]
        self.sizes = [part.nbytes for part in slices]
        """In bytes."""

    def __len__(self) -> int:
        return len(self._slices)

    def __getitem__(self, index: Any) -> Any:
        return self._slices[index]

    def __iter__(self) -> Iterator[WeightSlice]:
        return iter(self._slices)

    def values(self) -> Views:
        """Anew in each step, since Paddle may give a tensor other memory."""
        return Views(self._sources, self._runs)


def values_per_slice(config: Config, transport: Transport) -> int:
    """So that one slice from each owner fills a few buckets."""
    bucket = int(bucket_mb_for(config, transport) * 2**18)
    most = min(
        bucket // 2, 4 * bucket // transport.size, _GLOO_VALUES if transport.blocks else bucket
    )
    return max(1, most // CHANGES_TILE) * CHANGES_TILE
