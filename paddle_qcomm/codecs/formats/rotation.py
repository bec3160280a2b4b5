"""The signed Hadamard transform of tiles, as a matrix product. See docs/formats.md."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import SIGNS, TILE
from ...paddle_compat import tensors
from .blocks import as_blocks, peak_of, split_off_poison

_ROWS_STAY_APART: dict[str, bool] = {}
_BLOCK_ROWS = 64


def rotate(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated tiles in new memory; and for each, 0 if it is finite and else NaN."""
    if keeps_rows_apart(tiles):
        rotated = _product(tiles)
        return rotated, rotated[:, :1] * 0.0  # An inf or NaN reaches every value of its tile.
    tiles, poison = split_off_poison(tiles)
    size = peak_of(tiles)
    return _product(tiles.divide_(size)).multiply_(size), poison


def rotate_back(levels: Tensor) -> Tensor:
    """The values that rotated levels stand for, in steps. They are whole numbers."""
    matrix = tensors.constant("back rotation", lambda: _signed_hadamard().T, levels)
    return paddle.matmul(levels, matrix)


def keeps_rows_apart(device_of: Tensor) -> bool:
    """Tries once whether a row's product is as good beside rows that are huge or not finite.

    Some devices multiply matrices in fixed point, with one scale for all rows. There, tiles must
    enter the product finite and at one magnitude, which takes several more passes.
    """
    place = str(device_of.place)
    if place not in _ROWS_STAY_APART:
        sizes = np.array([[1e-30], [1.0], [3e38], [1.0], [1.0]])
        rows = (np.sin(np.arange(TILE) ** 2) * sizes).astype(np.float32)
        expected = rows[:3] @ _signed_hadamard() / TILE
        rows[3:, 7] = np.inf, np.nan
        got = tensors.to_host(_product(tensors.to_device(rows, device_of)))
        # Wide enough for TF32.
        is_close = np.abs(got[:3] - expected) < sizes[:3] / 1000
        _ROWS_STAY_APART[place] = bool(is_close.all() and not np.isfinite(got[3:]).any())
    return _ROWS_STAY_APART[place]


def _product(tiles: Tensor) -> Tensor:
    # Dividing first keeps every partial sum within the range of the values.
    matrix = tensors.constant("rotation", lambda: _signed_hadamard() / TILE, tiles)
    product, rows = paddle.matmul(tiles, matrix), tiles.shape[0]
    if rest := rows % _BLOCK_ROWS:
        # A BLAS adds in another order in the rows that do not fill one of its blocks. A tile's
        # bits must not depend on where its bucket ends, so those rows get a whole block.
        last = tensors.narrow(tiles, rows - rest, rows).reshape([-1])
        block = paddle.matmul(as_blocks(tensors.padded(last, _BLOCK_ROWS * TILE)), matrix)
        tensors.copy_into(
            tensors.narrow(product, rows - rest, rows), tensors.narrow(block, 0, rest)
        )
    return product


def _signed_hadamard() -> np.ndarray:
    matrix = np.ones((1, 1))
    while len(matrix) < TILE:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.array(SIGNS)[:, None] * matrix
