"""Marks on rotated tiles that hold exact zeros, in Paddle ops. See docs/formats.md.

A header is a step with its mark, if any, in fp32 [n, 1]. The mark's code starts at bit `shift`.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import SMALLEST_STEP, ZERO_THRESHOLDS
from ...paddle_compat.tensors import constant, largest_magnitudes, scalar, viewed_as
from .blocks import Padding, clear_padding

# Halfway between whole numbers, since some devices multiply matrices with less precision.
_BORDERS = np.array(ZERO_THRESHOLDS) + 0.5


def zeros_in(tiles: Tensor, padding: Padding) -> Tensor:
    """1 at each exact zero, and else 0. Padding does not count."""
    # Paddle's == takes floats within 1e-15 as equal.
    return clear_padding(tiles.astype("bool").logical_not().astype("float32"), padding)


def needs_mark(zeros: Tensor, step: Tensor) -> Tensor:
    """Whether each tile needs a mark. The smallest step, or NaN, decides a tile without one."""
    return zeros.max(axis=1, keepdim=True).multiply_(step) > scalar(SMALLEST_STEP, step)


def with_mark(step: Tensor, needed: Tensor, errors: Tensor, shift: int = 0) -> Tensor:
    """The steps, marked where `needed`. `errors` are what the zeros would decode to, in steps."""
    is_passed = constant("zero borders", lambda: _BORDERS[:-1], step) < largest_magnitudes(errors)
    code = is_passed.sum(axis=1, dtype="int32", keepdim=True)
    code = code * scalar(1 << shift, step) if shift else code
    cleared, _ = _split_bits(step, shift)
    return paddle.where(needed, viewed_as(cleared + code, paddle.float32) * -1.0, step)


def with_code(header: Tensor, code: int) -> Tensor:
    """The headers, each with a mark of at least that code."""
    cleared, own = _split_bits(header.abs(), 0)
    own = own * (header < scalar(0.0, header)).astype("int32")
    return viewed_as(cleared + paddle.maximum(own, scalar(code, header)), paddle.float32) * -1.0


def split_off_mark(header: Tensor, shift: int = 0) -> tuple[Tensor, Tensor]:
    """The step, and the magnitude in steps that a value must exceed to be kept.

    The latter is negative without a mark, and NaN if the step is zero or NaN.
    """
    magnitude = header.abs()
    cleared, code = _split_bits(magnitude, shift)
    code = code // scalar(1 << shift, header) if shift else code
    # A marked header is negative, and any other loses by having its last bits cleared.
    step = paddle.maximum(header, viewed_as(cleared, paddle.float32))
    borders = constant("negated zero borders", lambda: -_BORDERS[:, None], header)
    return step, paddle.gather(borders, code.reshape([-1])).multiply_(header / magnitude)


def _split_bits(step: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """A step's bits above those of the code, and the rest, both as int32."""
    bits = viewed_as(step, paddle.int32)
    rest = bits % scalar(len(ZERO_THRESHOLDS) << shift, step)
    return bits - rest, rest
