"""The rotated family: each block is rotated before it is rounded, which spreads its outliers.

Each op over all values is a pass over a device's memory. So there are few, most work in place,
and large tensors lose their names as soon as they can, which frees them.
"""

from __future__ import annotations

from abc import abstractmethod
from copy import copy

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import BF16_LARGEST, MARKING_FORMATS, SIGNS, SMALLEST_STEP, TILE
from ..paddle_compat.tensors import constant, dense, largest_magnitudes, scalar, viewed_as
from .base import FlatCodec, TileCodec
from .blocks import Padding, clear_padding, pack_nibbles, unpack_nibbles
from .marks import needs_mark, split_off_mark, with_mark
from .pieces import TileRange

_SMALLEST_UNIT = 2.0**-14
"""A step is at least this share of its tile's size: a rotated peak is 1/128 of that or more."""


class Rotated(TileCodec):
    """An fp32 step, then the codes."""

    aligns_rows = True
    top: float
    """The highest level."""

    @abstractmethod
    def round_and_pack(self, levels: Tensor) -> Tensor:
        """Rounds values that are given in steps, in place. Returns their codes as bytes."""

    @abstractmethod
    def unpack_levels(self, words: Tensor) -> Tensor:
        """From the codes, given as int32."""

    def stored_step(self, step: Tensor) -> Tensor:
        return step

    def for_piece(self, piece: TileRange) -> FlatCodec:
        if not piece.padded_row_width:
            return self
        codec = copy(self)
        codec.row_width = piece.padded_row_width
        return codec

    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        size, zeros = size_and_zeros(tiles, padding)
        tiles = tiles / size
        poison = _take_out_poison(tiles, zeros)
        tiles = _rotated(tiles)
        unit = largest_magnitudes(tiles).scale_(1 / self.top).clip_(min=_SMALLEST_UNIT)
        codes = self.round_and_pack(tiles.divide_(unit))
        header = self.stored_step(unit * size).add_(poison)
        if self.tile_format in MARKING_FORMATS:
            tiles = in_steps(tiles)
            header = with_mark(header, needs_mark(zeros, header), tiles.multiply_(zeros))
        return paddle.concat([viewed_as(header, paddle.uint8), codes], axis=1)

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        words = viewed_as(packed, paddle.int32)
        header = viewed_as(dense(words[:, :1]), paddle.float32)
        values = in_steps(self.unpack_levels(dense(words[:, 1:])))
        if self.tile_format in MARKING_FORMATS:
            return restore(values, header)
        return values.multiply_(header)


class Int8(Rotated):
    top = 127.0

    def round_and_pack(self, levels: Tensor) -> Tensor:
        return viewed_as(levels.round_().astype("int8"), paddle.uint8)

    def unpack_levels(self, words: Tensor) -> Tensor:
        return viewed_as(words, paddle.int8).astype("float32")


class Int4(Rotated):
    top = 7.5

    def round_and_pack(self, levels: Tensor) -> Tensor:
        codes = pack_nibbles(levels.scale_(1.0, self.top).round_())
        levels.scale_(1.0, -self.top)
        return codes

    def unpack_levels(self, words: Tensor) -> Tensor:
        return unpack_nibbles(viewed_as(words, paddle.uint8)).scale_(1.0, -self.top)

    def stored_step(self, step: Tensor) -> Tensor:
        return zero_if_smallest(step)


def size_and_zeros(tiles: Tensor, padding: Padding = ()) -> tuple[Tensor, Tensor]:
    """Each tile's peak, raised to where its step is normal; and 1 at its exact zeros, else 0."""
    tiles = tiles.abs()
    smallest = scalar(SMALLEST_STEP / _SMALLEST_UNIT, tiles)
    size = paddle.maximum(tiles.max(axis=1, keepdim=True), smallest)
    tiles = tiles <= scalar(0.0, tiles)  # Paddle's == takes floats within 1e-15 as equal.
    return size, clear_padding(tiles.astype("float32"), padding)


def rotate(tiles: Tensor, padding: Padding = ()) -> tuple[Tensor, Tensor, Tensor]:
    """The rotated tiles, and their poison, as in `split_off_poison`; and their zeros."""
    size, zeros = size_and_zeros(tiles, padding)
    tiles = tiles / size
    poison = _take_out_poison(tiles, zeros)
    size = paddle.where(poison == 0, size, paddle.zeros_like(size))
    return _rotated(tiles).multiply_(size), poison, zeros


def in_steps(levels: Tensor) -> Tensor:
    """The values that rotated levels stand for. They are whole numbers."""
    return paddle.matmul(levels, constant("back rotation", lambda: _signed_hadamard().T, levels))


def restore(values: Tensor, header: Tensor, shift: int = 0) -> Tensor:
    """Turns values in steps into the values themselves, in place."""
    step, threshold = split_off_mark(header, shift)
    others = values.abs()
    is_kept = others > threshold
    # Zero or NaN. Not every device's clip keeps a NaN.
    others.multiply_(step * 0.0)
    values.multiply_(step).clip_(-BF16_LARGEST, BF16_LARGEST)
    return paddle.where_(is_kept, values, others)


def zero_if_smallest(step: Tensor) -> Tensor:
    """For formats with no level at zero, where only a step of zero keeps a tile of zeros."""
    return paddle.where(step > scalar(SMALLEST_STEP, step), step, paddle.zeros_like(step))


def _take_out_poison(units: Tensor, finite: Tensor) -> Tensor:
    """For tiles divided by their size, where an inf has become NaN: 0 or NaN for each.

    Some devices multiply matrices in fixed point, with one scale for all tiles. So tiles enter the
    product at one magnitude, and here each NaN is replaced by a value of `finite`.
    """
    poison = units.sum(axis=1, keepdim=True).scale_(0.0)
    paddle.where_(units < scalar(2.0, units), units, finite)
    return poison


def _rotated(units: Tensor) -> Tensor:
    return paddle.matmul(units, constant("rotation", lambda: _signed_hadamard() / TILE, units))


def _signed_hadamard() -> np.ndarray:
    matrix = np.ones((1, 1))
    while len(matrix) < TILE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.array(SIGNS)[:, None] * matrix
