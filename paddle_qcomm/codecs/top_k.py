"""The largest values of each chunk, in 2 bits each. docs/formats.md has the layout.

The device selects them. The host packs them, since they are few.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..paddle_compat import tensors

_WIDEST_CHUNK = 4096
_LEVEL_BYTES = 8


class Entries(NamedTuple):
    """Flat positions, each at most once, and their values."""

    positions: np.ndarray
    values: np.ndarray

    def added_to(self, total: Tensor, factor: float) -> Tensor:
        if not len(self.positions):
            return total
        values = tensors.to_device(self.values * np.float32(factor), total)
        return paddle.index_add(total, tensors.to_device(self.positions, total), 0, values)


class TopK:
    """The format for `count` values. Its size does not depend on them."""

    def __init__(self, count: int, density: float) -> None:
        self._chunks = -(-count // _WIDEST_CHUNK)
        self._width = -(-count // self._chunks)
        self._kept = max(1, round(density * self._width))
        # Elias-Fano coding: a position's low bits as they are, and the rest in unary.
        self._low_bits = (self._width // self._kept).bit_length() - 1
        self._unary_bits = self._kept + ((self._width - 1) >> self._low_bits)
        self._bits = self._unary_bits + self._kept * (self._low_bits + 2)
        self.nbytes = self._chunks * (_LEVEL_BYTES + -(-self._bits // 8))

    def encode(self, flat: Tensor) -> np.ndarray:
        positions, values = self._largest(flat)
        is_sent, sizes = values != 0, np.abs(values)
        is_large = sizes > _mean(sizes, is_sent)
        levels = np.hstack([_mean(sizes, is_sent & ~is_large), _mean(sizes, is_large)])
        unary = np.zeros((self._chunks, self._unary_bits), np.uint8)
        chunks, places = np.nonzero(is_sent)
        unary[chunks, (positions[is_sent] >> self._low_bits) + places] = 1
        planes = [positions >> bit & 1 for bit in range(self._low_bits)] + [is_large, values < 0]
        bits = np.hstack([unary, *((plane & is_sent).astype(np.uint8) for plane in planes)])
        packed = np.packbits(bits, axis=1, bitorder="little")
        return np.hstack([levels.view(np.uint8), packed]).ravel()

    def decode(self, payload: np.ndarray) -> Entries:
        rows = payload.reshape(self._chunks, -1)
        levels = rows[:, :_LEVEL_BYTES].copy().view("<f4")
        bits = np.unpackbits(rows[:, _LEVEL_BYTES:], axis=1, count=self._bits, bitorder="little")
        unary, planes = np.hsplit(bits, [self._unary_bits])
        chunks, ones = np.nonzero(unary)
        is_sent = np.arange(self._kept) < unary.sum(axis=1, keepdims=True)
        *low, is_large, is_negative = (
            plane[is_sent].astype(np.int16) for plane in np.hsplit(planes, self._low_bits + 2)
        )
        highs = ones - np.nonzero(is_sent)[1]
        positions = (highs << self._low_bits) + sum(plane << bit for bit, plane in enumerate(low))
        values = levels[chunks, is_large] * (1 - 2 * is_negative)
        return Entries(chunks * self._width + positions, values)

    def _largest(self, flat: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """By position in each chunk, and with zeros last: those are not sent, and stay zero."""
        rows = tensors.padded(flat, self._chunks * self._width).reshape([self._chunks, -1])
        _, found = paddle.topk(rows.abs(), self._kept, axis=1)
        values = tensors.to_host(paddle.index_sample(rows, found))
        positions = tensors.to_host(found).astype(np.int16)
        order = np.argsort(positions + self._width * (values == 0), axis=1)
        return np.take_along_axis(positions, order, 1), np.take_along_axis(values, order, 1)


def _mean(sizes: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    totals = sizes.sum(axis=1, dtype=np.float64, where=is_counted, keepdims=True)
    return (totals / np.maximum(1, is_counted.sum(axis=1, keepdims=True))).astype("<f4")
