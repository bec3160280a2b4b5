"""The rotated family: each block is rotated before it is rounded, which spreads its outliers.

Each op over all values is a pass over a device's memory. So there are few, most work in place,
and large tensors lose their names as soon as they can, which frees them.
"""

from __future__ import annotations

from abc import abstractmethod
from copy import copy

import paddle
from paddle import Tensor

from ...kernels.formats import BF16_LARGEST, MARKING_FORMATS, SMALLEST_STEP
from ...paddle_compat.tensors import dense, largest_magnitudes, scalar, viewed_as
from ..base import FlatCodec, TileCodec
from ..pieces import TileRange
from .blocks import Padding, pack_nibbles, unpack_nibbles
from .marks import needs_mark, split_off_mark, with_mark, zeros_in
from .rotation import rotate, rotate_back


class Rotated(TileCodec):
    """A codec that stores each rotated tile as an fp32 step, then the codes."""

    aligns_rows = True
    top: float
    """The highest level."""

    @abstractmethod
    def round_and_pack(self, levels: Tensor) -> Tensor:
        """Rounds values that are given in steps, in place. Returns their codes as bytes."""

    @abstractmethod
    def unpack_levels(self, words: Tensor) -> Tensor:
        """The levels that the codes stand for. `words` holds the codes as int32."""

    def stored_step(self, step: Tensor) -> Tensor:
        return step

    def for_piece(self, piece: TileRange) -> FlatCodec:
        if not piece.padded_row_width:
            return self
        codec = copy(self)
        codec.row_width = piece.padded_row_width
        return codec

    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        levels, poison = rotate(tiles)
        step = largest_magnitudes(levels).scale_(1 / self.top).clip_(min=SMALLEST_STEP)
        codes = self.round_and_pack(levels.divide_(step))
        header = self.stored_step(step).add_(poison)
        if self.tile_format in MARKING_FORMATS:
            errors = rotate_back(levels)
            del levels
            zeros = zeros_in(tiles, padding)
            header = with_mark(header, needs_mark(zeros, header), errors.multiply_(zeros))
        return paddle.concat([viewed_as(header, paddle.uint8), codes], axis=1)

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        words = viewed_as(packed, paddle.int32)
        header = viewed_as(dense(words[:, :1]), paddle.float32)
        values = rotate_back(self.unpack_levels(dense(words[:, 1:])))
        if self.tile_format in MARKING_FORMATS:
            return scale_by_step(values, header)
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


def scale_by_step(values: Tensor, header: Tensor, shift: int = 0) -> Tensor:
    """Turns values in steps into the values themselves, in place."""
    step, threshold = split_off_mark(header, shift)
    others = values.abs()
    is_kept = others > threshold
    # Zero or NaN. Not every device's clip keeps a NaN.
    others.multiply_(step * 0.0)
    values.multiply_(step).clip_(-BF16_LARGEST, BF16_LARGEST)
    return paddle.where_(is_kept, values, others)


def zero_if_smallest(step: Tensor) -> Tensor:
    """Zero in place of the smallest step. Without a level at zero, only that keeps zero tiles."""
    return paddle.where(step > scalar(SMALLEST_STEP, step), step, paddle.zeros_like(step))
