"""Keeps a gradient that suddenly grows from drowning its small values in rounding noise.

Adam remembers the size of each weight's gradient for a thousand steps, so one step of such noise
would all but freeze the weight. The host cannot step in without waiting for the device. So the
encoder itself marks each tile that has outgrown its tensor's limit. What is within the rounding
error of zero then arrives as zero, and a flag tells the host to choose a finer codec.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..kernels.formats import BF16_LARGEST, GUARD_CODE, GUARDED_FORMATS, SMALLEST_STEP, TILE
from ..paddle_compat import tensors
from .formats.marks import with_code
from .pieces import TileRange

_PEAK_OVER_RMS = 2.7
"""The peak over the root mean square of 128 Gaussian values, as a rotated tile's are."""


class Guard(NamedTuple):
    """The limits of a packer's tensors."""

    limits: Sequence[int]
    """Each tensor's `guard_word`, or 0 if it has no limit."""
    alarms: Tensor
    """The int32 flags that a tile over its limit sets."""
    scale: float = 1.0
    """How many times a tensor's own values the encoded ones may be, as sums of several ranks'."""

    def of_sums(self, sources: int, factor: float) -> Guard:
        return Guard(self.limits, self.alarms, self.scale * max(1.0, sources * factor))

    def step_per_rms(self, tile_format: str) -> float:
        """What turns a tile's root mean square into its step."""
        return self.scale * _PEAK_OVER_RMS / math.sqrt(TILE) / GUARDED_FORMATS[tile_format]

    def applied(self, packed: Tensor, pieces: Sequence[TileRange], tile_format: str) -> Tensor:
        """Marks the tiles over their limits, as the kernels do, in uint8 [n, tile_bytes].
        One alarm sets all flags."""
        ratio = self.step_per_rms(tile_format)
        limits = paddle.concat(
            [
                tensors.filled(piece.tiles, _largest_step(self.limits[piece.index], ratio), packed)
                for piece in pieces
            ]
        ).reshape([-1, 1])
        words = tensors.viewed_as(packed, paddle.int32)
        header = tensors.viewed_as(tensors.dense(words[:, :1]), paddle.float32)
        is_over = header.abs() > limits
        is_raised = is_over.astype("float32").max(axis=0).astype("int32")
        tensors.copy_into(self.alarms, paddle.maximum(self.alarms, is_raised))
        header = paddle.where(is_over, with_code(header, GUARD_CODE), header)
        words = paddle.concat([tensors.viewed_as(header, paddle.int32), words[:, 1:]], axis=1)
        return tensors.viewed_as(words, paddle.uint8)


def guard_word(largest_rms: float, flag: int) -> int:
    """A `Task.guard`, for the largest root mean square that a tile may have."""
    limit = min(max(largest_rms, SMALLEST_STEP), BF16_LARGEST)
    return int.from_bytes(struct.pack("<fI", limit, flag), "little")


def _largest_step(word: int, step_per_rms: float) -> float:
    limit, _ = struct.unpack("<fI", word.to_bytes(8, "little"))
    return min(max(limit * step_per_rms, SMALLEST_STEP), BF16_LARGEST) if word else BF16_LARGEST
