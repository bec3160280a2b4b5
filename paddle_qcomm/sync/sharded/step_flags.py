"""The flags that sharded ranks agree on after a step's sums: alarms, and whether all were finite.

Reading them waits for the device. So they travel with the weights' checksums where they can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from ...comm.flags import largest
from ...comm.transport import Transport
from ...compression.gradient_channel import GradientChannel
from ...paddle_compat import tensors

_STEPS_BETWEEN_ALARMS = 10


class StepFlags:
    """Agrees on the guards' alarms and on error feedback's overflow flag, once in a step."""

    def __init__(
        self,
        channel: GradientChannel,
        finish_sums: Callable[[], object],
        on_alarms: Callable[[Sequence[int]], None],
    ) -> None:
        self._channel, self._policy = channel, channel.policy
        self._finish_sums, self._on_alarms = finish_sums, on_alarms
        self._has_read_alarms = True
        """False from the end of a step's sums until the ranks have compared their alarms."""
        self._steps_ahead: int | None = None
        """How many more steps the furthest rank counts than this one, once they have compared."""
        self._has_checked_feedback = False
        """Whether the weights have carried the news that this step's sums were finite, or not."""
        self._carried: tuple[bool, bool] = False, False

    @property
    def deciders(self) -> Transport:
        return self._policy.decision_group or self._channel.transport

    def after_resume(self) -> None:
        self._steps_ahead = None

    def after_sums(self) -> None:
        self._has_read_alarms = False

    def to_carry(self, transport: Transport) -> Tensor | None:
        """The flags that can travel with what these ranks agree on anyway."""
        if transport.group.ranks != self.deciders.group.ranks:
            return None
        alarms, has_overflowed = self._unread_alarms(), None
        if self._policy.has_feedback and not self._has_checked_feedback:
            self._finish_sums()
            has_overflowed = self._overflow_flag()
        self._carried = alarms is not None, has_overflowed is not None
        parts = [flags.reshape([-1]) for flags in (alarms, has_overflowed) if flags is not None]
        return paddle.concat(parts) if len(parts) > 1 else next(iter(parts), None)

    def take_carried(self, flags: Sequence[int]) -> None:
        """Act on the largest of each flag that `to_carry` gave."""
        has_alarms, has_overflow_flag = self._carried
        if has_overflow_flag:
            *flags, has_overflowed = flags
            self._has_checked_feedback = True
            self._channel.feedback.end_check(bool(has_overflowed))
        if has_alarms:
            self._answer_alarms(flags)

    def end_step(self, weights_may_be_ours: bool) -> None:
        """Agree on what the weights have not carried."""
        if not self._has_checked_feedback:
            self.end_feedback_check(self._policy.decision_group)
        self._has_checked_feedback = False
        self._read_alarms(weights_may_be_ours)

    def end_feedback_check(self, group: Transport | None) -> None:
        """Agree whether all sums were finite. Only owners see them, an expert's in any group."""
        if self._policy.has_feedback:
            self._channel.feedback.end_check(any(largest([], group, self._overflow_flag())))

    def _overflow_flag(self) -> Tensor:
        unread = self._channel.feedback.unread
        return paddle.zeros([], "int32") if unread is None else unread

    def _unread_alarms(self) -> Tensor | None:
        protection = self._channel.protection
        is_due = protection.has_guards and not self._has_read_alarms
        return protection.sealed_alarms() if is_due else None

    def _answer_alarms(self, flags: Sequence[int]) -> None:
        self._has_read_alarms = True
        self._channel.protection.answer_alarms(flags)
        self._on_alarms(flags)

    def _read_alarms(self, weights_may_be_ours: bool) -> None:
        """Compare the alarms, unless the weights carried them. A device is rarely waited for."""
        deciders = self.deciders
        if self._steps_ahead is None:  # A rank may have had no state to load.
            with tensors.plain_ops():
                self._steps_ahead = largest([self._policy.step], deciders)[0] - self._policy.step
        steps = self._policy.step + self._steps_ahead + 1
        # No result may depend on whether the weights have carried them, which the memory, `auto`'s
        # times and Paddle's overlap decide.
        could_be_carried = weights_may_be_ours and deciders.size == self._channel.transport.size
        is_due = deciders.blocks or could_be_carried or steps % _STEPS_BETWEEN_ALARMS == 0
        if is_due and (alarms := self._unread_alarms()) is not None:
            with tensors.plain_ops():
                self._answer_alarms(largest([], deciders, alarms))
        self._has_read_alarms = True
