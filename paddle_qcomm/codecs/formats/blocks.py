"""Paddle ops that the portable codecs share. Blocks are the rows of an fp32 matrix.

XPU has no kernel to divide by a Python number, so the codecs multiply by its inverse.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import SMALLEST_STEP, TILE, borders_of, tiles_for
from ...paddle_compat import tensors

Levels = tuple[float, ...]
Padding = Sequence[tuple[int, int, int]]
"""(first tile, rows, width) of each run of rows that end in a tile which they do not fill."""


def as_blocks(values: Tensor, size: int = TILE) -> Tensor:
    """Flat values as rows of `size`, the last one padded with zeros."""
    return tensors.padded(values, -(-values.shape[0] // size) * size).reshape([-1, size])


def padding_of(count: int, row_width: int = 0) -> Padding:
    """Where flat values get padded. They may be rows of `row_width` that are padded already."""
    width = row_width or count
    return [(0, tiles_for(count) // tiles_for(width), width)] if width % TILE else []


def clear_padding(tiles: Tensor, padding: Padding) -> Tensor:
    """Multiplies the padding by zero, in place."""
    for first, rows, width in padding:
        if rows == 1:  # Its last tile will do, so that long rows need no long constants.
            first, width = first + width // TILE, width % TILE
        part = tensors.narrow(tiles, first, first + rows * tiles_for(width))
        part.reshape([rows, -1]).multiply_(_is_value(width, tiles))
    return tiles


def _is_value(width: int, device_of: Tensor) -> Tensor:
    padded = tiles_for(width) * TILE
    return tensors.constant(("row", width), lambda: np.arange(padded) < width, device_of)


def split_off_poison(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks, with zeros for those that are not finite; and for each, 0 or else NaN."""
    poison = (blocks * 0.0).sum(axis=1, keepdim=True)
    return paddle.where(poison == 0, blocks, paddle.zeros_like(blocks)), poison


def is_zero(values: Tensor) -> Tensor:
    return values.abs() <= 0  # Paddle's == takes floats within 1e-15 as equal.


def peak_of(blocks: Tensor) -> Tensor:
    """Each block's largest magnitude, raised to where one can divide by it."""
    return blocks.abs().max(axis=1, keepdim=True).clip(min=SMALLEST_STEP)


def as_bytes(*columns: Tensor) -> Tensor:
    parts = [tensors.reinterpret(part, paddle.uint8) for part in columns]
    return paddle.concat(parts, axis=1) if len(parts) > 1 else parts[0]


def pack_nibbles(codes: Tensor) -> Tensor:
    return (codes[:, TILE // 2 :] * 16).add_(tensors.dense(codes[:, : TILE // 2])).astype("uint8")


def unpack_nibbles(pairs: Tensor) -> Tensor:
    pairs = pairs.astype("float32")
    high = (pairs * (1 / 16)).floor_()
    return paddle.concat([pairs.subtract_(high * 16), high], axis=1)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return paddle.gather(table, codes.astype("int32").reshape([-1])).reshape(codes.shape)


def value_of(codes: Tensor, levels: Levels) -> Tensor:
    return look_up(tensors.constant(levels, lambda: levels, codes), codes)


def count_below(values: Tensor, borders: Tensor) -> Tensor:
    """How many of 2^n - 1 rising borders lie below each value, as fp32."""
    counts, step = paddle.zeros_like(values), (borders.shape[0] + 1) // 2
    while step:
        counts = counts + (look_up(borders, counts + (step - 1)) < values).astype("float32") * step
        step //= 2
    return counts


def nearest_level(values: Tensor, levels: Levels) -> Tensor:
    def borders() -> list[float]:
        missing = (1 << (len(levels) - 1).bit_length()) - len(levels)
        return borders_of(levels) + [float("inf")] * missing

    return count_below(values, tensors.constant(("borders", levels), borders, values))
