"""The passes of a quantized sum: encode, merge, decode and collect, over pieces of many tensors.

`payloads` always holds the payloads of `sources` ranks, equal in size and in rank order.
"""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..kernels.formats import TILE
from ..kernels.tasks import Call
from . import backends, tensors
from .adaptive import LEVELS, Adaptive
from .base import FlatCodec, FusedCodec, TileCodec
from .pieces import Piece
from .rotated import Int8

RESIDUAL = Int8("int8")
"""How error feedback is stored: as a payload of this codec, over the tensor's whole matrix."""


class Packer:
    """Works for any codec on any device, through the codec's `encode` and `decode`.

    With `residuals`, each is added to its tensor's values, and left holding what did not arrive.
    """

    def __init__(
        self, codec: FlatCodec, values: Sequence[Tensor], residuals: Sequence[Tensor] = ()
    ) -> None:
        self.codec = codec
        self.values = values
        self.residuals = residuals

    def encode(self, pieces: Sequence[Piece], nbytes: int) -> Tensor:
        parts = []
        for piece in pieces:
            codec, values = self.codec.for_piece(piece), self.read(piece)
            parts.append(codec.encode(values))
            if self.residuals and codec is not LEVELS:
                self._keep(piece, values - codec.decode(parts[-1], [piece.count]))
        return self._join(pieces, parts, nbytes)

    def merge(
        self, pieces: Sequence[Piece], payloads: Tensor, sources: int, weight: float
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
        self, pieces: Sequence[Piece], payloads: Tensor, sources: int, weight: float
    ) -> None:
        """Store the weighted sum of the payloads in the tensors."""
        for piece in pieces:
            piece.write(self.values[piece.index], self.total(piece, payloads, sources, weight))

    def collect(
        self, pieces: Sequence[Piece], payloads: Tensor, sources: int, weight: float
    ) -> None:
        """Like `decode`, with the tensors' own values as one more source, which stays exact."""
        for piece in pieces:
            tensor = self.values[piece.index]
            total = self.total(piece, payloads, sources, weight)
            piece.write(tensor, piece.read(tensor) * weight + total)

    def read(self, piece: Piece) -> Tensor:
        """What this rank means to send."""
        values = piece.read(self.values[piece.index])
        return values + self._kept(piece) if self.residuals else values

    def round_trip(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """What this rank means to send, and what would arrive. Changes nothing."""
        codec, values = self.codec.for_piece(piece), self.read(piece)
        return values, codec.decode(codec.encode(values), [piece.count])

    def total(self, piece: Piece, payloads: Tensor, sources: int = 1, weight: float = 1) -> Tensor:
        codec = self.codec.for_piece(piece)
        stride, size = payloads.shape[0] // sources, codec.nbytes(piece.count)
        if size == 0:
            return tensors.zeros(piece.count, paddle.float32, payloads)
        if sources > 1 and isinstance(codec, TileCodec):
            # All sources in one go, or the number of ops would grow with the number of ranks.
            part = payloads.reshape([sources, stride])[:, piece.offset : piece.offset + size]
            terms = codec.decode(part, [sources, piece.tiles * TILE])
            return (terms * weight).sum(axis=0)[: piece.count]
        total = None
        for start in range(piece.offset, payloads.shape[0], stride):
            term = codec.decode(payloads._slice(start, start + size), [piece.count], "float32")
            term = term if weight == 1 else term * weight
            total = term if total is None else total + term
        return total

    def residual_of(self, piece: Piece) -> Tensor:
        start = piece.first_tile * RESIDUAL.tile_bytes
        return self.residuals[piece.index]._slice(start, start + RESIDUAL.nbytes(piece.count))

    def _kept(self, piece: Piece) -> Tensor:
        return RESIDUAL.decode(self.residual_of(piece), [piece.count])

    def _keep(self, piece: Piece, lost: Tensor) -> None:
        tensors.copy_into(self.residual_of(piece), RESIDUAL.encode(lost))

    def _join(self, pieces: Sequence[Piece], parts: Sequence[Tensor], nbytes: int) -> Tensor:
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


class FusedPacker(Packer):
    """Runs a tile format's kernels straight on the tensors' memory."""

    def encode(self, pieces: Sequence[Piece], nbytes: int) -> Tensor:
        payload = self._allocate(pieces, nbytes)
        self._run(Call("encode", self._format, bool(self.residuals)), pieces, payload)
        return payload

    def merge(
        self, pieces: Sequence[Piece], payloads: Tensor, sources: int, weight: float
    ) -> Tensor:
        stride = payloads.shape[0] // sources
        merged = self._allocate(pieces, stride)
        call = Call("merge", self._format, bool(self.residuals), sources, stride, weight)
        self._run(call, pieces, payloads, merged.data_ptr())
        return merged

    def decode(
        self, pieces: Sequence[Piece], payloads: Tensor, sources: int, weight: float
    ) -> None:
        stride = payloads.shape[0] // sources
        self._run(Call("decode", self._format, False, sources, stride, weight), pieces, payloads)

    def collect(
        self, pieces: Sequence[Piece], payloads: Tensor, sources: int, weight: float
    ) -> None:
        stride = payloads.shape[0] // sources
        self._run(Call("collect", self._format, False, sources, stride, weight), pieces, payloads)

    @property
    def _format(self) -> str:
        return self.codec.tile_format if isinstance(self.codec, FusedCodec) else self.codec.name

    def _run(self, call: Call, pieces: Sequence[Piece], payload: Tensor, out: int = 0) -> None:
        tasks, address = [], payload.data_ptr()
        for piece in pieces:
            residual = self.residuals[piece.index].data_ptr() if call.feedback else 0
            residual += piece.first_tile * RESIDUAL.tile_bytes
            tensor = self.values[piece.index]
            tasks.append(piece.task(tensor, address + piece.offset, residual, out + piece.offset))
        backends.run(call, tasks, payload)

    def _allocate(self, pieces: Sequence[Piece], nbytes: int) -> Tensor:
        used = sum(self.codec.for_piece(piece).nbytes(piece.count) for piece in pieces)
        # Uninitialized memory must not reach the wire.
        if used != nbytes and not self.values[0].place.is_cpu_place():
            return tensors.zeros(nbytes, paddle.uint8, self.values[0])
        payload = tensors.empty(nbytes, paddle.uint8, self.values[0])
        if used != nbytes:
            tensors.as_numpy(payload).fill(0)
        return payload


def packer_for(
    codec: FlatCodec, values: Sequence[Tensor], residuals: Sequence[Tensor] = ()
) -> Packer:
    fused = isinstance(codec, (FusedCodec, Adaptive)) and codec.has_kernels(values[0])
    return (FusedPacker if fused else Packer)(codec, values, residuals)
