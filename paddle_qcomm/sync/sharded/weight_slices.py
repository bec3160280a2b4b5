"""The runs of weights that travel as one payload each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle import Tensor

from ...codecs import backends
from ...codecs.views import Views
from ...collectives.plans.bucket_size import (
    bucket_mb_for,
    chosen_bucket_mb,
    fixed_bucket_mb,
    halved_until,
)
from ...collectives.plans.memory_budget import Budget
from ...comm.transport import Transport
from ...compression.parameters import Parameter
from ...config import Config
from ...kernels.formats import CHANGES_TILE
from ...paddle_compat import tensors

_GLOO_VALUES = 1 << 20
"""Gloo's calls block, so only small rounds let kernels and wire overlap."""
_FEWEST_VALUES = 1 << 14
_BYTES_FOR_EACH_OWNER, _BYTES_AS_OPS = 12, 160
"""What the rounds in flight hold for each value of a slice, at most, and Paddle ops beside that."""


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
    """For quantized weights: the parameter that it starts in."""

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

    def cut(self, most: int, spans: Sequence[Span]) -> Iterator[WeightSlice]:
        """Into at most `most` values each, and where each of the spans starts. Those rise."""
        starts = [span.start for span in spans]
        borders = [self.start, *(at for at in starts if self.start < at < self.stop), self.stop]
        for first, last in zip(borders, borders[1:]):
            span = spans[before - 1] if (before := bisect_right(starts, first)) else None
            for start in range(first, last, most):
                yield WeightSlice(self.tensor, start, min(start + most, last), self.owner, span)


class WeightSlices(Sequence[WeightSlice]):
    """Those that travel together, with all that stays the same from step to step."""

    def __init__(self, slices: Iterable[WeightSlice], rank: int, most: int = 0) -> None:
        """`most` is the number of values that they were cut at."""
        self._most = most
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

    def would_be_the_same_at(self, most: int) -> bool:
        longest = max(part.stop - part.start for part in self._slices)
        return most == self._most or longest < min(most, self._most)

    def values(self) -> Views:
        """Anew in each step, since Paddle may give a tensor other memory."""
        return Views(self._sources, self._runs)


def values_per_slice(config: Config, transport: Transport) -> int:
    """For quantized weights. It is fixed, since a slice is quantized or sent whole as one."""
    return _values_for(fixed_bucket_mb(config, transport), transport)


def values_per_lossless_slice(
    config: Config, transport: Transport, budget: Budget, weights: Tensor
) -> int:
    """As many as the budget allows. Any number gives the same bits."""
    most = _values_for(bucket_mb_for(config, transport), transport)
    if chosen_bucket_mb(config, transport) or budget.nbytes is None:
        return most
    budget.note_use()
    bytes_for_a_value = _BYTES_FOR_EACH_OWNER * (transport.size + 1)
    bytes_for_a_value += 0 if backends.kernels_for(weights) else _BYTES_AS_OPS
    return _in_tiles(halved_until(most, max(budget.nbytes / bytes_for_a_value, _FEWEST_VALUES)))


def _values_for(bucket_mb: float, transport: Transport) -> int:
    """So that one slice from each owner fills a few buckets."""
    bucket = int(bucket_mb * 2**18)
    most = _GLOO_VALUES if transport.blocks else bucket
    return _in_tiles(min(bucket // 2, 4 * bucket // transport.size, most))


def _in_tiles(values: float) -> int:
    return max(1, int(values) // CHANGES_TILE) * CHANGES_TILE
