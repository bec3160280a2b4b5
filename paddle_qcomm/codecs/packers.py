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
from .piece_packer import NO_GAP, RESIDUAL, Gap, Packer, ceiling_for
from .pieces import TileRange, tasks_for, tiles_in
from .tile_packer import TilePacker
from .views import first_tensor

__all__ = ["RESIDUAL", "Gap", "Packer", "ceiling_for", "packer_for", "standalone_packer"]


class FusedPacker(Packer):
    """Runs a tile format's kernels straight on the tensors' memory."""

    def __init__(self, codec: FlatCodec, *rest: Any) -> None:
        super().__init__(codec, *rest)
        self._format: str = getattr(codec, "tile_format", codec.name)
        kernels = backends.kernels_for(first_tensor(self.values))
        assert kernels is not None
        self._kernels = kernels

    def encode(self, pieces: Sequence[TileRange], nbytes: int, unsent: int = 0) -> Tensor:
        return self._encode(pieces, self._allocate(pieces, nbytes, unsent))

    def encode_into(self, pieces: Sequence[TileRange], payload: Tensor) -> Tensor:
        if self._bytes_of(pieces) != payload.shape[0]:
            return super().encode_into(pieces, payload)
        return self._encode(pieces, payload)

    def merge(
        self, pieces: Sequence[TileRange], payloads: Tensor, sources: int, factor: float
    ) -> Tensor:
        merged = self._allocate(pieces, payloads.shape[0] // sources)
        self._merge(pieces, payloads, sources, factor, NO_GAP, merged.data_ptr())
        return merged

    def merge_into(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        gap: Gap,
        zeros: Tensor,
        start: int,
    ) -> None:
        self._merge(pieces, payloads, sources, 1.0, gap, zeros.data_ptr() + start)

    def decode(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        ceiling: float = 0.0,
    ) -> None:
        how = sources, payloads.shape[0] // sources, factor, ceiling
        tasks = tasks_for(pieces, self.values, payloads.data_ptr())
        self._kernels(Call("decode", self._format, False, *how), tasks)

    def collect(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        gap: Gap = NO_GAP,
    ) -> None:
        how = sources, (payloads.shape[0] - gap.nbytes) // sources, factor, ceiling_for(factor)
        tasks = tasks_for(pieces, self.values, payloads.data_ptr())
        self._kernels(Call("collect", self._format, False, *how, *gap), tasks)

    def read(self, piece: TileRange) -> Tensor:
        """What this rank means to send. Only kernels run, since it may be on a second stream."""
        tensor = self.values[piece.index]
        if not self.residuals:
            return piece.read(tensor)
        values = tensors.empty(piece.tiles * TILE, paddle.float32, tensor)
        residual = tensors.copy_of(self.residual_of(piece))  # The kernel would update it.
        task = piece.task(tensor, values.data_ptr(), residual.data_ptr())
        self._kernels(Call("encode", "fp32", True), [task])
        return tensors.narrow(values, 0, piece.count)

    def _encode(self, pieces: Sequence[TileRange], payload: Tensor) -> Tensor:
        self._pack("encode", (1, 0, 1.0, 0.0, *NO_GAP), self.guard, pieces, payload, 0)
        return payload

    def _merge(
        self,
        pieces: Sequence[TileRange],
        payloads: Tensor,
        sources: int,
        factor: float,
        gap: Gap,
        out: int,
    ) -> None:
        how = sources, (payloads.shape[0] - gap.nbytes) // sources, factor, 0.0, *gap
        guard = self.guard and self.guard.of_sums(sources, factor)
        self._pack("merge", how, guard, pieces, payloads, out)

    def _pack(
        self,
        kernel: str,
        how: tuple[Any, ...],
        guard: Guard | None,
        pieces: Sequence[TileRange],
        payload: Tensor,
        out: int,
    ) -> None:
        """Run a kernel that writes packed tiles. `how` has a `Call`'s fields up to its guard's."""
        limits: Sequence[int] = ()
        if guard:
            limits = guard.limits
            how += guard.alarms.data_ptr(), guard.step_per_rms(self._format)
        tasks = tasks_for(pieces, self.values, payload.data_ptr(), self.residuals, out, limits)
        self._kernels(Call(kernel, self._format, bool(self.residuals), *how), tasks)

    def _bytes_of(self, pieces: Sequence[TileRange]) -> int:
        if tile_bytes := TILE_BYTES.get(self._format):
            return tiles_in(pieces) * tile_bytes
        return sum(self.codec.for_piece(piece).nbytes(piece.count) for piece in pieces)

    def _allocate(self, pieces: Sequence[TileRange], nbytes: int, unsent: int = 0) -> Tensor:
        # Uninitialized memory must not reach the wire.
        has_gaps, device_of = self._bytes_of(pieces) + unsent < nbytes, first_tensor(self.values)
        if has_gaps and not device_of.place.is_cpu_place():
            return tensors.zeros(nbytes, paddle.uint8, device_of)
        payload = tensors.empty(nbytes, paddle.uint8, device_of)
        if has_gaps:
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
