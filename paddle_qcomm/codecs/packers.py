"""The packer for fused kernels, and which packer serves a codec on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..kernels.formats import TILE, TILE_BYTES
from ..kernels.tasks import Call
from ..paddle_compat import tensors
from . import backends
from .base import FlatCodec, FusedCodec, TileCodec
from .guard import Guard
from .piece_packer import RESIDUAL, Packer, ceiling_for
from .pieces import TileRange, tasks_for, tiles_in
from .tile_packer import TilePacker
from .views import first_tensor

__all__ = ["RESIDUAL", "Packer", "ceiling_for", "packer_for", "standalone_packer"]


class FusedPacker(Packer):
    """Runs a tile format's kernels straight on the tensors' memory."""

    def __init__(self, codec: FlatCodec, *rest: Any) -> None:
        super().__init__(codec, *rest)
        self._format: str = getattr(codec, "tile_format", codec.name)

    def encode(self, pieces: Sequence[TileRange], nbytes: int) -> Tensor:
        return self._encode(pieces, self._allocate(pieces, nbytes))

    def encode_into(self, pieces: Sequence[TileRange], payload: Tensor) -> Tensor:
        if self._bytes_of(pieces) != payload.shape[0]:
            return super().encode_into(pieces, payload)
        return self._encode(pieces, payload)

    def merge(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, factor: float
    ) -> Tensor:
        stride = payloads.shape[0] // sources
        merged = self._allocate(pieces, stride)
        call = Call("merge", self._format, bool(self.residuals), sources, stride, factor)
        guard = self.guard and self.guard.of_sums(sources, factor)
        self._run(call, pieces, payloads, merged.data_ptr(), guard)
        return merged

    def decode(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        ceiling: float = 0.0,
    ) -> None:
        stride = payloads.shape[0] // sources
        call = Call("decode", self._format, False, sources, stride, factor, ceiling)
        self._run(call, pieces, payloads)

    def collect(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, factor: float
    ) -> None:
        stride = payloads.shape[0] // sources
        call = Call("collect", self._format, False, sources, stride, factor, ceiling_for(factor))
        self._run(call, pieces, payloads)

    def read(self, piece: TileRange) -> Tensor:
        """What this rank means to send. Only kernels run, since it may be on a second stream."""
        tensor = self.values[piece.index]
        if not self.residuals:
            return piece.read(tensor)
        values = tensors.empty(piece.tiles * TILE, paddle.float32, tensor)
        residual = tensors.copy_of(self.residual_of(piece))  # The kernel would update it.
        task = piece.task(tensor, values.data_ptr(), residual.data_ptr())
        backends.run(Call("encode", "fp32", True), [task], tensor)
        return tensors.narrow(values, 0, piece.count)

    def _encode(self, pieces: Sequence[TileRange], payload: Tensor) -> Tensor:
        call = Call("encode", self._format, bool(self.residuals))
        self._run(call, pieces, payload, 0, self.guard)
        return payload

    def _run(
        self,
        call: Call,
        pieces: Sequence[TileRange],
        payload: Tensor,
        out: int = 0,
        guard: Guard | None = None,
    ) -> None:
        residuals = self.residuals if call.feedback else ()
        if guard:
            step_per_rms = guard.step_per_rms(call.format)
            call = Call(*call[:-2], guard.alarms.data_ptr(), step_per_rms)
        limits = guard.limits if guard else ()
        tasks = tasks_for(pieces, self.values, payload.data_ptr(), residuals, out, limits)
        backends.run(call, tasks, payload)

    def _bytes_of(self, pieces: Sequence[TileRange]) -> int:
        if tile_bytes := TILE_BYTES.get(self._format):
            return tiles_in(pieces) * tile_bytes
        return sum(self.codec.for_piece(piece).nbytes(piece.count) for piece in pieces)

    def _allocate(self, pieces: Sequence[TileRange], nbytes: int) -> Tensor:
        used, device_of = self._bytes_of(pieces), first_tensor(self.values)
        # Uninitialized memory must not reach the wire.
        if used != nbytes and not device_of.place.is_cpu_place():
            return tensors.zeros(nbytes, paddle.uint8, device_of)
        payload = tensors.empty(nbytes, paddle.uint8, device_of)
        if used != nbytes:
            tensors.as_numpy(payload).fill(0)
        return payload


def packer_for(
    codec: FlatCodec,
    values: Sequence[Tensor],
    residuals: Sequence[Tensor] = (),
    guard: Guard | None = None,
) -> Packer:
    if (isinstance(codec, FusedCodec) or codec.survey) and codec.has_kernels(first_tensor(values)):
        return FusedPacker(codec, values, residuals, guard)
    return (TilePacker if isinstance(codec, TileCodec) else Packer)(codec, values, residuals, guard)


def standalone_packer(codec: FlatCodec, values: Sequence[Tensor]) -> Packer:
    """A packer for payloads that are never merged, and so can each bring their own layout."""
    return Packer(codec, values) if codec.survey else packer_for(codec, values)
