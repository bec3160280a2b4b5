"""The passes of a quantized sum: encode, merge, decode and collect, over pieces of many tensors.

`payloads` always holds the payloads of `sources` ranks, equal in size and in rank order. A `gap`
between two of them belongs to none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..kernels.formats import GUARDED_FORMATS
from ..paddle_compat import tensors
from .base import FlatCodec
from .formats.blocks import as_blocks, is_zero
from .formats.rotated import Int8
from .guard import Guard
from .pieces import TileRange

RESIDUAL = Int8("residual")
"""The codec that stores error feedback: int8 without marks, over the tensor's whole matrix."""


class Gap(NamedTuple):
    """Bytes that lie before the payload of the source number `at`, or after the last."""

    at: int = 0
    nbytes: int = 0

    def closed_in(self, payloads: Tensor, sources: int) -> Tensor:
        if not self.nbytes:
            return payloads
        end = payloads.shape[0]
        start = (end - self.nbytes) // sources * self.at
        spans = (0, start), (start + self.nbytes, end)
        parts = [tensors.narrow(payloads, first, stop) for first, stop in spans if first < stop]
        return paddle.concat(parts) if len(parts) > 1 else parts[0]


NO_GAP = Gap()


def ceiling_for(factor: float) -> float:
    """A `Call`'s ceiling. An average of finite values cannot overflow, but a sum can."""
    return math.inf if factor < 1 else 0.0


class Packer:
    """Runs the passes piece by piece through `encode` and `decode`, for any codec and device.

    With `residuals`, each is added to its tensor's values, and left holding what did not arrive.
    """

    def __init__(
        self,
        codec: FlatCodec,
        values: Sequence[Tensor],
        residuals: Sequence[Tensor] = (),
        guard: Guard | None = None,
    ) -> None:
        self.codec = codec
        self.values = values
        self.residuals = residuals
        self.guard = guard if codec.name in GUARDED_FORMATS else None

    def encode(self, pieces: Sequence[TileRange], nbytes: int, unsent: int = 0) -> Tensor:
        """Encode the pieces, with zeros between them. `unsent` of those bytes may hold anything."""
        parts = []
        for piece in pieces:
            codec, values = self.codec.for_piece(piece), self.read(piece)
            parts.append(codec.encode(values))
            if self.residuals:
                lost = values - codec.decode(parts[-1], [piece.count])
                self._store_residual(piece, lost, self._has_gradient(piece))
        return self._join(pieces, parts, nbytes)

    def encode_into(self, pieces: Sequence[TileRange], payload: Tensor) -> Tensor:
        """`encode` to given memory, which it returns."""
        tensors.copy_into(payload, self.encode(pieces, payload.shape[0]))
        return payload

    def merge(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, factor: float
    ) -> Tensor:
        """Encode the sum of the payloads, each times `factor`."""
        parts = []
        for piece in pieces:
            codec, total = (
                self.codec.for_piece(piece),
                self.decoded_sum(piece, payloads, sources, factor),
            )
            parts.append(codec.encode(total))
            if self.residuals:
                # It will take the factor again, as a part of this rank's next gradient.
                lost = (total - codec.decode(parts[-1], [piece.count])) * (1 / factor)
                self._store_residual(piece, lost + self._read_residual(piece))
        return self._join(pieces, parts, payloads.shape[0] // sources)

    def merge_into(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        gap: Gap,
        zeros: Tensor,
        start: int,
    ) -> None:
        """`merge` with a factor of 1, to the bytes of `zeros` from `start` on."""
        merged = self.merge(pieces, gap.closed_in(payloads, sources), sources, 1.0)
        tensors.copy_into(tensors.narrow(zeros, start, start + merged.shape[0]), merged)

    def decode(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        ceiling: float = 0.0,
    ) -> None:
        """Store the sum of the payloads, each times `factor`, in the tensors."""
        for piece in pieces:
            total = self.decoded_sum(piece, payloads, sources, factor)
            piece.write(self.values[piece.index], total, ceiling)

    def collect(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        gap: Gap = NO_GAP,
    ) -> None:
        """Like `decode`, with the tensors' own values as one more source, which stays exact."""
        payloads = gap.closed_in(payloads, sources)
        for piece in pieces:
            tensor = self.values[piece.index]
            total = self.decoded_sum(piece, payloads, sources, factor)
            piece.write(tensor, piece.read(tensor) * factor + total, ceiling_for(factor))

    def read(self, piece: TileRange) -> Tensor:
        """What this rank means to send. An exact zero takes no residual."""
        values = piece.read(self.values[piece.index])
        if not self.residuals:
            return values
        return values + self._read_residual(piece) * values.astype("bool").astype("float32")

    def round_trip(self, piece: TileRange) -> tuple[Tensor, Tensor]:
        """What this rank means to send, and what would arrive. Changes nothing."""
        codec, values = self.codec.for_piece(piece), self.read(piece)
        return values, codec.decode(codec.encode(values), [piece.count])

    def decoded_sum(
        self, piece: TileRange, payloads: Tensor, sources: int = 1, factor: float = 1
    ) -> Tensor:
        codec = self.codec.for_piece(piece)
        stride, size = payloads.shape[0] // sources, codec.nbytes(piece.count)
        if size == 0:
            return tensors.zeros(piece.count, paddle.float32, payloads)
        total = None
        for start in range(piece.offset, payloads.shape[0], stride):
            term = codec.decode(
                tensors.narrow(payloads, start, start + size), [piece.count], "float32"
            )
            term = term if factor == 1 else term * factor
            total = term if total is None else total + term
        return total

    def residual_of(self, piece: TileRange) -> Tensor:
        start = piece.first_tile * RESIDUAL.tile_bytes
        return tensors.narrow(
            self.residuals[piece.index], start, start + RESIDUAL.nbytes(piece.count)
        )

    def _read_residual(self, piece: TileRange) -> Tensor:
        return RESIDUAL.decode(self.residual_of(piece), [piece.count])

    def _has_gradient(self, piece: TileRange) -> Tensor:
        """1 for each tile with a value other than zero, and else 0."""
        tiles = as_blocks(piece.read(self.values[piece.index]))
        return 1 - is_zero(tiles).astype("float32").min(axis=1, keepdim=True)

    def _store_residual(self, piece: TileRange, lost: Tensor, is_new: Tensor | None = None) -> None:
        """Stores `lost` as the residual. A tile of zeros has `is_new` 0, and keeps its old one."""
        residual, new = self.residual_of(piece), RESIDUAL.encode(lost)
        if is_new is not None:
            old, new = (
                payload.astype("float32").reshape([piece.tiles, -1]) for payload in (residual, new)
            )
            new = (old + (new - old) * is_new).astype("uint8").reshape([-1])
        tensors.copy_into(residual, new)

    def _join(self, pieces: Sequence[TileRange], parts: Sequence[Tensor], nbytes: int) -> Tensor:
        """Put each part at its piece's offset, with zeros between them."""
        filled, end = [], 0
        for piece, part in zip(pieces, parts):
            if part.shape[0]:
                filled += [*self._gap(piece.offset - end), part]
                end = piece.offset + part.shape[0]
        filled += self._gap(nbytes - end)
        return filled[0] if len(filled) == 1 else paddle.concat(filled)

    def _gap(self, nbytes: int) -> list[Tensor]:
        return [tensors.zeros(nbytes, paddle.uint8, self.values[0])] if nbytes else []
