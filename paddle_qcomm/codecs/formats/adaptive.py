"""`adaptive`: rotated tiles, each with as many bits as its share of the energy earns."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...kernels import formats
from ...kernels.formats import PLANE_BYTES, SMALLEST_STEP, TILE, tiles_for
from ...paddle_compat import tensors
from ...paddle_compat.tensors import reinterpret
from ..base import FlatCodec, FusedCodec, TileCodec
from ..pieces import TileRange
from .bit_map import MOST_BITS, bit_map, budget_for, layout_of
from .blocks import Padding, as_blocks, as_bytes, is_zero, padding_of, peak_of
from .marks import needs_mark, with_mark, zeros_in
from .rotated import scale_by_step, zero_if_smallest
from .rotation import rotate, rotate_back

_FULL_TILE = 2 + MOST_BITS * PLANE_BYTES
_CODE_SHIFT = 16
"""The bit at which a mark's code starts, since a step is the upper half of an fp32."""


class Adaptive(FlatCodec):
    """The codec `adaptive`. Its payload starts with a bit map, unless the ranks derive one."""

    name = "adaptive"
    aligns_rows = True

    def __init__(self, budget: float) -> None:
        self.budget, self.survey = budget, LEVELS

    def layout_for(self, surveyed: np.ndarray) -> np.ndarray:
        return layout_of(bit_map(surveyed, self.budget))

    def nbytes(self, count: int) -> int:
        return budget_for(tiles_for(count), self.budget)

    def for_piece(self, piece: TileRange) -> FlatCodec:
        return self if piece.layout is None else MappedTiles(piece.layout, piece.padded_row_width)

    def encode_portable(self, values: Tensor) -> Tensor:
        bits = bit_map(tensors.to_host(LEVELS.encode_portable(values)), self.budget)
        return self._with_bit_map(bits, MappedTiles(layout_of(bits)).encode_portable(values))

    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        mapped, tiles = self._split_payload(payload, count)
        return mapped.decode_portable(tiles, count)

    def encode_with_kernels(self, values: Tensor) -> Tensor:
        bits = bit_map(tensors.to_host(LEVELS.encode_with_kernels(values)), self.budget)
        return self._with_bit_map(bits, MappedTiles(layout_of(bits)).encode(values))

    def decode_with_kernels(self, payload: Tensor, count: int, dtype: Any) -> Tensor:
        mapped, tiles = self._split_payload(payload, count)
        return mapped.decode(tiles, [count], dtype)

    def _with_bit_map(self, bits: np.ndarray, tiles: Tensor) -> Tensor:
        payload = tensors.empty(self.nbytes(len(bits) * TILE), paddle.uint8, tiles)
        end = len(bits) + tiles.shape[0]
        spare = np.zeros(payload.shape[0] - end, np.uint8)
        for start, part in [(0, bits), (len(bits), tiles), (end, spare)]:
            if len(part):
                part = part if part is tiles else tensors.to_device(part, tiles)
                tensors.copy_into(tensors.narrow(payload, start, start + len(part)), part)
        return payload

    def _split_payload(self, payload: Tensor, count: int) -> tuple[MappedTiles, Tensor]:
        start = tiles_for(count)
        bits = tensors.to_host(tensors.narrow(payload, 0, start))
        if bits.max() > MOST_BITS or start + (layout := layout_of(bits))[-1] > payload.shape[0]:
            raise ValueError("this is no adaptive payload: its bit map does not fit its size")
        if not layout[-1]:  # Paddle 2.6 has no empty slices.
            return MappedTiles(layout), tensors.empty(0, paddle.uint8, payload)
        return MappedTiles(layout), tensors.narrow(payload, start, start + int(layout[-1]))


