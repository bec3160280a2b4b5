"""Data parallel: all ranks of a group average their gradients before each update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from paddle import nn

from ...comm.transport import Transport
from ...compression.gradient_channel import GradientChannel
from ...compression.parameters import shared_parameters
from ...compression.policy import Policy
from ...compression.summary import describe
from ...config import Config
from ...hooks.optimizers import OPTIMIZER_EVENTS
from ...hooks.swap import swapped
from ...paddle_compat.topology import Topology
from ..agreement import agree_on_state
from ..strategy import Strategy
from ..topology import copies_in_other_data_groups
from .averager import Averager
from .call_order import hidden_calls_in
from .loop_guard import LoopGuard
from .step_boundary import StepBoundary


class DataParallelStrategy(Strategy):
    """Averages whole gradients. `transport` is None for a rank that averages with no other."""

    def __init__(
        self,
        model: nn.Layer,
        config: Config,
        topology: Topology,
        transport: Transport | None,
        in_trainer: bool,
        why_no_overlap: str = "",
    ) -> None:
        self.parameters, self.transport = shared_parameters(model), transport
        exact = copies_in_other_data_groups(model, topology)
        self.channel = GradientChannel(Policy(config, self.parameters, exact))
        self._in_trainer, self._has_averaged = in_trainer, False
        self._is_agreed = bool(config.diloco)  # Its outer loop compares the ranks.
        self._boundary = StepBoundary(self.parameters, is_watching=not in_trainer)
        if transport and not transport.blocks:
            why_no_overlap = why_no_overlap or hidden_calls_in(model)
        with ExitStack() as undo:
            if transport and not in_trainer:
                undo.enter_context(OPTIMIZER_EVENTS.listening(self._boundary))
            self._averager = Averager(
                self.channel, exact, transport, topology, undo, self._boundary, why_no_overlap
            )
            self.undo = undo.pop_all()
        self.meet_before_sums = self._averager.meet_before_sums
        needs_wait = bool(transport)
        self.guard = LoopGuard(model, self.parameters, needs_wait, in_trainer, self._follow_guard)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        try:
            with swapped(self.guard, "is_accumulating", True):
                self._follow_guard()
                yield
        finally:
            self._follow_guard()

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self._has_averaged, overlaps = False, self._averager.may_overlap
        with self.no_sync() if overlaps and not is_last else nullcontext():
            yield
        if overlaps and is_last:  # Now, since a Trainer may scale the gradients before its update.
            self.before_update()
            self._has_averaged = True

    def before_update(self) -> None:
        if self._has_averaged:
            self._has_averaged = False
            return
        steps = self.channel.stats.steps
        self.average()
        # A group with nothing new to sync must still take part in the other groups' decision.
        is_behind = self.channel.policy.is_tuning and self.channel.stats.steps == steps
        if self._in_trainer and self.transport and is_behind:
            self.channel.end_step()

    def average(self, votes: Sequence[int] = (), is_new: bool | None = None) -> list[int]:
        """Run `Averager.average`, the first time after comparing the ranks' states."""
        if self.transport and not self._is_agreed:
            agree_on_state(self.channel.policy, self.transport)
            self._is_agreed = True
        with self.guard.averaging(), swapped(self._averager, "is_accumulating", False):
            return self._averager.average(votes, is_new)

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        super().set_state_dict(state)
        self._boundary.end()

    def describe(self) -> str:
        if self.transport is None:
            return f"codec {self.channel.config.codec}, one rank: nothing to sync"
        line, why_not = describe(self.channel), self._averager.why_no_overlap
        if self._averager.may_overlap and self.guard.is_shared:
            why_not = "another GradSync is open on these parameters"
        if why_not:
            return f"{line}, no overlap ({why_not})"
        return f"{line}, overlap" if self._averager.may_overlap else line

    def _follow_guard(self) -> None:
        # Overlap takes gradients off their parameters, where another GradSync would miss them.
        self._averager.is_accumulating = self.guard.is_accumulating or self.guard.is_shared
