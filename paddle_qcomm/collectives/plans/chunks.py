"""Cuts tensors into chunks that travel one by one, and each chunk into one shard per rank.

Tiles are numbered through all tensors, and a cut is the number of the first tile after it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ...codecs.base import FlatCodec, TileCodec
from ...codecs.pieces import Matrix, Pieces, TileRange
from ...comm.transport import SHARD_ALIGNMENT

ALIGNMENT = 4
"""Each piece's payload starts at a multiple of these bytes, as the kernels read words."""

_ALIGNED_TILES = SHARD_ALIGNMENT // ALIGNMENT
"""A shard with a multiple of these tiles needs no padding."""

Run = tuple[int, int]
"""The first tile, and the one after the last."""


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

    def pieces_in(self, runs: Iterable[Run]) -> list[TileRange]:
        """The pieces that these runs cover. Runs that touch count as one."""
        joined: list[Run] = []
        for first, stop in runs:
            if joined and joined[-1][1] == first:
                first, _ = joined.pop()
            joined.append((first, stop))
        return [piece for run in joined for piece in self.pieces(*run)]

    def runs(self, most: int, multiple_of: int = 1) -> list[Run]:
        """Cut all tiles into as few runs as will do, all of one size but the last."""
        size = round_up(divide_up(self.total, divide_up(self.total, most)), multiple_of)
        return [(first, min(first + size, self.total)) for first in range(0, self.total, size)]


def split(first: int, stop: int, count: int) -> list[Run]:
    """Cut a run into `count` runs, whose sizes differ by at most one."""
    cuts = [first + (stop - first) * number // max(count, 1) for number in range(count + 1)]
    return list(zip(cuts, cuts[1:]))


def shards_in_parts(first: int, stop: int, shards: int, parts: int = 1) -> list[list[Run]]:
    """Cuts a run into shards of one size, but for the last. Returns each part's run of each shard.

    The rank that sums a shard keeps that sum's error for its next gradient. So a tile must stay in
    its shard, however many parts there are. It also does if a part's runs are joined and cut again.
    """
    size = divide_up(stop - first, shards)
    starts = [first + shard * size for shard in range(shards)]
    return [
        [(min(start + begin, stop), min(start + end, stop)) for start in starts]
        for begin, end in split(0, size, parts)
    ]


@lru_cache(maxsize=4096)
def plan_chunks(
    matrices: tuple[Matrix, ...],
    codec: FlatCodec,
    max_tiles: int,
    shards: int,
    own_shard: int,
    part_tiles: int | None = None,
) -> list[Chunk]:
    """Cut tensors into chunks of `max_tiles`, each in parts of about `part_tiles` if given."""
    tiles, chunks = Tiles(matrices), []
    for first, stop in tiles.runs(max_tiles, shards * _ALIGNED_TILES):
        parts = divide_up(stop - first, part_tiles) if part_tiles else 1
        for runs in shards_in_parts(first, stop, shards, parts):
            if not (pieces := tiles.pieces_in(runs)):
                continue
            chunk = _chunk([list(tiles.pieces(*run)) for run in runs], codec, own_shard)
            first_shard = runs[0][1] - runs[0][0]
            if isinstance(codec, TileCodec) and (shards == 1 or first_shard % _ALIGNED_TILES == 0):
                # The shards follow each other without a gap, so a piece may span several.
                chunk = replace(chunk, pieces=lay_out(pieces, codec)[0])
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
    """The chunks of the tiles from `first` on, which `layout` sizes. Shards are equal in bytes."""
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


def lay_out(pieces: list[TileRange], codec: FlatCodec, alignment: int = 1) -> tuple[Pieces, int]:
    """The pieces one after another, and their size."""
    placed, offset = [], 0
    for piece in pieces:
        placed.append(replace(piece, offset=offset))
        offset += round_up(codec.for_piece(piece).nbytes(piece.count), alignment)
    return Pieces(placed), offset


def _chunk(shards: list[list[TileRange]], codec: FlatCodec, own_shard: int) -> Chunk:
    layouts = [lay_out(pieces, codec, ALIGNMENT) for pieces in shards]
    shard_bytes = shard_size(max(nbytes for _, nbytes in layouts))
    pieces = Pieces(
        replace(piece, offset=shard * shard_bytes + piece.offset)
        for shard, (placed, _) in enumerate(layouts)
        for piece in placed
    )
    return Chunk(pieces, layouts[own_shard][0], shard_bytes * len(shards))


def shard_size(nbytes: int) -> int:
    """The bytes that travel for a shard of that many. None is empty, and the next is aligned."""
    return round_up(max(nbytes, 1), SHARD_ALIGNMENT)


def divide_up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def round_up(amount: int, multiple: int) -> int:
    return divide_up(amount, multiple) * multiple
