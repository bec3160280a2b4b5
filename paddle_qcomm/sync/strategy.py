"""What a training loop knows of data parallel, sharding and DiLoCo."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ..comm.transport import Transport
from ..compression.channel import Channel
from ..compression.gradient_channel import GradientChannel
from ..compression.meter import Stats
from ..hooks.activations.install import ACTIVATIONS
from .activations.exchanges import Activations


class Strategy(ABC):
    """A way to sync a job. All ranks make it together, and call a step's methods in this order."""

    channel: GradientChannel
    """The channel whose sums cross the slow link."""
    undo: ExitStack
    """Holds each hook that the strategy has installed."""
    activations: Activations | None = None
    makes_many_sums = False
    """Whether a step's sync comes in many parts, each of which a timed step has to time."""
    skips_steps_alone = False
    """Whether a loss scaler may skip a step on only some of the ranks."""

    @property
    def channels(self) -> tuple[Channel, ...]:
        """A channel for each kind of traffic. The logs and the closing line tell of them all."""
        return self.channel, *self.channel.followers

    def add_channel(self, kind: str) -> Channel:
        """Make a channel for a further kind of traffic, whose steps end with the first one's."""
        channel = Channel(kind, self.channel.policy, self.channel.budgets)
        channel.join(self.channel.transport)
        self.channel.followers.append(channel)
        return channel

    def send_activations(self, activations: Activations) -> None:
        """Take over the process's exchanges of activations, until this strategy closes."""
        self.activations = activations
        self.channel.followers += activations.channels.values()
        self.undo.enter_context(ACTIVATIONS.listening(activations))
        self.undo.callback(activations.finish_started)

    def stats(self) -> list[Stats]:
        """A copy of each channel's statistics. It does not wait for the device."""
        return [copy.copy(channel.stats) for channel in self.channels]

    def request_measurement(self) -> None:
        """Measure the next step's error, and on a device its time."""
        for channel in self.channels:
            channel.meter.is_requested = True

    def read_events(self) -> None:
        """Bring the statistics up to date. After a timed step, it may wait for the device."""
        for channel in self.channels:
            channel.meter.read_events()

    @abstractmethod
    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        """Goes around each forward and backward pass."""

    @abstractmethod
    def before_update(self) -> None: ...

    def after_update(self) -> None:  # noqa: B027
        """End a step, also one that a loss scaler has skipped."""

    def wait_for_all_ranks(self, occasion: str) -> None:  # noqa: B027
        """Meet before a collective of all ranks, which may have drifted far apart in time."""

    def before_saving(self) -> None:  # noqa: B027
        """Put into the model what its checkpoint should hold."""

    def finish(self) -> None:  # noqa: B027  Most strategies have nothing to do.
        """Leave all ranks with the same weights."""

    def state_dict(self) -> dict[str, Any]:
        more = {"activations": self.activations.state_dict()} if self.activations else {}
        return {**self.channel.state_dict(), **more}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.channel.set_state_dict(state)
        if self.activations and "activations" in state:
            self.activations.set_state_dict(state["activations"])

    def agree_on_choices(self, world: Transport) -> None:
        """Share `auto`'s saved choices with the ranks that have had no state to load."""
        if self.channel.policy.tuner:
            self.channel.policy.tuner.agree(world)
        if self.activations:
            self.activations.share_choices()

    def can_start_from(self, rank: int) -> bool:
        """Whether what that rank has saved, in a job of any size, is of use to this one."""
        return False

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Resume from such a state, for lack of this rank's own."""
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> str: ...

    def first_line(self) -> str:
        """What the log says at the start."""
        more = self.activations.describe() if self.activations else ""
        return ", ".join(filter(None, [self.describe(), more]))

    def close(self) -> None:
        self.undo.close()
