"""Estimates a codec's per-weight error from one gradient, with no optimizer state.

Adam divides each weight's gradient by that weight's own running size. The per-weight error is the
root mean square of each value's error over that size. In a matrix, a value's size is estimated
from its row and its column, as Adafactor does, and earlier samples even out what one batch leaves
small by chance. In a vector, it is told by the smallest values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ...codecs.base import FlatCodec
from ...codecs.pieces import Matrix, TileRange
from ...kernels.formats import TILE
from ...paddle_compat import tensors

# A larger tensor is measured on one band of its rows, and on another the next time. The size is
# fixed and small, since no result may depend on a device's memory.
_BAND_VALUES = 1 << 16
_FEWEST_IN_A_LINE = 8  # Fewer values say too little about the size of a row or column.
# Of one value's error to its size. A size that is small by chance must not decide the mean.
_LARGEST_RATIO = 5.0
_FEWEST_SMALL_VALUES = 12
_TINY = 1e-30
_SAMPLES_IN_A_PROFILE, _LEVELS_IN_AN_OCTAVE = 4, 4
# Earlier samples lower an error by at most this factor, so a real change shows at once.
MOST_RELIEF = 4.0


class Profile(NamedTuple):
    """The running mean squares of a matrix's columns, or of a narrow one's rows."""

    levels: np.ndarray
    """Their logarithms in uint8, with the median in the middle."""
    samples: int


class Estimate(NamedTuple):
    errors: list[float]
    """Each codec's per-weight error. Empty if the values are all zero, or not all finite."""
    peak: float
    """The largest magnitude, or inf if a value is not finite."""
    profile: Profile | None = None
    """What to pass to the next estimate of the same values."""