class MappedTiles(FusedCodec):
    """A run of adaptive tiles whose bit map both sides know."""

    name = tile_format = "adaptive"
    layout: np.ndarray

    def __init__(self, layout: np.ndarray, row_width: int = 0) -> None:
        self.layout, self.row_width = layout, row_width

    @property
    def bits(self) -> float:
        return 8 * self.nbytes(0) / (TILE * (len(self.layout) - 1))

    def nbytes(self, count: int) -> int:
        return int(self.layout[-1] - self.layout[0])

    def encode_portable(self, values: Tensor) -> Tensor:
        if not self.nbytes(0):
            return tensors.empty(0, paddle.uint8, values)
        tiles = as_blocks(values)
        zeros = zeros_in(tiles, padding_of(values.shape[0], self.row_width))
        rotated, poison = rotate(tiles)
        rotated = paddle.where(poison == 0, rotated, paddle.zeros_like(rotated))
        top = self._column_by_bits(_top_level, values)
        step = self._step(rotated, top)
        needed = needs_mark(zeros, step)
        step = _rounded_up_to_bf16(step, unit=needed.astype("float32") * 15 + 1)
        codes = paddle.minimum(paddle.round(rotated / step + top).clip(min=0), top * 2)
        errors = rotate_back(codes - top).multiply_(zeros)
        header = with_mark(zero_if_smallest(step) + poison, needed, errors, _CODE_SHIFT)
        upper_half = as_bytes(header)[:, 2:].astype("float32")
        planes, weights = [], _bit_weights(values)
        for _ in range(MOST_BITS):
            rest = paddle.floor(codes * 0.5)
            planes.append(((codes - rest * 2).reshape([-1, PLANE_BYTES, 8]) * weights).sum(axis=2))
            codes = rest
        full = paddle.concat([upper_half, *planes], axis=1).reshape([-1])
        kept = np.flatnonzero(self._kept_bytes()).astype(np.int32)
        return paddle.gather(full, tensors.to_device(kept, values)).astype("uint8")

    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        if not self.nbytes(0):
            return tensors.zeros(count, paddle.float32, payload)
        kept = self._kept_bytes().ravel()
        # Each byte of a full-sized tile comes from the payload, or from a zero put before it.
        origins = tensors.to_device(np.cumsum(kept, dtype=np.int32) * kept, payload)
        source = [tensors.zeros(1, paddle.float32, payload), payload.astype("float32")]
        full = paddle.gather(paddle.concat(source), origins).reshape([-1, _FULL_TILE])
        codes, weights = 0.0, _bit_weights(payload)
        for plane in range(MOST_BITS):
            start = 2 + plane * PLANE_BYTES
            shifted = paddle.floor(full[:, start : start + PLANE_BYTES].unsqueeze(2) / weights)
            codes += (shifted - paddle.floor(shifted * 0.5) * 2).reshape([-1, TILE]) * 2.0**plane
        top = self._column_by_bits(_top_level, payload)
        octets = paddle.concat([paddle.zeros_like(full[:, :2]), full[:, :2]], axis=1)
        header = reinterpret(octets.astype("uint8"), paddle.float32)
        return scale_by_step(rotate_back(codes - top), header, _CODE_SHIFT).reshape([-1])[:count]

    def _step(self, rotated: Tensor, top: Tensor) -> Tensor:
        factors = np.array([formats.COARSE_STEPS.get(bits, 0) for bits in range(MOST_BITS + 1)])
        factor = self._column_by_bits(lambda bits: factors[bits], rotated)
        coarse = (rotated.abs() * (1 / TILE)).sum(axis=1, keepdim=True) * factor
        fine = peak_of(rotated) / top.clip(min=1)
        takes_coarse = paddle.logical_or(top < 1, paddle.logical_and(factor > 0, coarse < fine))
        # If the peak could lose more than a step, error feedback would pile up in it.
        return paddle.maximum(
            paddle.where(takes_coarse, coarse, fine), peak_of(rotated) / (top + 1)
        )

    def _column_by_bits(self, of_bits: Any, device_of: Tensor) -> Tensor:
        column = of_bits(np.diff(self.layout) // PLANE_BYTES).astype(np.float32)[:, None]
        return tensors.to_device(column, device_of)

    def _kept_bytes(self) -> np.ndarray:
        return np.arange(_FULL_TILE) < np.diff(self.layout)[:, None]


class _Levels(TileCodec):
    """The survey of `adaptive`: one byte that says how large a tile is. It cannot be decoded."""

    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        rotated, poison = rotate(tiles)
        peak = rotated.abs().max(axis=1, keepdim=True)
        peak = paddle.where(poison == 0, peak, poison)
        octets = as_bytes(peak).astype("float32")
        upper_bits = octets[:, 3:] * 4 + paddle.floor(octets[:, 2:3] * (1 / 64))
        level = (upper_bits - formats.LEVEL_OFFSET).clip(1, formats.TOP_LEVEL)
        return paddle.where(is_zero(peak), peak, level).astype("uint8")

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        raise TypeError("levels do not hold the values")


LEVELS = _Levels("level")


def _top_level(bits: np.ndarray) -> np.ndarray:
    return (2.0**bits - 1) / 2


def _bit_weights(device_of: Tensor) -> Tensor:
    return tensors.constant("bit weights", lambda: 2.0 ** np.arange(8), device_of)


def _rounded_up_to_bf16(step: Tensor, unit: Tensor) -> Tensor:
    """The step as a bf16, rounded up to a multiple of `unit` in its last place."""
    octets = as_bytes(step.clip(SMALLEST_STEP, formats.BF16_LARGEST)).astype("float32")
    lower_half = octets[:, :1] + octets[:, 1:2]
    upper_half = octets[:, 2:3] + octets[:, 3:] * 256 + lower_half.clip(max=1)
    upper_half = paddle.minimum(
        paddle.floor((upper_half + unit - 1) / unit) * unit, unit * -1 + 0x7F80
    )
    high = paddle.floor(upper_half * (1 / 256))
    parts = [paddle.zeros_like(octets[:, :2]), upper_half - high * 256, high]
    return reinterpret(paddle.concat(parts, axis=1).astype("uint8"), paddle.float32)
