"""Cuts tensors into chunks that travel one by one, and each chunk into one shard per rank.

Tiles are numbered through all tensors, and a cut is the number of the first tile after it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ..codecs.base import FlatCodec, TileCodec
from ..codecs.pieces import Matrix, TileRange

ALIGNMENT = 4


@dataclass(frozen=True)
class Chunk:
    pieces: list[TileRange]
    """All that the chunk holds, with offsets in its payload."""
    owned: list[TileRange]
    """The shard that this rank sums, with offsets in the shard."""
    nbytes: int


class Tiles:
    """The tiles of many tensors, in one row."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self.matrices = matrices
        self.starts = list(accumulate((matrix.tiles for matrix in matrices), initial=0))
        self.total = self.starts[-1]

    def pieces(self, first: int, stop: int) -> Iterator[TileRange]:
        index = bisect_right(self.starts, first) - 1
        while first < stop:
            matrix, start, end = self.matrices[index], self.starts[index], self.starts[index + 1]
            for rectangle in matrix.rectangles(first - start, min(stop, end) - start):
                yield TileRange(index, matrix, *rectangle)
            first, index = end, index + 1

    def runs(self, most: int, multiple_of: int = 1) -> list[tuple[int, int]]:
        """(first, stop) of as few runs as will do, all of one size but the last."""
        size = round_up(divide_up(self.total, divide_up(self.total, most)), multiple_of)
        return [(first, min(first + size, self.total)) for first in range(0, self.total, size)]


@lru_cache(maxsize=4096)
def plan_chunks(
    matrices: tuple[Matrix, ...], codec: FlatCodec, max_tiles: int, shards: int, own_shard: int
) -> list[Chunk]:
    tiles, chunks = Tiles(matrices), []
    for first, stop in tiles.runs(max_tiles, shards):
        size = divide_up(stop - first, shards)
        cuts = [min(first + shard * size, stop) for shard in range(shards + 1)]
        by_shard = [list(tiles.pieces(*ends)) for ends in zip(cuts, cuts[1:])]
        chunk = _chunk(by_shard, codec, own_shard)
        if isinstance(codec, TileCodec):  # Its shards follow each other without a gap.
            chunk = replace(chunk, pieces=lay_out(list(tiles.pieces(first, stop)), codec)[0])
        chunks.append(chunk)
    return chunks


def plan_mapped_chunks(
    tiles: Tiles,
    first: int,
    layout: np.ndarray,
    codec: FlatCodec,
    max_bytes: int,
    shards: int,
    own_shard: int,
) -> list[Chunk]:
    """For the tiles from `first` on, whose sizes `layout` gives. Shards are equal in bytes."""
    count = max(1, divide_up(int(layout[-1]), max_bytes)) * shards
    cuts = np.searchsorted(layout, np.arange(count) * layout[-1] // count).tolist()
    cuts.append(len(layout) - 1)

    def with_layout(piece: TileRange) -> TileRange:
        start = tiles.starts[piece.index] + piece.first_tile - first
        return replace(piece, layout=layout[start : start + piece.tiles + 1])

    parts = [
        [with_layout(piece) for piece in tiles.pieces(first + start, first + stop)]
        for start, stop in zip(cuts, cuts[1:])
    ]
    return [_chunk(parts[at : at + shards], codec, own_shard) for at in range(0, count, shards)]


def lay_out(
    pieces: list[TileRange], codec: FlatCodec, alignment: int = 1
) -> tuple[list[TileRange], int]:
    """The pieces one after another, and their size."""
    placed, offset = [], 0
    for piece in pieces:
        placed.append(replace(piece, offset=offset))
        offset += round_up(codec.for_piece(piece).nbytes(piece.count), alignment)
    return placed, offset


def _chunk(shards: list[list[TileRange]], codec: FlatCodec, own_shard: int) -> Chunk:
    layouts = [lay_out(pieces, codec, ALIGNMENT) for pieces in shards]
    shard_bytes = max(ALIGNMENT, *(nbytes for _, nbytes in layouts))
    pieces = [
        replace(piece, offset=shard * shard_bytes + piece.offset)
        for shard, (placed, _) in enumerate(layouts)
        for piece in placed
    ]
    return Chunk(pieces, layouts[own_shard][0], shard_bytes * len(shards))


def divide_up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def round_up(amount: int, multiple: int) -> int:
    return divide_up(amount, multiple) * multiple
