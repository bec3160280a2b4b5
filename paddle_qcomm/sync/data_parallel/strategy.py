"""Data parallel: all ranks of a group average their gradients before each update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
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
from ...paddle_compat import tensors
from ...paddle_compat.layers import sparse_weights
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
        self._has_handed_back = False
        with ExitStack() as undo:
            self.hooks = undo.enter_context(ExitStack())
            """Holds the hooks that sync in Paddle's place, and those that keep Paddle from it."""
            if transport and not in_trainer:
                undo.enter_context(OPTIMIZER_EVENTS.listening(self._boundary))
            self._averager = Averager(
                self.channel, exact, transport, topology, self.hooks, self._boundary, why_no_overlap
            )
            self.undo = undo.pop_all()
        self._has_sparse_gradients = bool(list(sparse_weights(model)))
        self._frozen = [weight for weight in self.parameters if not weight.is_trainable]
        if in_trainer:
            self.stand_in_for_reducer()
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
        self._has_averaged = False
        overlaps = self._averager.may_overlap and not self._has_handed_back
        with self.no_sync() if overlaps and not is_last else nullcontext():
            yield
        if overlaps and is_last:  # Now, since a Trainer may scale the gradients before its update.
            self.before_update()
            self._has_averaged = True

    def before_update(self) -> None:
        if self._has_handed_back:
            return self._count_paddles_sync()
        if self._has_averaged:
            self._has_averaged = False
            return
        steps = self.channel.stats.steps
        self.average()
        # A group with nothing new to sync must still take part in the other groups' decision.
        is_behind = self.channel.policy.is_tuning and self.channel.stats.steps == steps
        if self._in_trainer and self.transport and is_behind:
            self.channel.end_step()

    def after_update(self) -> None:
        if self._in_trainer and self.has_chosen_paddle():
            self._has_handed_back = True
            self.hooks.close()

    def agree_on_choices(self, world: Transport) -> None:
        super().agree_on_choices(world)
        self.after_update()

    def stand_in_for_reducer(self) -> None:
        """Let `auto` try the calls of Paddle's reducer, for a caller that can hand back to that."""
        # That reducer crashes on a sparse gradient while it is turned off, as for accumulation.
        self._averager.stands_in_for_reducer = not self._has_sparse_gradients

    def has_chosen_paddle(self) -> bool:
        """Whether Paddle's reducer should take over. Ask at each update."""
        averager, policy = self._averager, self.channel.policy
        if policy.tuner and any(weight.is_trainable for weight in self._frozen):
            averager.stands_in_for_reducer = False  # It would never sync those that have thawed.
        return averager.stands_in_for_reducer and bool(policy.chosen) and policy.leaves_to_paddle

    def average(self, votes: Sequence[int] = (), is_new: bool | None = None) -> list[int]:
        """Run `Averager.average`, the first time after comparing the ranks' states."""
        if self.transport and not self._is_agreed:
            agree_on_state(self.channel.policy, self.transport)
            self._is_agreed = True
        with self.guard.averaging(), swapped(self._averager, "is_accumulating", False):
            counted = self._averager.average(votes, is_new)
        if self.activations and not self.transport:
            self.channel.end_step()
        return counted

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        super().set_state_dict(state)
        self._boundary.end()

    def describe(self) -> str:
        if self.transport is None:
            return f"codec {self.channel.config.codec}, one rank: nothing to sync"
        if self._has_handed_back:
            return "codec auto (none): Paddle syncs the gradients itself"
        line, why_not = describe(self.channel), self._averager.why_no_overlap
        if self._averager.may_overlap and self.guard.is_shared:
            why_not = "another GradSync is open on these parameters"
        if why_not:
            return f"{line}, no overlap ({why_not})"
        return f"{line}, overlap" if self._averager.may_overlap else line

    def _count_paddles_sync(self) -> None:
        if self.transport:
            self.channel.note_stock_all_reduce(self._gradient_bytes, self.transport.size, True)
        self.channel.end_step()

    @cached_property
    def _gradient_bytes(self) -> int:
        gradients = (weight.gradient for weight in self.parameters if weight.is_trainable)
        return sum(tensors.nbytes_of(one) for one in gradients if one is not None)

    def _follow_guard(self) -> None:
        # Overlap takes gradients off their parameters, where another GradSync would miss them.
        self._averager.is_accumulating = self.guard.is_accumulating or self.guard.is_shared
