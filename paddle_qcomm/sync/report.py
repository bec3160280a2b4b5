"""The lines that a run logs: how it syncs, what it has sent, and what that has gained."""

from __future__ import annotations

import copy
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import zip_longest
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import paddle.distributed as dist
from rich.filesize import decimal

from ..comm.timing import seconds_per_byte
from ..compression.meter import Stats, total_of
from ..compression.tuner import pays
from ..config.names import ACTIVATION_KINDS
from ..hooks.traffic import around_collectives
from ..log import say
from ..paddle_compat import tensors
from .strategy import Strategy
from .traffic import StepTraffic
from .turns import Turns

# The first steps compile kernels, and send the weights whole.
_RECENT_STEPS, _FIRST_STEPS = 1000, 2
_STEPS_BETWEEN_SAMPLES = 100
_STEPS_TO_JUDGE, _SECONDS_TO_JUDGE = 50, 40.0
_FIRST_PROGRESS_SECONDS, _MOST_PROGRESS_SECONDS = 30.0, 600.0
_WORTH_NAMING = 0.01
_LEFT_TO_PADDLE = "compression of gradients does not pay here, so auto has left them exact"


class _Account(NamedTuple):
    """A channel's live statistics, which outlast it."""

    kind: str
    is_main: bool
    stats: Stats
    seconds_per_byte: float

    @property
    def is_untimed(self) -> bool:
        """Whether it has saved bytes on a link whose speed is not known yet."""
        return not self.seconds_per_byte and self.stats.ratio > 1


class _Step(NamedTuple):
    seconds: float
    traffic: list[Stats]
    """What it has added to each account."""


class _Estimate(NamedTuple):
    """The seconds of a step, of its sync, and of the sync that stock Paddle would have."""

    step: float
    sync: float
    stock_sync: float


