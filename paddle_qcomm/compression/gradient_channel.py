"""The channel for gradients, which keeps their error feedback and protects their small values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle import Tensor

from ..codecs.catalog import get_codec
from ..codecs.packers import packer_for
from ..codecs.views import first_tensor
from ..collectives.warm_up import warm_up
from ..comm.all_ranks import AllRanks
from ..comm.transport import Transport
from ..log import say
from ..serialization.schemas import STATE_VERSION, ChannelState, validated
from .channel import Channel, Summands
from .error_feedback import ErrorFeedback
from .parameters import Parameter
from .policy import Policy
from .protection.protection import Protection, Sample, saved_protection
from .protection.summary import describe_protected
from .slices import GradientSlice, SliceGroup

_MOST_STEPS_BETWEEN_LINES = 1000


class GradientChannel(Channel):
    """A strategy's first channel. It counts the policy's steps, and holds what a resume needs."""

    refusal: str | None = None
    """Why this rank refuses the state that it was given, if it does. None once the ranks know."""

    def __init__(self, policy: Policy, kind: str = "gradients") -> None:
        super().__init__(kind, policy)
        self.feedback, self.tuner = ErrorFeedback(), policy.tuner
        self.followers: list[Channel] = []
        """The strategy's other channels."""
        self.loss_scale: Callable[[], float] = lambda: 1.0
        """Returns what the gradients are multiplied by at present."""
        self.protection = self.new_protection()
        self._announced: set[str] = set()
        self._next_announcement, self._has_sampled = 0, False

    def new_protection(self) -> Protection:
        """A further protection, for the sums over another kind of group."""
        own = weakref.proxy(self)  # A dropped channel frees its memory at once.
        return Protection(self.policy, self.device_of, lambda: own.loss_scale())

    def slice_of(self, parameter: Parameter, values: Tensor) -> GradientSlice:
        """How a parameter's whole gradient travels in this step."""
        return self.protection.applied(self.policy.slice_of(parameter, values))

    def sample(self, due: Sequence[Sample], transport: Transport) -> None:
        """Measure the per-weight errors that are due. All ranks of their sum call it."""
        self.protection.sample(due, transport)
        self.follow_protection(self.protection)
        self._has_sampled = True

    def note_worst_error(self) -> None:
        """Bring the statistics up to date. It goes through all parameters, so no sample does it."""
        if self._has_sampled:
            self._has_sampled = False
            self.meter.note_worst(*self.protection.worst())

    def follow_protection(self, protection: Protection) -> None:
        """Drop the residuals of the parameters that have got another codec."""
        if changed := protection.take_changed():
            self.feedback.keep(lambda key, _: self.policy.name_in(key) not in changed)

    def announce_protection(self, what: str = "gradients") -> None:
        """Name newly protected parameters, ever more rarely, on the group's first rank."""
        step = self.policy.step
        if step < self._next_announcement or not self.protection.take_news() or self.transport.rank:
            return
        protected = self.protection.protected()
        if not self._announced.issuperset(names := {one.name for one in protected}):
            self._announced |= names
            self._next_announcement = step + min(step + 10, _MOST_STEPS_BETWEEN_LINES)
            say(describe_protected(protected, what, self.policy.payload_bytes()))

    def open(self, transport: Transport, to_owners: bool = False) -> None:
        """Do now what would count as the first step's time. All ranks of the group call it."""
        self.join(transport)
        self.policy.decision_group = self.policy.decision_group or transport
        uses = {(route.codec, route.feedback) for route in self.policy.every_route}
        warm_up(transport, self.config, uses, self.device_of, to_owners)
        self.budgets.of(transport)

    def pack(
        self, groups: Sequence[SliceGroup], kept_by: int | None = None, summed_ranks: int = 1
    ) -> list[Summands]:
        """Give slices their residuals and guards, on the stream and thread that made them.

        Those of the rank `kept_by` never travel. The values are sums over `summed_ranks` already.
        """
        return [
            Summands(
                packer_for(
                    group.codec or get_codec("none"),
                    group.values,
                    self._residuals_for(group, kept_by),
                    self.protection.guard_for(group.names, summed_ranks),
                ),
                *(group.matrices, group.owners, group.codec is None),
            )
            for group in groups
        ]

    def reopen_step(self) -> None:
        """Count the coming sync as a part of the last step, whose gradients still accumulate."""
        self.policy.step -= 1
        self.meter.is_reopened = True

    def take_back_steps(self, count: int) -> None:
        """Uncount earlier syncs that have turned out to be parts of one step."""
        self.policy.step -= count
        self.meter.take_back_steps(count)

    @property
    def is_tuning(self) -> bool:
        return self.policy.is_tuning

    def end_step(self) -> None:
        policy, steps, was_tuning = self.policy, self.stats.steps, self.is_tuning
        self.note_worst_error()  # Before `auto` turns to its next candidate.
        for channel in self.followers:
            channel.end_step()
        super().end_step()
        if self.stats.steps > steps:
            self.budgets.end_step()
        if was_tuning and policy.chosen:  # The others' residuals and errors no longer apply.
            self.feedback.keep(policy.still_fits)
            self.meter.note_worst(*self.protection.worst())
        policy.step += 1
        self.protection.end_sync()
        self.announce_protection()
        # DiLoCo asks before its first step, as this may be its hundredth.
        may_refuse = self.refusal is not None and policy.has_feedback and not self.config.diloco
        if may_refuse and policy.decision_group:
            self.raise_refusals(policy.decision_group)

    def raise_refusals(self, group: Transport) -> None:
        """Raises on all ranks if any was given another's state, until it is given its own."""
        everyone = AllRanks(group)
        remedy = " Save a state on each rank, and give each rank its own."
        everyone.raise_any("resume", everyone.gather(self.refusal), remedy)
        self.refusal = None

    def state_dict(self) -> dict[str, Any]:
        self.meter.read_events()
        return {
            "version": STATE_VERSION,
            "step": self.policy.step,
            "error_feedback": self.feedback.state_dict(),
            "stats": self.stats.saved(),
            "chosen": self.policy.chosen,
            "protection": self.protection.state_dict(),
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = validated(ChannelState, state, "GradSync")
        protection = saved_protection(state.get("protection"))
        self.meter.resume(saved.stats)
        self.policy.resume(saved.step, saved.chosen)
        self.feedback.set_state_dict(saved.error_feedback, self.policy.still_fits, self.device_of)
        self.protection.set_state_dict(protection)
        self.meter.note_worst(*self.protection.worst())

    def _residuals_for(self, group: SliceGroup, kept_by: int | None) -> list[Tensor]:
        """A residual for each slice. Slices without error feedback get what they are still owed."""
        if group.feedback:
            device_of, scale = first_tensor(group.values), self.loss_scale()
            return [
                device_of
                if owner == kept_by
                else self.feedback.residual(key, matrix, scale, device_of)
                for key, matrix, owner in zip(group.keys, group.matrices, group.owners)
            ]
        for at, key in enumerate(group.keys if self.feedback and group.codec else ()):
            if key in self.feedback:
                self.feedback.pay_out(key, group.matrices[at], self.loss_scale(), group.values[at])
        return []
