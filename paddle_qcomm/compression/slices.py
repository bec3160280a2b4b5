"""Runs of gradients, each with the way that it travels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.pieces import Matrix
from ..kernels.formats import TILE
from ..paddle_compat import tensors


@dataclass(frozen=True)
class GradientSlice:
    key: str
    """Names its error feedback."""
    values: Tensor
    codec: FlatCodec | None
    """None for the CCL's own exact collective."""
    matrix: Matrix
    feedback: bool = False
    owner: int = 0
    """The rank of the group that needs the sum, if only one does."""

    def cut(self, start: int, stop: int, owner: int) -> Iterator[GradientSlice]:
        """One owner's run of these flat values."""
        for first, last, matrix in _runs(self.matrix, start, stop):
            if first < last:
                key, values = f"{self.key} {first}", tensors.narrow(self.values, first, last)
                yield replace(self, key=key, values=values, matrix=matrix, owner=owner)


def _runs(matrix: Matrix, start: int, stop: int) -> list[tuple[int, int, Matrix]]:
    """The middle run has the blocks of the uncut matrix, so tokens still share no scale."""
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
    return [(start, begin, before), (begin, end, middle), (end, stop, after)]
