"""CPU kernels on flat arrays: for the 8-bit codebooks, whose blocks span many tiles."""

from __future__ import annotations

import numpy as np

from .compiler import kernel

_FLOATS, _BYTES = "float32[::1]", "uint8[::1]"
CELLS = 1 << 16
"""The number of cells. A cell holds the floats that share their upper 16 bits."""


@kernel("boolean(uint16[::1], uint32)")
def all_finite_16(bits: np.ndarray, infinity: int) -> bool:
    peak = np.uint16(0)
    for at in range(len(bits)):
        peak = max(peak, np.uint16(bits[at] & 0x7FFF))
    return bool(peak < infinity)


@kernel(f"void({_FLOATS}, int64, {_FLOATS})")
def block_peaks(values: np.ndarray, block: int, peaks: np.ndarray) -> None:
    """The largest magnitude in each block. It is not finite if any value is not."""
    for number in range(len(peaks)):
        bits = values[number * block : (number + 1) * block].view(np.int32)
        peak = np.int32(0)
        for at in range(len(bits)):
            peak = max(peak, np.int32(bits[at] & 0x7FFFFFFF))
        peaks.view(np.int32)[number] = peak


@kernel(f"UniTuple(float64, 2)({_FLOATS})", fastmath={"reassoc"})
def mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    total = squares = 0.0
    first = np.float64(values[0])
    for at in range(len(values)):
        distance = values[at] - first
        total += distance
        squares += distance * distance
    mean = total / len(values)
    return float(first + mean), np.sqrt(max(squares / len(values) - mean * mean, 0.0))


@kernel(f"void({_FLOATS}, {_BYTES})")
def first_codes(borders: np.ndarray, codes: np.ndarray) -> None:
    """For each cell, the bucket of its lowest value."""
    bits = np.empty(1, np.uint32)
    code = 0
    for rank in range(CELLS):
        # From the most negative cell to the most positive one.
        is_negative = rank < CELLS // 2
        cell = CELLS - 1 - rank if is_negative else rank - CELLS // 2
        bits[0] = cell << 16 | (0xFFFF if is_negative else 0)
        while borders[code] < bits.view(np.float32)[0]:
            code += 1
        codes[cell] = code


@kernel(f"void({_FLOATS}, float32, {_FLOATS}, int64, {_FLOATS}, {_BYTES}, {_BYTES})")
def bucketize(
    values: np.ndarray,
    shift: float,
    scales: np.ndarray,
    block: int,
    borders: np.ndarray,
    guesses: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Count the borders below each (value - shift) / scale. The last border must be inf."""
    unit = np.empty(min(block, 4096), np.float32)
    bits = unit.view(np.uint32)
    for start in range(0, len(values), len(unit)):
        part, out = values[start : start + len(unit)], codes[start : start + len(unit)]
        scale = scales[start // block]
        for at in range(len(part)):
            unit[at] = (part[at] - shift) / scale
        for at in range(len(part)):
            code = np.uint64(guesses[np.uint64(bits[at] >> 16)])
            # Few cells hold more than one border, so this spares the loop a mispredicted branch.
            code += np.uint64(borders[code] < unit[at])
            while borders[code] < unit[at]:
                code += np.uint64(1)
            out[at] = code


@kernel(f"void({_FLOATS}, {_BYTES}, {_FLOATS})")
def bucket_means(values: np.ndarray, codes: np.ndarray, means: np.ndarray) -> None:
    """Move zeros to the last bucket, and take each bucket's mean."""
    # Four sets of sums, since runs of one code would each wait for the addition before.
    sums, counts = np.zeros((4, len(means))), np.zeros((4, len(means)), np.int64)
    for at in range(len(values)):
        code = np.uint8(len(means) - 1) if values[at] == 0 else codes[at]
        codes[at] = code
        sums[at & 3, code] += values[at]
        counts[at & 3, code] += 1
    for bucket in range(len(means)):
        means[bucket] = sums[:, bucket].sum() / max(1, counts[:, bucket].sum())


@kernel(f"void({_BYTES}, {_FLOATS}, {_FLOATS}, int64, {_FLOATS})")
def look_up(
    codes: np.ndarray, levels: np.ndarray, scales: np.ndarray, block: int, values: np.ndarray
) -> None:
    for number in range(len(scales)):
        start, scale = number * block, scales[number]
        part, out = codes[start : start + block], values[start : start + block]
        for at in range(len(part)):
            out[at] = levels[part[at]] * scale
