"""Runs of gradients, each with the way that it travels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.pieces import Matrix
from ..collectives.calls import choose_codec
from ..kernels.formats import TILE


@dataclass(frozen=True)
class GradientSlice:
    key: str
    """The name of its error feedback."""
    values: Tensor
    codec: FlatCodec | None
    """What it travels in. None for the CCL's own exact collective."""
    matrix: Matrix
    feedback: bool = False
    owner: int = 0
    """The rank of the group that needs the sum, if only one does."""
    name: str = ""
    """The name of its parameter."""

    @classmethod
    def exact(cls, key: str, values: Tensor, owner: int = 0) -> GradientSlice:
        flat = Matrix.flat(values)
        return cls(key, values, choose_codec(get_codec("none"), values, flat), flat, owner=owner)


class SliceGroup(NamedTuple):
    """Slices that can share a collective, field by field."""

    codec: FlatCodec | None
    feedback: bool
    keys: tuple[str, ...]
    matrices: tuple[Matrix, ...]
    owners: tuple[int, ...]
    names: tuple[str, ...]
    values: Sequence[Tensor]


def alike(parts: Sequence[GradientSlice]) -> list[list[int]]:
    """The numbers of the slices that can share a collective."""
    groups: dict[tuple[FlatCodec | None, bool], list[int]] = {}
    for number, part in enumerate(parts):
        groups.setdefault((part.codec, part.feedback), []).append(number)
    return list(groups.values())


def group_of(parts: Sequence[GradientSlice]) -> SliceGroup:
    fields = zip(*((part.key, part.matrix, part.owner, part.name, part.values) for part in parts))
    return SliceGroup(parts[0].codec, parts[0].feedback, *fields)


def groups_of(parts: Sequence[GradientSlice]) -> list[SliceGroup]:
    return [group_of([parts[number] for number in numbers]) for numbers in alike(parts)]


def runs_of(matrix: Matrix, start: int, stop: int) -> Iterator[tuple[int, int, Matrix]]:
    """The start, stop and matrix of each slice that some flat values of a matrix travel as."""
    # The middle run has the blocks of the uncut matrix, so tokens still share no scale.
    line = TILE if matrix.rows == 1 else matrix.rows if matrix.transposed else matrix.width
    begin = min(-(-start // line) * line, stop)
    lines = (stop - begin) // line
    if matrix.rows == 1:
        end, middle = stop, Matrix(1, stop - begin)
    elif matrix.transposed:
        # Here a line holds one value of each token, and fewer lines than a tile would be padded.
        lines -= lines % TILE
        end, middle = begin + lines * line, Matrix(line, lines, transposed=True)
    else:
        end, middle = begin + lines * line, Matrix(lines, line)
    before, after = Matrix(1, begin - start), Matrix(1, stop - end)
    runs = (start, begin, before), (begin, end, middle), (end, stop, after)
    return (run for run in runs if run[0] < run[1])
