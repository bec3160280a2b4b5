"""Marks on rotated tiles that hold exact zeros, in Paddle ops. See docs/formats.md.

A step is given as its bytes, in fp32 [n, 4] or, for a bf16 step, [n, 2].
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import TILE, ZERO_THRESHOLDS, tiles_for
from ..paddle_compat import tensors
from .blocks import as_blocks, is_zero, value_of

_SIGN = 128


def zeros_in(values: Tensor, row_width: int) -> Tensor:
    """For each tile, 1 at its exact zeros and else 0. Padding does not count."""
    zeros = as_blocks(is_zero(values).astype("float32"))
    if not row_width:
        return zeros
    padded = tiles_for(row_width) * TILE
    is_value = tensors.constant(("row", row_width), lambda: np.arange(padded) < row_width, values)
    return (zeros.reshape([-1, padded]) * is_value).reshape([-1, TILE])


def needs_mark(zeros: Tensor, step: Tensor) -> Tensor:
    """1 or 0 for each tile. A step of zero or NaN decides the whole tile, and needs none."""
    return zeros.max(axis=1, keepdim=True) * (step > 0).astype("float32")


def with_mark(octets: Tensor, needed: Tensor, errors: Tensor) -> Tensor:
    """`errors` are what the tiles' zeros would decode to, in steps."""
    thresholds = tensors.constant("zero thresholds", lambda: ZERO_THRESHOLDS[:-1], errors)
    worst = paddle.round(errors.abs().max(axis=1, keepdim=True))
    code = (thresholds < worst).astype("float32").sum(axis=1, keepdim=True)
    return _changed(octets, (code - _last_four_bits(octets)) * needed, needed * _SIGN)


def split_off_mark(octets: Tensor) -> tuple[Tensor, Tensor]:
    """The step without its mark, and the magnitude in steps below which a value is zero."""
    is_marked, code = (octets[:, -1:] >= _SIGN).astype("float32"), _last_four_bits(octets)
    threshold = (value_of(code, ZERO_THRESHOLDS) + 0.5) * is_marked
    return _changed(octets, code * is_marked * -1, is_marked * -_SIGN), threshold


def _last_four_bits(octets: Tensor) -> Tensor:
    return octets[:, :1] - paddle.floor(octets[:, :1] * (1 / 16)) * 16


def _changed(octets: Tensor, first: Tensor, last: Tensor) -> Tensor:
    places = np.eye(count := octets.shape[1])
    at_first = tensors.constant(("first byte", count), lambda: places[0], octets)
    at_last = tensors.constant(("last byte", count), lambda: places[-1], octets)
    return octets + first * at_first + last * at_last
