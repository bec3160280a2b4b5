"""Constants of the payload formats, shared by the kernels and the portable codecs."""

from __future__ import annotations

from collections.abc import Sequence

TILE = 128
"""The number of values that kernels handle at once. Tensors are cut only at multiples of it."""

TILE_BYTES = {
    "fp32": 4 * TILE,
    "fp16": 2 * TILE,
    "bf16": 2 * TILE,
    "scaled-fp16": 8 + 2 * TILE,
    "fp8": 4 + TILE,
    "int8": 4 + TILE,
    "residual": 4 + TILE,
    "int4": 4 + TILE // 2,
    "float4": 8 + TILE // 2,
    "normfloat4": 8 + TILE // 2,
    "level": 1,
}

PLANE_BYTES = TILE // 8
"""The bytes of a plane. An adaptive tile has a 2-byte step, and a plane for each bit of a code."""

LEVEL_SHIFT, LEVEL_OFFSET, TOP_LEVEL = 22, 74, 255
"""What turns the upper bits of a tile's rotated peak into its level: two levels to an octave, from
2^-90 to 2^37. Level 0 is a tile of zeros."""

COARSE_STEPS = {1: 2.0, 2: 1.25, 3: 0.734375}
"""The best step for Gaussian values over their mean magnitude, by bits. It clips the tails."""

SIGNS = tuple((-1.0) ** bin(index & index >> 1).count("1") for index in range(TILE))
"""The Rudin-Shapiro sequence, applied before the Hadamard transform.

Without it, a block's mean would land on one coefficient and coarsen the step for all others.
"""

SMALLEST_STEP = 2.0**-126
"""The smallest normal fp32. Its reciprocal is finite."""

MARKING_FORMATS = ("int8", "int4", "adaptive")
"""The formats that mark a tile with exact zeros beside other values, by the sign of its step."""

ZERO_THRESHOLDS = (*range(1, 9), *(8 + 2**power for power in range(8)))
"""How many steps from zero a value decodes as zero, by the code in a marked step's last four bits.

The last one is beyond any rounding error, which is at most one step for each of 128 levels.
"""

GUARDED_FORMATS = {"int8": 127.0, "int4": 7.5}
"""The formats whose kernels can mark a tile that has outgrown a limit, and their highest levels."""

GUARD_CODE = ZERO_THRESHOLDS.index(40)
"""The mark of such a tile. Its threshold is twelve standard deviations of the rounding error,
because large values at regular places concentrate that error on a few others."""

HUGE_STEP_BITS = 0x76800000
"""The bits of the step 2^110, from which on a value's error could take it past fp32's range."""

FP8_LARGEST, FP16_LARGEST, BF16_LARGEST = 448.0, 65504.0, 2.0**127 * (2 - 2.0**-7)

_FP4 = (1 / 192, 1 / 6, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1.0)
FOUR_BIT_LEVELS = {
    "float4": (*(-level for level in reversed(_FP4)), 0.0, *_FP4),
    "normfloat4": (
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004),
        *(0.0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}
"""The values of FP4 and NF4 as bitsandbytes has them, in rising order."""

CHANGES, CHANGES_TILE = "changes", 2048
"""The format of lossless weight updates, and the weights in each of its tiles."""

HASH_FACTORS = 0x61C88647, 0x7FEB352D, 0x2C1B3C6D
"""The factors of that format's checksum. They are odd, so one changed weight always shows, and
small enough that a product fits int64."""

# How kernels are told the element type of a tensor.
FP32, FP16, BF16 = range(3)


def tiles_for(count: int) -> int:
    return -(-count // TILE)


def borders_of(levels: Sequence[float]) -> list[float]:
    """The midpoints. A value's nearest level is the one after all borders below the value."""
    return [(low + high) / 2 for low, high in zip(levels, levels[1:])]
