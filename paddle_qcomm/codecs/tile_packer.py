"""The passes of a quantized sum as Paddle ops, each over all tiles of a bucket at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import paddle
from paddle import Tensor

from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .base import TileCodec
from .formats.adaptive import LEVELS
from .formats.blocks import Padding
from .guard import Guard
from .piece_packer import NO_GAP, RESIDUAL, Gap, Packer, ceiling_for
from .pieces import TileRange, gather, scatter


class TilePacker(Packer):
    """A packer that takes a fixed number of ops for a pass, and at most a few more per piece."""

    codec: TileCodec

    def encode(self, pieces: Sequence[TileRange], nbytes: int, unsent: int = 0) -> Tensor:
        if not pieces:
            return tensors.zeros(nbytes, paddle.uint8, self.values[0])
        if not self.residuals or self.codec is LEVELS:
            packed = self.codec.pack_tiles(self._to_send(pieces), _padding(pieces))
            return self._as_payload(pieces, packed, nbytes, self.guard)
        old, tiles = self._residuals_of(pieces), self._tiles_of(pieces)
        is_zero = _add_residuals(tiles, old)
        packed = self.codec.pack_tiles(tiles, _padding(pieces))
        new = RESIDUAL.pack_tiles(tiles.subtract_(self.codec.unpack_tiles(packed)))
        # A tile of zeros keeps its residual for its next gradient.
        old, new = (tensors.viewed_as(payload, paddle.int32) for payload in (old, new))
        kept = paddle.where(is_zero.expand(old.shape), old, new)
        self._store_residuals(pieces, tensors.viewed_as(kept, paddle.uint8))
        return self._as_payload(pieces, packed, nbytes, self.guard)

    def merge(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, factor: float
    ) -> Tensor:
        nbytes, padding = payloads.shape[0] // sources, _padding(pieces)
        guard = self.guard and self.guard.of_sums(sources, factor)
        if not pieces:
            return tensors.zeros(nbytes, paddle.uint8, payloads)
        if not self.residuals:
            packed = self.codec.pack_tiles(self._sum(pieces, payloads, sources, factor), padding)
            return self._as_payload(pieces, packed, nbytes, guard)
        total = self._sum(pieces, payloads, sources, factor)
        packed = self.codec.pack_tiles(total, padding)
        # It will take the factor again, as a part of this rank's next gradient.
        lost = _scaled(total.subtract_(self.codec.unpack_tiles(packed)), 1 / factor)
        lost.add_(RESIDUAL.unpack_tiles(self._residuals_of(pieces)))
        self._store_residuals(pieces, RESIDUAL.pack_tiles(lost))
        return self._as_payload(pieces, packed, nbytes, guard)

    def decode(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        ceiling: float = 0.0,
    ) -> None:
        if pieces:
            self._store(pieces, self._sum(pieces, payloads, sources, factor), ceiling)

    def collect(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        gap: Gap = NO_GAP,
    ) -> None:
        if pieces:
            total = self._sum(pieces, gap.closed_in(payloads, sources), sources, factor)
            total.add_(_scaled(self._tiles_of(pieces), factor))
            self._store(pieces, total, ceiling_for(factor))

    def round_trip(self, piece: TileRange) -> tuple[Tensor, Tensor]:
        tiles = self._to_send([piece])
        arrived = self.codec.unpack_tiles(self.codec.pack_tiles(tiles, _padding([piece])))
        values, arrived = (one.reshape([-1]) for one in (tiles, arrived))
        return tensors.narrow(values, 0, piece.count), tensors.narrow(arrived, 0, piece.count)

    def _tiles_of(self, pieces: Sequence[TileRange]) -> Tensor:
        *starts, count = _starts(pieces, TILE)
        return gather(pieces, starts, self.values, count, paddle.float32).reshape([-1, TILE])

    def _to_send(self, pieces: Sequence[TileRange]) -> Tensor:
        tiles = self._tiles_of(pieces)
        if self.residuals:
            _add_residuals(tiles, self._residuals_of(pieces))
        return tiles

    def _store(self, pieces: Sequence[TileRange], tiles: Tensor, ceiling: float) -> None:
        scatter(pieces, _starts(pieces, TILE), self.values, tiles.reshape([-1]), ceiling)

    def _residuals_of(self, pieces: Sequence[TileRange]) -> Tensor:
        return _joined(list(map(self.residual_of, pieces))).reshape([-1, RESIDUAL.tile_bytes])

    def _store_residuals(self, pieces: Sequence[TileRange], packed: Tensor) -> None:
        sizes = [piece.tiles * RESIDUAL.tile_bytes for piece in pieces]
        for piece, part in zip(pieces, tensors.cut(packed.reshape([-1]), sizes)):
            tensors.copy_into(self.residual_of(piece), part)

    def _sum(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, factor: float
    ) -> Tensor:
        """Sums the payloads' tiles, each times the factor first, as a plain sum may overflow."""
        runs, stride = self._runs(pieces), payloads.shape[0] // sources

        def terms(first: int, stop: int) -> Tensor:
            spans = [(first * stride, stop * stride)]
            if runs != [(0, stride)]:
                starts = range(first * stride, stop * stride, stride)
                spans = [(start + at, start + at + size) for start in starts for at, size in runs]
            packed = _joined([tensors.narrow(payloads, *span) for span in spans])
            tiles = self.codec.unpack_tiles(packed.reshape([-1, self.codec.tile_bytes]))
            return _scaled(tiles, factor)

        if sources == 1:
            return terms(0, 1)
        if sources == 2:  # Each may be a whole bucket. More sources bring a share each.
            return terms(0, 1).add_(terms(1, 2))
        return terms(0, sources).reshape([sources, -1]).sum(axis=0).reshape([-1, TILE])

    def _as_payload(
        self, pieces: Sequence[TileRange], packed: Tensor, nbytes: int, guard: Guard | None
    ) -> Tensor:
        """The payload: each piece's tiles at its offset, with zeros between them."""
        if guard:
            packed = guard.applied(packed, pieces, self.codec.tile_format)
        starts, sizes = zip(*self._runs(pieces))
        parts = tensors.cut(packed.reshape([-1]), sizes)
        return _joined(tensors.with_zeros_between(parts, starts, nbytes))

    def _runs(self, pieces: Sequence[TileRange]) -> list[tuple[int, int]]:
        """(offset, bytes) of each stretch of the payload that the pieces fill without a gap."""
        runs: list[tuple[int, int]] = []
        for piece in pieces:
            offset, size = piece.offset, piece.tiles * self.codec.tile_bytes
            if runs and sum(runs[-1]) == offset:
                offset, earlier = runs.pop()
                size += earlier
            runs.append((offset, size))
        return runs


def _add_residuals(tiles: Tensor, residuals: Tensor) -> Tensor:
    """Adds residuals in place to all but exact zeros. Returns whether each tile is all zeros."""
    kept = RESIDUAL.unpack_tiles(residuals)
    is_value = tiles.astype("bool").astype("float32")
    tiles.add_(kept.multiply_(is_value))
    return is_value.max(axis=1, keepdim=True) < tensors.scalar(0.5, tiles)


def _starts(pieces: Sequence[TileRange], per_tile: int) -> list[int]:
    """Where each piece starts if they follow each other, and then where the last one ends."""
    return list(accumulate((piece.tiles * per_tile for piece in pieces), initial=0))


def _padding(pieces: Sequence[TileRange]) -> Padding:
    places = zip(_starts(pieces, 1), pieces)
    return [(first, piece.rows, piece.width) for first, piece in places if piece.width % TILE]


def _scaled(tiles: Tensor, factor: float) -> Tensor:
    return tiles if factor == 1 else tiles.scale_(factor)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(parts)
