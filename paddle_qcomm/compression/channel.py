"""A channel: one kind of traffic over a group, with its error feedback and its statistics."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.catalog import get_codec
from ..codecs.packers import Packer, packer_for
from ..codecs.views import first_tensor
from ..collectives.hierarchy import sum_to_all, sum_to_owners
from ..collectives.pipeline import InFlight
from ..collectives.plans.bucket_size import fixed_bucket_mb
from ..collectives.plans.memory_budget import Budgets
from ..collectives.quantized import Observer
from ..collectives.warm_up import warm_up
from ..comm.exact import reduce_in_buckets
from ..comm.flags import by_rank, gather_json
from ..comm.transport import Transport, ring_bytes
from ..log import say
from ..paddle_compat import tensors
from ..serialization.schemas import STATE_VERSION, ChannelState, validated
from .error_feedback import ErrorFeedback
from .meter import Stats, StepMeter
from .parameters import Parameter
from .policy import Policy
from .protection.protection import Protection, Sample, saved_protection
from .protection.summary import describe_protected
from .slices import GradientSlice, SliceGroup, groups_of

_MOST_STEPS_BETWEEN_LINES = 1000


class Channel:
    transport: Transport
    """The first that `open` is given. A job of one rank opens none."""
    refusal: str | None = None
    """Why this rank refuses the state that it was given, if it does. None once the ranks know."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.config = policy, policy.config
        self.feedback, self.stats = ErrorFeedback(), Stats()
        self.meter, self.budgets = StepMeter(self.stats, policy), Budgets()
        self.loss_scale: Callable[[], float] = lambda: 1.0
        """What the gradients are multiplied by at present."""
        weights = [parameter.tensor for parameter in policy.parameters[:1]]
        self.device_of = next(filter(tensors.has_memory, weights), paddle.zeros([1]))
        self.protection = self.new_protection()
        self._announced: set[str] = set()
        self._next_announcement = 0

    def new_protection(self) -> Protection:
        """For the sums over one kind of group."""
        own = weakref.proxy(self)  # A dropped channel frees its memory at once.
        return Protection(self.policy, self.device_of, lambda: own.loss_scale())

    def slice_of(self, parameter: Parameter, values: Tensor) -> GradientSlice:
        """How a parameter's whole gradient travels in this step."""
        return self.protection.applied(self.policy.slice_of(parameter, values))

    def sample(self, due: Sequence[Sample], transport: Transport) -> None:
        """As `Protection.sample`."""
        self.protection.sample(due, transport)
        self.follow_protection(self.protection)
        self.stats.worst_error, self.stats.worst_parameter = self.protection.worst()

    def follow_protection(self, protection: Protection) -> None:
        """Drop the residuals of the parameters that have got another codec."""
        if changed := protection.take_changed():
            self.feedback.keep(lambda key, _: self.policy.name_in(key) not in changed)

    def announce_protection(self, what: str = "gradients") -> None:
        """When further parameters are protected, ever more rarely, on the group's first rank."""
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
        self.transport = vars(self).get("transport", transport)
        self.policy.decision_group = self.policy.decision_group or transport
        uses = {(route.codec, route.feedback) for route in self.policy.every_route}
        warm_up(transport, self.config, uses, self.device_of, to_owners)
        self.budgets.of(transport)

    def ready_residuals(self, parts: Sequence[GradientSlice]) -> list[Tensor]:
        """Makes or rescales them now, so that a second stream frees no memory of this one."""
        scale = self.loss_scale()
        for part in (part for part in parts if not part.feedback) if self.feedback else ():
            self.feedback.pay_out(part.key, part.matrix, scale, part.values)
        residuals = [
            self.feedback.residual(part.key, part.matrix, scale, part.values)
            for part in parts
            if part.feedback
        ]
        return [*residuals, self.protection.alarms] if self.protection.has_guards else residuals

    def all_reduce(
        self,
        parts: Sequence[GradientSlice],
        transport: Transport,
        op: Any,
        is_sample: bool = True,
        tasks: InFlight | None = None,
    ) -> None:
        """Only samples count towards a measured error. With `tasks`, wait for those afterwards."""
        nbytes = sum(tensors.nbytes_of(part.values) for part in parts)
        self.stats.stock_bytes += ring_bytes(nbytes, transport.size)
        error = self.meter.error
        # The samples so far may all have been of tensors that travel exactly.
        is_measured = error and (is_sample or not error.showings)
        self.send(parts, transport, op, error if is_measured else None, tasks)

    def send(
        self,
        parts: Sequence[GradientSlice],
        transport: Transport,
        op: Any,
        observer: Observer,
        tasks: InFlight | None = None,
    ) -> None:
        """`all_reduce`, for traffic that stock Paddle would not have."""
        weight = 1 / transport.size if op == ReduceOp.AVG else 1.0
        for group in groups_of(parts):
            if group.codec is None:
                reduce_in_buckets(
                    group.values, op, transport, fixed_bucket_mb(self.config, transport)
                )
                sent = ring_bytes(sum(map(tensors.nbytes_of, group.values)), transport.size)
            else:
                problem = self._packer(group), group.matrices, transport, weight
                sent = sum_to_all(
                    *problem, self.config, observer, tasks, self.budgets.of(transport)
                )
            self.stats.bytes_sent += sent

    def reduce_to_owners(
        self, groups: Sequence[SliceGroup], transport: Transport, op: Any, tasks: InFlight | None
    ) -> None:
        """In each group, the owners are in rising order."""
        weight = 1 / transport.size if op == ReduceOp.AVG else 1.0
        for number, group in enumerate(groups):
            if tasks:  # Or the backward pass would wait for the call of the group before.
                tasks.joins_last_start = number > 0
            self.stats.bytes_sent += sum_to_owners(
                self._packer(group, kept_by=transport.rank),
                *(group.matrices, group.owners, transport, weight, self.config, self.meter.error),
                in_flight=None if transport.blocks else tasks,
                budget=self.budgets.of(transport),
            )

    def reopen_step(self) -> None:
        """Count the coming sync as a part of the last step, whose gradients still accumulate."""
        self.policy.step -= 1
        self.meter.reopen_step()

    def take_back_steps(self, count: int) -> None:
        """That many earlier syncs have turned out to be parts of one step."""
        self.policy.step -= count
        self.stats.steps -= count
        self.stats.timed_steps = min(self.stats.timed_steps, self.stats.steps)

    def end_step(self) -> None:
        steps = self.stats.steps
        policy, stopwatch = self.policy, self.meter.end_step()
        if self.stats.steps > steps:
            self.budgets.end_step()
        if policy.tuner and policy.decision_group and policy.is_tuning:
            reason = policy.tuner.note(
                stopwatch.seconds() if stopwatch else 0, policy.decision_group
            )
            if reason and not policy.decision_group.rank:
                say(reason)
            if reason:  # The other candidates' residuals would never be used again.
                self.feedback.keep(policy.still_fits)
        policy.step += 1
        self.protection.end_sync()
        self.announce_protection()
        # DiLoCo asks before its first step, as this may be its hundredth.
        may_refuse = self.refusal is not None and policy.has_feedback and not self.config.diloco
        if may_refuse and policy.decision_group:
            self.raise_refusals(policy.decision_group)

    def raise_refusals(self, group: Transport) -> None:
        """Raises on all ranks if any was given another's state, until it is given its own."""
        if refusals := by_rank(gather_json(self.refusal, group), group.group.ranks):
            raise ValueError(
                f"qcomm cannot resume. {refusals}. Save a state on each rank, and give each rank "
                "its own."
            )
        self.refusal = None

    def state_dict(self) -> dict[str, Any]:
        self.meter.settle()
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
        self.meter.settle()
        self.policy.resume(saved.step, saved.chosen)
        self.feedback.set_state_dict(saved.error_feedback, self.policy.still_fits, self.device_of)
        vars(self.stats).update(asdict(Stats()) | saved.stats)
        self.protection.set_state_dict(protection)
        self.stats.worst_error, self.stats.worst_parameter = self.protection.worst()

    def _packer(self, group: SliceGroup, kept_by: int | None = None) -> Packer:
        """Slices of the rank `kept_by` never travel, and so need no residual."""
        residuals: list[Tensor] = []
        if group.feedback:
            device_of, scale = first_tensor(group.values), self.loss_scale()
            residuals = [
                device_of
                if owner == kept_by
                else self.feedback.residual(key, matrix, scale, device_of)
                for key, matrix, owner in zip(group.keys, group.matrices, group.owners)
            ]
        elif self.feedback:
            for at, key in enumerate(group.keys):
                if key in self.feedback:
                    self.feedback.pay_out(
                        key, group.matrices[at], self.loss_scale(), group.values[at]
                    )
        guard = self.protection.guard_for(group.names)
        return packer_for(group.codec or get_codec("none"), group.values, residuals, guard)
