"""Shares a budget of bytes among tiles. Integer arithmetic, so that all ranks get one result."""

from __future__ import annotations

import numpy as np

from ...kernels.formats import PLANE_BYTES, TOP_LEVEL

MOST_BITS = 8
_BYTES_FOR_BITS = np.array([0, *(2 + bits * PLANE_BYTES for bits in range(1, MOST_BITS + 1))])
_LEVELS = np.arange(TOP_LEVEL + 1)


def budget_for(tiles: int, bits: float) -> int:
    """The bytes that so many tiles may take, with the one that each spends on its level."""
    return int(tiles * bits * PLANE_BYTES)


def bit_map(levels: np.ndarray, bits: float) -> np.ndarray:
    """The bits for each tile's values: one more for each octave, which evens out the errors."""
    budget = budget_for(len(levels), bits) - len(levels)
    # Adam takes full-sized steps on small gradients too, so only a tile of zeros gets nothing.
    fewest = 2 if bits >= 2.5 else 1
    counts = np.bincount(levels, minlength=len(_LEVELS))

    def bits_by_level(base: int) -> np.ndarray:
        return np.clip((_LEVELS - base) // 2, fewest, MOST_BITS) * (_LEVELS > 0)

    def cost(base: int) -> int:
        return int(_BYTES_FOR_BITS[bits_by_level(base)] @ counts)

    base, too_low = TOP_LEVEL, -2 * MOST_BITS - 1
    while base - too_low > 1:
        middle = (base + too_low) // 2
        base, too_low = (middle, too_low) if cost(middle) <= budget else (base, middle)
    fitting, generous = (
        bits_by_level(level).astype(np.uint8)[levels] for level in (base, base - 1)
    )
    # What is left goes to the first tiles that the next lower base would give one more bit.
    next_in_line = np.flatnonzero(generous > fitting)
    fitting[next_in_line[: (budget - cost(base)) // PLANE_BYTES]] += 1
    return fitting


def layout_of(bits: np.ndarray) -> np.ndarray:
    """The position of each tile, and of the last one's end."""
    layout = np.zeros(len(bits) + 1, np.int64)
    np.cumsum(_BYTES_FOR_BITS[bits], out=layout[1:])
    return layout