def estimate(
    values: Tensor,
    shape: Sequence[int],
    matrix: Matrix,
    codecs: Sequence[FlatCodec],
    first: int = 0,
    turn: int = 0,
    profile: Profile | None = None,
) -> Estimate:
    """Estimate each codec's error on contiguous values that travel as `matrix`.

    They start at `first` in a tensor of `shape`. It waits for the device. Callers count `turn` up.
    """
    flat, count = values.reshape([-1]), tensors.count_of(values)
    width = matrix.width if matrix.rows > 1 else _row_width(shape)
    skipped = 0 if matrix.rows > 1 else -first % width
    rows = (count - skipped) // width
    if matrix.rows == 1 and min(rows, width) < _FEWEST_IN_A_LINE:
        rows, width, skipped = 1, count, 0
    row_peaks = _row_peaks(tensors.narrow(flat, skipped, skipped + rows * width), rows)
    if not 0 < (peak := float(row_peaks.max())) < math.inf:
        return Estimate([], 0.0 if peak == 0 else math.inf)
    # Of an embedding, most rows are zero. Of a head, whose rows lie across its memory, none is.
    is_used = np.ones(rows, bool) if matrix.transposed else row_peaks > 0
    top, height = _band(is_used, max(2 * _FEWEST_IN_A_LINE, _BAND_VALUES // width), turn)
    if matrix.rows > 1:
        band = TileRange(0, matrix, top, height, 0, width)
    elif rows > 1:
        band = TileRange(0, matrix, 0, 1, skipped + top * width, height * width)
    else:
        band = TileRange(0, matrix, 0, 1, *_band(np.ones(count, bool), _BAND_VALUES, turn))
    own = band.read(flat)
    arrived = [round_trip(codec.for_piece(band), own) for codec in codecs]
    if min(is_used[top : top + height].sum(), width) >= _FEWEST_IN_A_LINE:
        # A tile that spans rows mixes their sizes, and otherwise those of the columns.
        by_row = width < TILE and height == rows and matrix.rows == 1
        errors, profile = _errors_in_matrix(own, arrived, height, peak, by_row, profile)
    else:
        exact = tensors.to_host(own).astype(np.float64)
        lost = (tensors.to_host(result) - exact for result in arrived)
        errors = [_error_in_vector(exact, part, codec) for part, codec in zip(lost, codecs)]
    if all(map(math.isfinite, errors)):
        return Estimate(errors, peak, profile)
    return Estimate([], 0.0 if np.isfinite(tensors.to_host(own)).all() else math.inf)


def _band(is_used: np.ndarray, most: int, turn: int) -> tuple[int, int]:
    """The start and size of a run of at most that many rows, of which enough are in use."""
    runs = -(-len(is_used) // most)
    starts = np.arange(runs + 1) * len(is_used) // runs
    used = np.add.reduceat(is_used, starts[:-1], dtype=np.int64)
    fullest = np.flatnonzero(2 * used >= used.max())
    # Steps of the golden ratio spread the turns evenly.
    number = fullest[int(turn * 0.618034 % 1 * len(fullest))]
    return int(starts[number]), int(starts[number + 1] - starts[number])


def _row_width(shape: Sequence[int]) -> int:
    """A row's values. A convolution has a row for each output channel, and stacks keep theirs."""
    sizes = [size for size in shape if size > 1] or [1]
    return sizes[-1] if len(sizes) < 3 or sizes[-1] >= 16 else math.prod(sizes[1:])


def _row_peaks(flat: Tensor, rows: int) -> np.ndarray:
    """Each row's largest magnitude. A NaN may be missed, and then shows in the errors or not."""
    table = flat.reshape([rows, -1])
    # Not every device has the norm for 16 bits, and an fp32 copy of all would be large.
    height = rows if flat.dtype == paddle.float32 else max(1, 4 * _BAND_VALUES // table.shape[1])
    parts = (tensors.narrow(table, top, min(top + height, rows)) for top in range(0, rows, height))
    peaks = [tensors.largest_magnitudes(tensors.cast(part, paddle.float32)) for part in parts]
    return tensors.to_host(paddle.concat(peaks)).reshape(-1)


def round_trip(codec: FlatCodec, values: Tensor) -> Tensor:
    return codec.decode(codec.encode(values), values.shape)


def _errors_in_matrix(
    values: Tensor,
    arrived: Sequence[Tensor],
    height: int,
    peak: float,
    by_row: bool,
    profile: Profile | None,
) -> tuple[list[float], Profile | None]:
    # Rows, columns and rows again, so that a few large rows do not decide the columns' sizes.
    unit = 1 / max(peak, _TINY)
    squares = (values * unit).reshape([height, -1])
    squares.multiply_(squares)
    rows = squares.mean(axis=1, keepdim=True) + _TINY
    columns = (squares / rows).mean(axis=0, keepdim=True) + _TINY
    rows = (squares / columns).mean(axis=1, keepdim=True) + _TINY
    del squares
    lines = rows if by_row else columns
    sizes, profile = _with_earlier(tensors.to_host(lines).reshape(-1), profile)
    lines = tensors.to_device(sizes, values).reshape(lines.shape)
    rows, columns = (lines, columns) if by_row else (rows, lines)
    is_value = values.astype("bool").astype("float32")  # Zeros arrive as zeros.
    weights, sums = is_value / ((rows * columns).reshape([-1]) + _TINY), [is_value.sum()]
    for result in arrived:
        lost = (result - values).scale_(unit)
        sums.append((lost * lost).multiply_(weights).clip_(max=_LARGEST_RATIO**2).sum())
    count, *totals = tensors.to_host(paddle.stack(sums)).tolist()
    return [math.sqrt(total / count) if count else math.nan for total in totals], profile


def _with_earlier(
    squares: np.ndarray, earlier: Profile | None
) -> tuple[np.ndarray, Profile | None]:
    """The running mean of these mean squares, at their scale, and the profile that holds it."""
    is_used = squares > 2 * _TINY
    if not (np.isfinite(squares).all() and is_used.any()):
        return squares, earlier
    mean, samples = squares.astype(np.float64), 1
    if earlier and len(earlier.levels) == len(squares):
        old = np.exp2(earlier.levels / _LEVELS_IN_AN_OCTAVE)
        old *= np.median(mean[is_used] / old[is_used])
        samples = min(earlier.samples + 1, _SAMPLES_IN_A_PROFILE)
        mean = old + (mean - old) / samples
        mean = np.where(is_used, np.minimum(mean, squares * MOST_RELIEF**2), mean)
    levels = 128 + _LEVELS_IN_AN_OCTAVE * np.log2(mean / np.median(mean[is_used]))
    return mean.astype(np.float32), Profile(levels.round().clip(0, 255).astype(np.uint8), samples)


def _error_in_vector(values: np.ndarray, lost: np.ndarray, codec: FlatCodec) -> float:
    # Gaussian values are as dense near zero as one over their size.
    if not (is_value := values != 0).any():
        return math.nan
    tiles = np.flatnonzero(is_value) // TILE
    values, lost = values[is_value], lost[is_value]
    plain = math.sqrt((lost**2).sum() / (values**2).sum())
    if codec.bits >= 16 or not 0 < plain < math.inf:  # A float's error shrinks with its value.
        return plain
    noise = np.sqrt(np.bincount(tiles, lost**2)[tiles] / np.bincount(tiles)[tiles])
    in_noises = np.sort(np.abs(values[noise > 0]) / noise[noise > 0])

    def from_smallest(count: int) -> float:
        count = min(count, len(in_noises) // 2 + 1)
        return math.sqrt(math.pi / 2) * count / (len(in_noises) + 1) / in_noises[count - 1]

    # The very smallest show a few drowned values, but they are the more left to chance.
    many = max(_FEWEST_SMALL_VALUES, len(in_noises) // 16)
    found = max(plain, from_smallest(many), from_smallest(_FEWEST_SMALL_VALUES) / 2)
    return min(float(found), _LARGEST_RATIO)
