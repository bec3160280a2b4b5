"""What the sync has sent, how long it took, and how much it lost."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import paddle
from paddle import Tensor

from ..codecs.packers import Packer
from ..codecs.pieces import TileRange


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


def now(after_device: bool, own_stream_only: bool = False) -> float:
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
        start = now(self._on_device)
        for piece in pieces:
            values, arrived = packer.round_trip(piece)
            lost = arrived - values
            self._squares += [(lost * lost).sum(), (values * values).sum()]
        self.seconds += (now(self._on_device) - start) * self._on_device

    def relative_error(self) -> float:
        if not self._squares:
            return 0.0
        lost, total = paddle.stack(self._squares).numpy().reshape(-1, 2).sum(0, dtype=float)
        return math.sqrt(lost / total) if total else 0.0
