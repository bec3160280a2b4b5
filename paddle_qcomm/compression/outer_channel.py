"""The channel for DiLoCo's outer steps, which sends in few steps and is timed in all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from paddle.distributed import ReduceOp

from ..collectives.background import Work
from ..paddle_compat.stopwatch import Stopwatch
from .gradient_channel import GradientChannel
from .meter import ErrorMeter
from .policy import Policy
from .slices import GradientSlice, groups_of


class OuterChannel(GradientChannel):
    """Averages the ranks' moves. Stock Paddle would average the gradients in each step instead."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, "outer steps")
        self.protection.has_guards = False  # No optimizer scales a move's noise up.
        self.meter.error = ErrorMeter(on_device=False)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """A block whose time on the host counts as sync."""
        stopwatch = Stopwatch(on_device=False)
        with stopwatch.running():
            yield
        self.stats.seconds += stopwatch.seconds()

    def end_local_step(self, gradient_bytes: int, ranks: int, is_warming_up: bool) -> None:
        """Count a step. In the warm-up, its gradients have travelled as in stock."""
        for channel in self.followers:
            channel.end_step()
        self.policy.step += 1
        self.stats.steps += 1
        self.stats.timed_steps += 1
        self.note_stock_all_reduce(gradient_bytes, ranks, is_warming_up)

    def average_for(self, parts: Sequence[GradientSlice]) -> Work:
        """The collective that averages these in place."""
        sums = self.pack(groups_of(list(map(self.protection.applied, parts))))
        return partial(self.all_reduce, sums, self.transport, ReduceOp.AVG, is_in_stock=False)

    def end_average(self, is_finite: bool) -> None:
        """Take note of an average whose collective has ended."""
        self.feedback.end_check(not is_finite)
        self.announce_protection("moves")
        assert self.meter.error is not None
        self.stats.error = self.meter.error.relative_error() or self.stats.error
        self.meter.error = ErrorMeter(on_device=False)
