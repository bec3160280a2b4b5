"""The rotated family: each block is rotated before it is rounded, which spreads its outliers."""

from __future__ import annotations

from abc import abstractmethod
from copy import copy

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import BF16_LARGEST, MARKING_FORMATS, SIGNS, SMALLEST_STEP, TILE
from ..paddle_compat.tensors import constant, reinterpret
from .base import FlatCodec, TileCodec
from .blocks import as_blocks, as_bytes, pack_nibbles, peak_of, split_off_poison, unpack_nibbles
from .marks import needs_mark, split_off_mark, with_mark, zeros_in
from .pieces import TileRange


class Rotated(TileCodec):
    """An fp32 step, then the codes."""

    aligns_rows = True

    @abstractmethod
    def quantize(self, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """The step, and each value in steps."""

    @abstractmethod
    def pack_levels(self, levels: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack_levels(self, codes: Tensor) -> Tensor: ...

    def for_piece(self, piece: TileRange) -> FlatCodec:
        if not piece.padded_row_width:
            return self
        codec = copy(self)
        codec.row_width = piece.padded_row_width
        return codec

    def encode_portable(self, values: Tensor) -> Tensor:
        zeros = zeros_in(values, self.row_width) if self.tile_format in MARKING_FORMATS else None
        return self.pack_tiles(as_blocks(values), zeros).reshape([-1])

    def pack_tiles(self, tiles: Tensor, zeros: Tensor | None = None) -> Tensor:
        rotated, poison = rotate(tiles)
        step, levels = self.quantize(rotated)
        octets = as_bytes(step + poison)
        if zeros is not None:
            needed = needs_mark(zeros, zero_if_smallest(step))
            octets = with_mark(octets.astype("float32"), needed, in_steps(levels) * zeros)
        return as_bytes(octets.astype("uint8"), self.pack_levels(levels))

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        return restore(self.unpack_levels(packed[:, 4:]), packed[:, :4].astype("float32"))


class Int8(Rotated):
    def quantize(self, rotated: Tensor) -> tuple[Tensor, Tensor]:
        step = (peak_of(rotated) * (1 / 127)).clip(min=SMALLEST_STEP)
        return step, paddle.round(rotated / step)

    def pack_levels(self, levels: Tensor) -> Tensor:
        return levels.astype("int8")

    def unpack_levels(self, codes: Tensor) -> Tensor:
        return reinterpret(codes, paddle.int8).astype("float32")


class Int4(Rotated):
    def quantize(self, rotated: Tensor) -> tuple[Tensor, Tensor]:
        step = (peak_of(rotated) * (1 / 7.5)).clip(min=SMALLEST_STEP)
        return zero_if_smallest(step), paddle.round(rotated / step + 7.5).clip(0, 15) - 7.5

    def pack_levels(self, levels: Tensor) -> Tensor:
        return pack_nibbles(levels + 7.5)

    def unpack_levels(self, codes: Tensor) -> Tensor:
        return unpack_nibbles(codes) - 7.5


def rotate(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated tiles, and their poison as in `split_off_poison`."""
    tiles, poison = split_off_poison(tiles)
    # Tiles enter the product at one magnitude, since some devices multiply in fixed point.
    size = peak_of(tiles)
    return paddle.matmul(tiles / size, _rotation(tiles)) * (1 / TILE) * size, poison


def in_steps(levels: Tensor) -> Tensor:
    """The values that rotated levels stand for. They are whole numbers."""
    return paddle.matmul(levels, _rotation(levels), transpose_y=True)


def restore(levels: Tensor, octets: Tensor) -> Tensor:
    """`octets` are the bytes of an fp32 or bf16 step, as floats."""
    octets, threshold = split_off_mark(octets)
    if octets.shape[1] == 2:
        octets = paddle.concat([paddle.zeros_like(octets), octets], axis=1)
    step, values = reinterpret(octets.astype("uint8"), paddle.float32), in_steps(levels)
    values = paddle.where(values.abs() < threshold, paddle.zeros_like(values), values)
    # Not every device's clip keeps a NaN.
    return (values * step).clip(-BF16_LARGEST, BF16_LARGEST) + step * 0.0


def zero_if_smallest(step: Tensor) -> Tensor:
    """For formats with no level at zero, where only a step of zero keeps a tile of zeros."""
    return paddle.where(step > SMALLEST_STEP, step, paddle.zeros_like(step))


def _rotation(device_of: Tensor) -> Tensor:
    return constant("rotation", _signed_hadamard, device_of)


def _signed_hadamard() -> np.ndarray:
    matrix = np.ones((1, 1))
    while len(matrix) < TILE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.array(SIGNS)[:, None] * matrix
