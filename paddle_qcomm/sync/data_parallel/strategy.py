"""Data parallel: all ranks of a group average their gradients before each update."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from paddle import nn

from ...collectives.transport import Transport
from ...compression.channel import Channel
from ...compression.parameters import shared_parameters
from ...compression.policy import Policy
from ...compression.summary import describe
from ...config import Config
from ...hooks.swap import swapped
from ...paddle_compat.topology import Topology
from ..agreement import agree_on_state
from ..strategy import Strategy
from ..topology import copies_in_other_data_groups
from .averager import Averager
from .loop_guard import LoopGuard


class DataParallelStrategy(Strategy):
    """`transport` is None for a rank that averages with no other."""

    def __init__(
        self,
        model: nn.Layer,
        config: Config,
        topology: Topology,
        transport: Transport | None,
        in_trainer: bool,
    ) -> None:
        self.parameters, self._transport = shared_parameters(model), transport
        exact = copies_in_other_data_groups(model, topology)
        self.channel = Channel(Policy(config, self.parameters, exact))
        self._in_trainer, self._has_averaged = in_trainer, False
        self._is_agreed = bool(config.diloco)  # Its outer loop compares the ranks.
        with ExitStack() as undo:
            self._averager = Averager(self.channel, exact, transport, topology, undo)
            self.undo = undo.pop_all()
        self.meet_before_sums = self._averager.meet_before_sums
        self.guard = LoopGuard(model, self.parameters, bool(transport), in_trainer, self._hold)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        try:
            with swapped(self.guard, "is_accumulating", True):
                self._hold()
                yield
        finally:
            self._hold()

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
        if self._transport and not self._is_agreed:
            agree_on_state(self.channel.policy, self._transport)
            self._is_agreed = True
        steps = self.channel.stats.steps
        with self.guard.averaging(), swapped(self._averager, "is_accumulating", False):
            self._averager.average()
        # A group with nothing new to sync must still take part in the other groups' decision.
        is_behind = self.channel.policy.is_tuning and self.channel.stats.steps == steps
        if self._in_trainer and self._transport and is_behind:
            self.channel.end_step()

    def after_update(self) -> None:
        pass

    def describe(self) -> str:
        if self._transport is None:
            return f"codec {self.channel.config.codec}, one rank: nothing to sync"
        line, why_not = describe(self.channel), self._averager.why_no_overlap
        if self._averager.may_overlap and self.guard.is_shared:
            why_not = "another GradSync is open on these parameters"
        overlap = (
            f", no overlap ({why_not})" if why_not else ", overlap" * self._averager.may_overlap
        )
        return line + overlap

    def _hold(self) -> None:
        # Overlap takes gradients off their parameters, where another GradSync would miss them.
        self._averager.is_accumulating = self.guard.is_accumulating or self.guard.is_shared