class RunReport:
    """Logs a run's lines, for all its models. All ranks add each together, which times its link."""

    def __init__(self, strategy: Strategy, logs_progress: bool = False) -> None:
        self._open: dict[Strategy, float] = {}
        """The strategies that still sync, each with the seconds that a byte takes on its link."""
        self._accounts: dict[int, _Account] = {}
        self._turns, self._sampling = Turns(), ExitStack()
        self._sample, self._unchanged = StepTraffic(is_timed=False), Counter[str]()
        """By kind, the bytes of a step that pass no channel."""
        self._steps: deque[_Step] = deque(maxlen=_RECENT_STEPS)
        self._is_on_device = not tensors.runs_on_numba(strategy.channel.device_of)
        self._is_diloco, self._logs_progress = bool(strategy.channel.config.diloco), logs_progress
        self._has_judged, self._next_progress = False, _FIRST_PROGRESS_SECONDS
        self._synced: dict[Strategy, int] = {}
        self.add(strategy)
        self._started = time.perf_counter()
        self._last = self._started, self._snapshot()

    @classmethod
    def of_loops(cls, strategy: Strategy) -> RunReport:
        """The one report on all models that sync at the same time without a Trainer."""
        global _of_loops
        if _of_loops and _of_loops._open:
            _of_loops.add(strategy)
        else:
            _of_loops = cls(strategy, logs_progress=True)
        return _of_loops

    def add(self, strategy: Strategy) -> None:
        channel, speed = strategy.channel, 0.0
        if transport := vars(channel).get("transport"):
            weights = (weight for weight in channel.policy.parameters if weight.is_trainable)
            speed = seconds_per_byte(transport, 4 * sum(weight.count for weight in weights))
        self._open[strategy], self._synced[strategy] = speed, channel.stats.steps
        strategy.undo.callback(self._sampling.close)
        say_once(strategy.first_line())

    def end_step(self, strategy: Strategy | None = None) -> None:
        """Note a step of that strategy, or of the only one."""
        strategy = strategy or next(iter(self._open))
        steps, self._synced[strategy] = self._synced[strategy], strategy.channel.stats.steps
        # A repeated sync has had nothing to send.
        if steps == self._synced[strategy] or not self._turns.note_update(id(strategy)):
            return
        (start, before), self._last = self._last, (time.perf_counter(), self._snapshot())
        if self._turns.count > _FIRST_STEPS:
            self._steps.append(_Step(self._last[0] - start, added_since(before, self._last[1])))
        self._take_samples()
        self._speak_if_due(self._last[0] - self._started)

    def close(self, strategy: Strategy | None = None) -> None:
        """Log the closing lines, once no other strategy is open."""
        strategy = strategy or next(iter(self._open))
        if strategy not in self._open:
            return
        strategy.read_events()
        self._snapshot()
        is_stock = all(one.channel.policy.leaves_to_paddle for one in list(self._open))
        is_stock = is_stock and bool(strategy.channel.policy.chosen) and not strategy.activations
        self._remove(strategy)
        if not self._open:
            gain = _LEFT_TO_PADDLE if is_stock else self._describe_gain()
            for line in filter(None, [self._describe_bytes(), gain]):
                say_once(line)

    def forget(self, strategy: Strategy) -> None:
        """Stop following a model that Paddle syncs from now on, where we cannot see its steps."""
        self._remove(strategy)
        say_once("compression does not pay here, so Paddle's own reducer syncs this model from now")

    def _remove(self, strategy: Strategy) -> None:
        self._turns.forget(id(strategy))
        del self._open[strategy], self._synced[strategy]
        if not self._open:
            self._sampling.close()

    def _snapshot(self) -> list[Stats]:
        # A finalizer may close a strategy at any moment.
        for strategy, speed in list(self._open.items()):
            for channel in strategy.channels:
                own = speed if channel.seconds_per_byte is None else channel.seconds_per_byte
                account = _Account(channel.kind, channel is strategy.channel, channel.stats, own)
                self._accounts[id(channel.stats)] = account
        return [copy.copy(account.stats) for account in self._accounts.values()]

    def _take_samples(self) -> None:
        """Now and then, count Paddle's own calls in a step, and time one on a device."""
        position = self._turns.count % _STEPS_BETWEEN_SAMPLES
        if position == _FIRST_STEPS:
            self._sample = StepTraffic(is_timed=False)
            self._sampling.enter_context(around_collectives(self._sample.call))
            for strategy in list(self._open) if self._is_on_device else ():
                strategy.request_measurement()
        elif position == _FIRST_STEPS + 1:
            self._sampling.close()
            self._unchanged.clear()
            counted = {account.kind for account in self._accounts.values() if not account.is_main}
            if any(one.channel.policy.leaves_to_paddle for one in list(self._open)):
                counted.add("gradients")
            for lane, flow in self._sample.flows.items():
                self._unchanged[lane.kind] += 0 if lane.kind in counted else round(flow.sent)

    def _speak_if_due(self, seconds: float) -> None:
        is_early = len(self._steps) < _STEPS_TO_JUDGE and seconds < _SECONDS_TO_JUDGE
        is_early = is_early or any(account.is_untimed for account in self._accounts.values())
        if not (self._has_judged or is_early) and (estimate := self._estimate()):
            self._has_judged = True
            is_fixed = not any(one.channel.policy.tuner for one in list(self._open))
            if is_fixed and pays(estimate.stock_sync, estimate.sync, estimate.step - estimate.sync):
                advice = "`qcomm profile` tells what would help"
                say_once(f"so far, {self._describe_gain()}. {advice}", logging.WARNING)
        if self._logs_progress and seconds >= self._next_progress:
            self._next_progress = seconds + min(seconds, _MOST_PROGRESS_SECONDS)
            say_once(f"so far, {self._describe_bytes()}")

    def _describe_bytes(self) -> str:
        accounts = list(self._accounts.values())
        main = [account.stats for account in accounts if account.is_main]
        if not (steps := max(self._turns.steps, *(stats.steps for stats in main))):
            return ""
        about = "about " if any(stats.timed_steps < stats.steps for stats in main) else ""
        seconds = f"{about}{sum(stats.seconds_per_step * stats.steps for stats in main):.1f} s"
        total, ours = total_of([account.stats for account in accounts]), total_of(main)
        facts = [f"sent {_saving(ours)}, {seconds} in sync over {steps} steps"]
        further = [one for one in accounts if not one.is_main and one.stats.stock_bytes]
        if further and not ours.stock_bytes:
            facts = [f"sent {_saving(total)} over {steps} steps"]
        elif kinds := dict.fromkeys(account.kind for account in further):
            facts.append(f"with the {' and '.join(kinds)}, {_saving(total)}")
        facts += [
            f"{kind} activations: {_saving(stats)}, with an error of {stats.error:.2g}"
            for kind, _, stats, _ in further
            if kind in ACTIVATION_KINDS and stats.ratio > 1
        ]
        turns = steps if len(main) == 1 else self._turns.steps or steps
        least = _WORTH_NAMING * total.bytes_sent / turns
        if named := [kind for kind, nbytes in self._unchanged.most_common() if nbytes > least]:
            more = turns * sum(self._unchanged.values())
            whole = Stats(bytes_sent=total.bytes_sent + more, stock_bytes=total.stock_bytes + more)
            facts.append(f"with the uncompressed traffic ({', '.join(named)}), {_saving(whole)}")
        return "; ".join(filter(None, [*facts, _describe_worst(total)]))

    def _estimate(self) -> _Estimate | None:
        speeds = [account.seconds_per_byte for account in self._accounts.values()]
        if not (self._steps and any(speeds)):
            return None
        # Models that train one after another each have a typical step of their own.
        mains = [at for at, account in enumerate(self._accounts.values()) if account.is_main]
        phases: dict[tuple[int, ...], list[_Step]] = defaultdict(list)
        for seconds, traffic in self._steps:
            syncing = (at for at in mains if at < len(traffic) and traffic[at].steps)
            phases[() if self._is_diloco else tuple(syncing)].append(_Step(seconds, traffic))
        estimates = [self._typical(steps, speeds) for steps in phases.values()]
        return _Estimate(*np.average(estimates, 0, [len(steps) for steps in phases.values()]))

    def _typical(self, recent: Sequence[_Step], speeds: Sequence[float]) -> _Estimate:
        # DiLoCo syncs in few steps, which a median would miss. Elsewhere it leaves out evaluations.
        typical = fmean if self._is_diloco else median
        seconds, traffic = zip(*recent)
        step, sync, stock_sync = typical(seconds), 0.0, 0.0
        for steps, speed in zip(zip_longest(*traffic, fillvalue=Stats()), speeds):
            timed = [stats.seconds for stats in steps if stats.timed_steps]
            sync += typical(timed) if timed else fmean(one.bytes_sent for one in steps) * speed
            stock_sync += fmean(stats.stock_bytes for stats in steps) * speed
        return _Estimate(step, min(sync, step), stock_sync)

    def _describe_gain(self) -> str:
        if (estimate := self._estimate()) is None:
            return ""
        step, sync, stock_sync = estimate
        stock = step - sync + stock_sync
        verdict = f"so this is {stock / step:.2f}x as fast"
        if not pays(sync, stock_sync, step - sync):
            verdict = "so compression does not pay here"
        elif self._is_on_device:
            verdict += ", or less if stock hides a part of its sync behind the computation"
        if any(account.is_untimed for account in self._accounts.values()):
            verdict += ", apart from what the activations gain"
        gbit = 8e-9 / max(account.seconds_per_byte for account in self._accounts.values())
        return (
            f"a step takes {step * 1e3:.0f} ms, {sync / step:.0%} of it in sync. At the measured "
            f"{gbit:.3g} Gbit/s, stock's would take about {stock * 1e3:.0f} ms, {verdict}"
        )


_of_loops: RunReport | None = None


def added_since(before: Sequence[Stats], now: Sequence[Stats]) -> list[Stats]:
    """What each channel has added to its statistics. Those of a new channel count whole."""
    return [new.since(old) for old, new in zip_longest(before, now, fillvalue=Stats())]


def describe_worst(strategy: Strategy) -> str:
    """Names the largest per-weight error, if any has been measured."""
    return _describe_worst(total_of(strategy.stats()))


def _describe_worst(stats: Stats) -> str:
    error, name = stats.worst_error, stats.worst_parameter
    return f"the largest per-weight error is {error:.2g}, in {name}" if error else ""


def say_once(message: str, level: int = logging.INFO) -> None:
    if dist.get_rank() == 0:
        say(message, level)


def _saving(stats: Stats) -> str:
    sent, stock = decimal(stats.bytes_sent), decimal(stats.stock_bytes)
    return f"{sent} per link instead of {stock} ({stats.ratio:.2f}x fewer bytes)"
