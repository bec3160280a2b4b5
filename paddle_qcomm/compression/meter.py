"""What the sync has sent, how long it took, and how much it lost."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import paddle
from paddle import Tensor

from ..codecs.packers import Packer
from ..codecs.pieces import TileRange
from ..collectives.transport import Transport
from .policy import Policy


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

    @property
    def ratio(self) -> float:
        return self.stock_bytes / self.bytes_sent if self.bytes_sent else 1.0

    @property
    def seconds_per_step(self) -> float:
        return self.seconds / self.timed_steps if self.timed_steps else 0.0

    def since(self, earlier: Stats) -> Stats:
        differences = {key: value - getattr(earlier, key) for key, value in vars(self).items()}
        return Stats(**{**differences, "error": self.error})


def clock(after_device: bool, own_stream_only: bool = False) -> float:
    """With `own_stream_only`, it does not wait for those on a second stream."""
    if after_device:
        (paddle.device.current_stream() if own_stream_only else paddle.device).synchronize()
    return time.perf_counter()


class ErrorMeter:
    """Measures what the codec loses on the pieces that it is shown."""

    def __init__(self, on_device: bool) -> None:
        self._on_device = on_device
        self._squares: list[Tensor] = []
        self.seconds = 0.0
        """What this has added to a device's time. On a CPU it runs beside the wire."""

    def __call__(self, packer: Packer, pieces: Sequence[TileRange]) -> None:
        start = clock(self._on_device)
        for piece in pieces:
            values, arrived = packer.round_trip(piece)
            lost = arrived - values
            self._squares += [(lost * lost).sum(), (values * values).sum()]
        self.seconds += (clock(self._on_device) - start) * self._on_device

    def relative_error(self) -> float:
        if not self._squares:
            return 0.0
        lost, total = paddle.stack(self._squares).numpy().reshape(-1, 2).sum(0, dtype=float)
        return math.sqrt(lost / total) if total else 0.0


class StepMeter:
    """Times each step's sync, and now and then measures its error."""

    def __init__(self, stats: Stats, policy: Policy) -> None:
        self._stats, self._policy, self._seconds = stats, policy, 0.0
        self.error: ErrorMeter | None = None
        """Only in a step that is measured."""
        self.is_timing = self.is_requested = self._has_measured = False
        """`is_requested` asks for the next step's error, and on a device its time."""

    def begin(self, may_wait: bool) -> None:
        """If this step is due. A meter that may wait for the device can leave out its own time."""
        is_due = self.is_requested or not (self._policy.is_warming_up or self._has_measured)
        if is_due and not self._policy.is_tuning:
            self.error = self.error or ErrorMeter(may_wait)

    @contextmanager
    def timed(self, transport: Transport) -> Iterator[None]:
        """Goes around each piece of a step's sync."""
        self.begin(not transport.blocks)
        waits = (self.error is not None or self._policy.is_tuning) and not transport.blocks
        self.is_timing = waits or transport.blocks
        start = clock(waits, own_stream_only=transport.is_inline)
        yield
        self._seconds += (clock(waits) - start) * self.is_timing

    def end_step(self) -> float:
        """Returns the step's seconds in sync."""
        stats, seconds = self._stats, self._seconds
        stats.steps += 1
        stats.timed_steps += self.is_timing
        stats.seconds += seconds
        if self.error:
            stats.seconds -= self.error.seconds
            stats.error = self.error.relative_error()
            self.is_requested, self._has_measured = False, not self._policy.is_warming_up
        self.error, self.is_timing, self._seconds = None, False, 0.0
        return seconds
