"""The passes of a quantized sum: encode, merge, decode and collect, over pieces of many tensors.

`payloads` always holds the payloads of `sources` ranks, equal in size and in rank order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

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
"""How error feedback is stored: as int8 without marks, over the tensor's whole matrix."""


def ceiling_for(weight: float) -> float:
    """A `Call`'s ceiling. An average of finite values cannot overflow, but a sum can."""
    return math.inf if weight < 1 else 0.0


class Packer:
    """Works for any codec on any device, piece by piece, through the codec's `encode` and `decode`.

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

    def encode(self, pieces: Sequence[TileRange], nbytes: int) -> Tensor:
        parts = []
        for piece in pieces:
            codec, values = self.codec.for_piece(piece), self.read(piece)
            parts.append(codec.encode(values))
            if self.residuals:
                lost = values - codec.decode(parts[-1], [piece.count])
                self._keep(piece, lost, self._has_gradient(piece))
        return self._join(pieces, parts, nbytes)

    def merge(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, weight: float
    ) -> Tensor:
        """Encode the weighted sum of the payloads."""
        parts = []
        for piece in pieces:
            codec, total = self.codec.for_piece(piece), self.total(piece, payloads, sources, weight)
            parts.append(codec.encode(total))
            if self.residuals:
                # It will be weighted again, as a part of this rank's next gradient.
                lost = (total - codec.decode(parts[-1], [piece.count])) * (1 / weight)
                self._keep(piece, lost + self._kept(piece))
        return self._join(pieces, parts, payloads.shape[0] // sources)

    def decode(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        weight: float,
        ceiling: float = 0.0,
    ) -> None:
        """Store the weighted sum of the payloads in the tensors."""
        for piece in pieces:
            total = self.total(piece, payloads, sources, weight)
            piece.write(self.values[piece.index], total, ceiling)

    def collect(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, weight: float
    ) -> None:
        """Like `decode`, with the tensors' own values as one more source, which stays exact."""
        for piece in pieces:
            tensor = self.values[piece.index]
            total = self.total(piece, payloads, sources, weight)
            piece.write(tensor, piece.read(tensor) * weight + total, ceiling_for(weight))

    def read(self, piece: TileRange) -> Tensor:
        """What this rank means to send. An exact zero takes no residual."""
        values = piece.read(self.values[piece.index])
        if not self.residuals:
            return values
        return values + self._kept(piece) * values.astype("bool").astype("float32")

    def round_trip(self, piece: TileRange) -> tuple[Tensor, Tensor]:
        """What this rank means to send, and what would arrive. Changes nothing."""
        codec, values = self.codec.for_piece(piece), self.read(piece)
        return values, codec.decode(codec.encode(values), [piece.count])

    def total(
        self, piece: TileRange, payloads: Tensor, sources: int = 1, weight: float = 1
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
            term = term if weight == 1 else term * weight
            total = term if total is None else total + term
        return total

    def residual_of(self, piece: TileRange) -> Tensor:
        start = piece.first_tile * RESIDUAL.tile_bytes
        return tensors.narrow(
            self.residuals[piece.index], start, start + RESIDUAL.nbytes(piece.count)
        )

    def _kept(self, piece: TileRange) -> Tensor:
        return RESIDUAL.decode(self.residual_of(piece), [piece.count])

    def _has_gradient(self, piece: TileRange) -> Tensor:
        return _not_all_zero(piece.read(self.values[piece.index]))

    def _keep(self, piece: TileRange, lost: Tensor, is_new: Tensor | None = None) -> None:
        """`is_new` is 0 for a tile of zeros, which keeps its residual for its next gradient."""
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


def _not_all_zero(values: Tensor) -> Tensor:
    """1 or 0 for each tile."""
    return 1 - is_zero(as_blocks(values)).astype("float32").min(axis=1, keepdim=True)
