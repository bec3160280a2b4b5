"""The lines at the start and at the end of a run: what was sent, and what that gained."""

from __future__ import annotations

import copy
import time
from collections import deque
from statistics import fmean, median

import paddle.distributed as dist
from rich.filesize import decimal

from ..comm.link_speed import seconds_per_byte
from ..compression.meter import Stats
from ..log import say
from ..paddle_compat import tensors
from .strategy import Strategy

_RECENT_STEPS, _FIRST_STEPS = 1000, 2
"""The first ones compile kernels, and send the weights whole."""
_STEPS_BETWEEN_TIMINGS = 100
_WORTHWHILE = 1.02


class RunReport:
    """All ranks make it at the same point, since it times the link."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._channel = strategy, strategy.channel
        self._seconds_per_byte, self._ticks = 0.0, 0
        self._is_on_device = not tensors.runs_on_numba(self._channel.device_of)
        if transport := vars(self._channel).get("transport"):
            parameters = self._channel.policy.parameters
            nbytes = 4 * sum(weight.count for weight in parameters if weight.is_trainable)
            self._seconds_per_byte = seconds_per_byte(transport, nbytes)
        self._steps: deque[tuple[float, Stats, Stats]] = deque(maxlen=_RECENT_STEPS)
        self._last = time.perf_counter(), *self._snapshot()
        say_once(strategy.describe())

    def total(self) -> Stats:
        """The bytes of the gradients and the weights together."""
        stats, weights = self._snapshot()
        sent, stock = stats.bytes_sent + weights.bytes_sent, stats.stock_bytes + weights.stock_bytes
        return Stats(bytes_sent=sent, stock_bytes=stock)

    def end_step(self) -> None:
        (start, *before), (gradients, weights) = self._last, self._snapshot()
        if gradients.steps == before[0].steps:  # A repeated sync, which had nothing to send.
            return
        self._last, self._ticks = (time.perf_counter(), gradients, weights), self._ticks + 1
        # A device's step is timed only on request, and a loop's logs may never ask.
        if self._is_on_device and self._ticks % _STEPS_BETWEEN_TIMINGS == _FIRST_STEPS:
            self._channel.meter.is_requested = True
        if self._ticks > _FIRST_STEPS:
            seconds = self._last[0] - start
            self._steps.append((seconds, gradients.since(before[0]), weights.since(before[1])))

    def close(self) -> None:
        self._channel.meter.settle()
        stats = self._channel.stats
        if stats.steps:
            say_once(
                f"sent {_saving(stats)}, {'about ' * (stats.timed_steps < stats.steps)}"
                f"{stats.seconds_per_step * stats.steps:.1f} s in sync over {stats.steps} steps"
                + f"; with the weights, {_saving(self.total())}" * bool(self._strategy.weight_stats)
                + (f"; {worst}" if (worst := describe_worst(self._strategy)) else "")
            )
        if gain := self._gain():
            say_once(gain)

    def _gain(self) -> str:
        if not (self._steps and self._seconds_per_byte):
            return ""
        # DiLoCo syncs in few steps, which a median would miss. Elsewhere it leaves out evaluations.
        typical = fmean if self._channel.config.diloco else median
        seconds, *traffic = zip(*self._steps)
        step, in_sync, stock_sync = typical(seconds), 0.0, 0.0
        for steps in traffic:
            timed = [stats.seconds for stats in steps if stats.timed_steps]
            by_bytes = fmean(stats.bytes_sent for stats in steps) * self._seconds_per_byte
            in_sync += typical(timed) if timed else by_bytes
            stock_sync += fmean(stats.stock_bytes for stats in steps) * self._seconds_per_byte
        in_sync = min(in_sync, step)
        stock = step - in_sync + stock_sync
        verdict = f"so this is {stock / step:.2f}x as fast"
        if stock < _WORTHWHILE * step:
            verdict = "so compression does not pay here"
        elif self._is_on_device:
            verdict += ", or less if stock hides a part of its sync behind the computation"
        return (
            f"a step takes {step * 1e3:.0f} ms, {in_sync / step:.0%} of it in sync. At the "
            f"measured {8e-9 / self._seconds_per_byte:.3g} Gbit/s, stock's would take about "
            f"{stock * 1e3:.0f} ms, {verdict}"
        )

    def _snapshot(self) -> tuple[Stats, Stats]:
        return copy.copy(self._channel.stats), copy.copy(self._strategy.weight_stats or Stats())


def describe_worst(strategy: Strategy) -> str:
    """Empty if nothing has been measured."""
    error, name = strategy.worst_error()
    return f"the largest per-weight error is {error:.2g}, in {name}" if error else ""


def say_once(message: str) -> None:
    if dist.get_rank() == 0:
        say(message)


def _saving(stats: Stats) -> str:
    sent, stock = decimal(stats.bytes_sent), decimal(stats.stock_bytes)
    return f"{sent} per link instead of {stock} ({stats.ratio:.2f}x fewer bytes)"
