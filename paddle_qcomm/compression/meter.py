"""What the sync has sent, how long it took, and how much it lost."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import paddle
from paddle import Tensor

from ..codecs.packers import Packer
from ..codecs.pieces import TileRange
from ..comm.transport import Transport
from ..paddle_compat import tensors
from ..paddle_compat.stopwatch import Stopwatch
from .policy import Policy

# A large model's error is measured on about this many samples in a step, of at most this size.
_SAMPLE_TILES, _SAMPLES = 2048, 16

_TOTALS = "steps", "bytes_sent", "stock_bytes", "timed_steps", "seconds"


@dataclass
class Stats:
    """Totals for this rank, also from before a resume.

    Bytes are payloads, without the network's own headers."""

    steps: int = 0
    bytes_sent: int = 0
    stock_bytes: int = 0
    """What the stock collectives would have sent, in the gradients' own dtype."""
    timed_steps: int = 0
    seconds: float = 0.0
    """What the loop waited in the timed steps: all on a CPU, the measured ones on a device."""
    error: float = 0.0
    """Relative L2 error of this rank's encoded gradient, at the last measured step."""
    worst_error: float = 0.0
    """The largest per-weight error of any parameter, as the ranks last estimated it."""
    worst_parameter: str = ""

    @property
    def ratio(self) -> float:
        return self.stock_bytes / self.bytes_sent if self.bytes_sent else 1.0

    @property
    def seconds_per_step(self) -> float:
        return self.seconds / self.timed_steps if self.timed_steps else 0.0

    def since(self, earlier: Stats) -> Stats:
        return replace(self, **{key: getattr(self, key) - getattr(earlier, key) for key in _TOTALS})

    def saved(self) -> dict[str, float]:
        """What a checkpoint holds."""
        return {key: getattr(self, key) for key in (*_TOTALS, "error")}


def total_of(by_channel: Sequence[Stats]) -> Stats:
    """The bytes of all channels, with the first's steps and time and the worst per-weight error."""
    total, worst = replace(by_channel[0]), max(by_channel, key=lambda stats: stats.worst_error)
    total.bytes_sent = sum(stats.bytes_sent for stats in by_channel)
    total.stock_bytes = sum(stats.stock_bytes for stats in by_channel)
    return replace(total, worst_error=worst.worst_error, worst_parameter=worst.worst_parameter)


class ErrorMeter:
    """Measures what the codec loses on the pieces of one showing in `every`."""

    def __init__(self, on_device: bool, every: int = 1) -> None:
        self._squares: list[Tensor] = []
        self._every, self.showings = every, 0
        self.stopwatch = Stopwatch(on_device=True) if on_device else None
        """What this adds to a device's time. On a CPU it runs beside the wire."""

    def __call__(self, packer: Packer, pieces: Sequence[TileRange]) -> None:
        self.showings += 1
        if (self.showings - 1) % self._every:
            return
        with self.stopwatch.running() if self.stopwatch else nullcontext():
            for values, arrived in map(packer.round_trip, _sample_of(pieces)):
                lost = arrived - values
                self._squares += [(lost * lost).sum(), (values * values).sum()]

    def relative_error(self) -> float:
        if not self._squares:
            return 0.0
        squares = tensors.to_host(paddle.stack(self._squares))
        lost, total = squares.reshape(-1, 2).sum(0, dtype=float)
        return math.sqrt(lost / total) if total else 0.0


def _sample_of(pieces: Sequence[TileRange]) -> Sequence[TileRange]:
    """All the pieces if they are small together, and else the start of the largest."""
    if sum(piece.tiles for piece in pieces) <= _SAMPLE_TILES:
        return pieces
    piece = max(pieces, key=lambda piece: piece.tiles)
    stop = piece.first_tile + min(piece.tiles, _SAMPLE_TILES)
    _, rows, _, width = next(piece.matrix.rectangles(piece.first_tile, stop))
    sample = replace(piece, rows=rows, width=width)
    layout = None if piece.layout is None else piece.layout[: sample.tiles + 1]
    return [replace(sample, layout=layout)]


class StepMeter:
    """Times each step's sync, and now and then measures its error."""

    def __init__(self, stats: Stats, policy: Policy) -> None:
        self._stats, self._policy = stats, policy
        self.error: ErrorMeter | None = None
        """What measures this step's error. None in a step that is not measured."""
        self.is_requested = False
        """Whether to measure the next step's error, and on a device its time."""
        self._stopwatch: Stopwatch | None = None
        self._unread: list[Callable[[], None]] = []
        self._showings = 0
        self.is_reopened = self._was_timed = self._has_measured = False

    def observer(self, is_sample: bool = True) -> ErrorMeter | None:
        """What a collective shows its pieces to, if this step and this call are measured."""
        # The samples so far may all have been of tensors that travel exactly.
        return self.error if self.error and (is_sample or not self.error.showings) else None

    def begin(self, times_itself: bool) -> None:
        """Measure this step's error if that is due. `times_itself` keeps that out of its time."""
        is_due = self.is_requested or not (self._policy.is_warming_up or self._has_measured)
        if is_due and not self._policy.is_tuning and not self.error:
            self.error = ErrorMeter(times_itself, every=max(1, self._showings // _SAMPLES))

    def timed(self, transport: Transport, is_trial: bool) -> AbstractContextManager[None]:
        """A block around a piece of the sync that the loop waits for. A trial is always timed."""
        on_device, is_trial = not transport.blocks, is_trial or self._policy.is_tuning
        self.read_events()
        self.begin(times_itself=on_device)
        if not self._stopwatch and (self.error or is_trial or not on_device):
            self._stopwatch = Stopwatch(on_device)
        return self._stopwatch.running() if self._stopwatch else nullcontext()

    def note_worst(self, error: float, parameter: str) -> None:
        self._stats.worst_error, self._stats.worst_parameter = error, parameter

    def resume(self, saved: Mapping[Any, float]) -> None:
        self.read_events()
        vars(self._stats).update({**asdict(Stats()), **saved})

    def take_back_steps(self, count: int) -> None:
        self._stats.steps -= count
        self._stats.timed_steps = min(self._stats.timed_steps, self._stats.steps)

    def end_step(self) -> Stopwatch | None:
        """Count the step, and return what has timed it."""
        stats, stopwatch, error = self._stats, self._stopwatch, self.error
        was_timed = self.is_reopened and self._was_timed
        stats.steps += not self.is_reopened
        self.is_reopened, self._was_timed = False, was_timed or stopwatch is not None
        self.error = self._stopwatch = None
        if error:
            self.is_requested, self._has_measured = False, not self._policy.is_warming_up
            self._showings = error.showings

        def read() -> None:
            if error:
                stats.error = error.relative_error()
            if stopwatch:
                own = error.stopwatch.seconds() if error and error.stopwatch else 0.0
                stats.timed_steps += not was_timed
                stats.seconds += stopwatch.seconds() - own

        if stopwatch and stopwatch.uses_events:  # The device is still at work now.
            self._unread.append(read)
        else:
            read()
        return stopwatch

    def read_events(self) -> None:
        """Bring the statistics up to date. After a timed step, it may wait for the device."""
        while self._unread:
            self._unread.pop(0)()
