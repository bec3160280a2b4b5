"""The lines at the start and at the end of a run: what was sent, and what that gained."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean, median

import paddle.distributed as dist
from rich.filesize import decimal

from ..comm.timing import seconds_per_byte
from ..compression.meter import Stats, total_of
from ..compression.tuner import pays
from ..log import say
from ..paddle_compat import tensors
from .strategy import Strategy

# The first steps compile kernels, and send the weights whole.
_RECENT_STEPS, _FIRST_STEPS = 1000, 2
_STEPS_BETWEEN_TIMINGS = 100


class RunReport:
    """Logs a run's first and last lines. All ranks make it together, since it times the link."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._channel = strategy, strategy.channel
        self._seconds_per_byte, self._ticks = 0.0, 0
        self._is_on_device = not tensors.runs_on_numba(self._channel.device_of)
        if transport := vars(self._channel).get("transport"):
            parameters = self._channel.policy.parameters
            nbytes = 4 * sum(weight.count for weight in parameters if weight.is_trainable)
            self._seconds_per_byte = seconds_per_byte(transport, nbytes)
        self._steps: deque[tuple[float, list[Stats]]] = deque(maxlen=_RECENT_STEPS)
        self._last = time.perf_counter(), strategy.stats()
        say_once(strategy.describe())

    def end_step(self) -> None:
        (start, before), now = self._last, self._strategy.stats()
        if now[0].steps == before[0].steps:  # A repeated sync, which had nothing to send.
            return
        self._last, self._ticks = (time.perf_counter(), now), self._ticks + 1
        # A device's step is timed only on request, and a loop's logs may never ask.
        if self._is_on_device and self._ticks % _STEPS_BETWEEN_TIMINGS == _FIRST_STEPS:
            self._strategy.request_measurement()
        if self._ticks > _FIRST_STEPS:
            self._steps.append((self._last[0] - start, added_since(before, now)))

    def close(self) -> None:
        self._strategy.read_events()
        stats, further = self._channel.stats, self._strategy.channels[1:]
        if stats.steps:
            about = "about " if stats.timed_steps < stats.steps else ""
            seconds = f"{about}{stats.seconds_per_step * stats.steps:.1f} s"
            facts = [f"sent {_saving(stats)}, {seconds} in sync over {stats.steps} steps"]
            if kinds := " and ".join(channel.kind for channel in further):
                facts.append(f"with the {kinds}, {_saving(total_of(self._strategy.stats()))}")
            say_once("; ".join(filter(None, [*facts, describe_worst(self._strategy)])))
        if gain := self._gain():
            say_once(gain)

    def _gain(self) -> str:
        if not (self._steps and self._seconds_per_byte):
            return ""
        # DiLoCo syncs in few steps, which a median would miss. Elsewhere it leaves out evaluations.
        typical = fmean if self._channel.config.diloco else median
        seconds, traffic = zip(*self._steps)
        step, in_sync, stock_sync = typical(seconds), 0.0, 0.0
        for steps in zip_longest(*traffic, fillvalue=Stats()):
            timed = [stats.seconds for stats in steps if stats.timed_steps]
            by_bytes = fmean(stats.bytes_sent for stats in steps) * self._seconds_per_byte
            in_sync += typical(timed) if timed else by_bytes
            stock_sync += fmean(stats.stock_bytes for stats in steps) * self._seconds_per_byte
        in_sync = min(in_sync, step)
        stock = step - in_sync + stock_sync
        verdict = f"so this is {stock / step:.2f}x as fast"
        if not pays(in_sync, stock_sync, step - in_sync):
            verdict = "so compression does not pay here"
        elif self._is_on_device:
            verdict += ", or less if stock hides a part of its sync behind the computation"
        return (
            f"a step takes {step * 1e3:.0f} ms, {in_sync / step:.0%} of it in sync. At the "
            f"measured {8e-9 / self._seconds_per_byte:.3g} Gbit/s, stock's would take about "
            f"{stock * 1e3:.0f} ms, {verdict}"
        )


def added_since(before: Sequence[Stats], now: Sequence[Stats]) -> list[Stats]:
    """What each channel has added to its statistics. Those of a new channel count whole."""
    return [new.since(old) for old, new in zip_longest(before, now, fillvalue=Stats())]


def describe_worst(strategy: Strategy) -> str:
    """Names the largest per-weight error, if any has been measured."""
    stats = total_of(strategy.stats())
    error, name = stats.worst_error, stats.worst_parameter
    return f"the largest per-weight error is {error:.2g}, in {name}" if error else ""


def say_once(message: str) -> None:
    if dist.get_rank() == 0:
        say(message)


def _saving(stats: Stats) -> str:
    sent, stock = decimal(stats.bytes_sent), decimal(stats.stock_bytes)
    return f"{sent} per link instead of {stock} ({stats.ratio:.2f}x fewer bytes)"
