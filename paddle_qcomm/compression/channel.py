"""A channel: one kind of traffic over a group, with its error feedback and its statistics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.catalog import get_codec
from ..codecs.packers import Packer, packer_for
from ..codecs.views import first_tensor
from ..collectives.bucket_size import bucket_mb_for
from ..collectives.exact import reduce_in_buckets
from ..collectives.hierarchy import sum_to_all, sum_to_owners
from ..collectives.pipeline import InFlight
from ..collectives.quantized import Observer, ring_bytes
from ..collectives.transport import Transport
from ..collectives.warm_up import warm_up
from ..log import say
from ..paddle_compat import tensors
from ..serialization.schemas import STATE_VERSION, ChannelState, validated
from .error_feedback import ErrorFeedback
from .meter import Stats, StepMeter
from .policy import Policy
from .slices import GradientSlice, SliceGroup, groups_of


class Channel:
    transport: Transport
    """The first that `open` is given. A job of one rank opens none."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.config = policy, policy.config
        self.feedback, self.stats = ErrorFeedback(), Stats()
        self.meter = StepMeter(self.stats, policy)
        self.loss_scale: Callable[[], float] = lambda: 1.0
        """What the gradients are multiplied by at present."""
        weights = [parameter.tensor for parameter in policy.parameters[:1]]
        self.device_of = next(filter(tensors.has_memory, weights), paddle.zeros([1]))

    def open(self, transport: Transport, to_owners: bool = False) -> None:
        """Do now what would count as the first step's time. All ranks of the group call it."""
        self.transport = vars(self).get("transport", transport)
        self.policy.decision_group = self.policy.decision_group or transport
        uses = {(route.codec, route.feedback) for route in self.policy.every_route}
        warm_up(transport, self.config, uses, self.device_of, to_owners)

    def ready_residuals(self, parts: Sequence[GradientSlice]) -> list[Tensor]:
        """Makes or rescales them now, so that a second stream frees no memory of this one."""
        scale = self.loss_scale()
        return [
            self.feedback.residual(part.key, part.matrix, scale, part.values)
            for part in parts
            if part.feedback
        ]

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
                    group.values, op, transport, bucket_mb_for(self.config, transport)
                )
                sent = ring_bytes(sum(map(tensors.nbytes_of, group.values)), transport.size)
            else:
                problem = self._packer(group), group.matrices, transport, weight
                sent = sum_to_all(*problem, self.config, observer, tasks)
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
            )

    def reopen_step(self) -> None:
        """Count the coming sync as a part of the last step, whose gradients still accumulate."""
        self.policy.step -= 1
        self.meter.reopen_step()

    def end_step(self) -> None:
        policy, stopwatch = self.policy, self.meter.end_step()
        if policy.tuner and policy.decision_group and policy.is_tuning:
            reason = policy.tuner.note(
                stopwatch.seconds() if stopwatch else 0, policy.decision_group
            )
            if reason and not policy.decision_group.rank:
                say(reason)
            if reason:  # The other candidates' residuals would never be used again.
                self.feedback.keep(policy.still_fits)
        policy.step += 1

    def state_dict(self) -> dict[str, Any]:
        self.meter.settle()
        return {
            "version": STATE_VERSION,
            "step": self.policy.step,
            "error_feedback": self.feedback.state_dict(),
            "stats": asdict(self.stats),
            "chosen": self.policy.chosen,
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = validated(ChannelState, state, "GradSync")
        self.meter.settle()
        self.policy.resume(saved.step, saved.chosen)
        self.feedback.set_state_dict(saved.error_feedback, self.policy.still_fits, self.device_of)
        vars(self.stats).update(asdict(Stats()) | saved.stats)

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
        return packer_for(group.codec or get_codec("none"), group.values, residuals)
