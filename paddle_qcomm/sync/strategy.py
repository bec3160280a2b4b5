"""What a training loop knows of data parallel, sharding and DiLoCo."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ..compression.channel import Channel
from ..compression.meter import Stats


class Strategy(ABC):
    """All ranks make it at the same point. In each step, they call its methods in this order."""

    channel: Channel
    """The one whose traffic crosses the slow link."""
    undo: ExitStack
    """Holds each hook that the strategy has installed."""
    weight_stats: Stats | None = None
    """The bytes of the weights, where stock Paddle sends those too."""
    makes_many_sums = False
    """Whether a step's sync comes in many parts, each of which a timed step has to time."""
    skips_steps_alone = False
    """Whether a loss scaler may skip a step on only some of the ranks."""

    @abstractmethod
    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        """Goes around each forward and backward pass."""

    @abstractmethod
    def before_update(self) -> None: ...

    @abstractmethod
    def after_update(self) -> None: ...

    def wait_for_all_ranks(self, occasion: str) -> None:  # noqa: B027
        """Before a collective of all ranks, where they may have drifted far apart in time."""

    def before_saving(self) -> None:  # noqa: B027
        """Put into the model what its checkpoint should hold."""

    def finish(self) -> None:  # noqa: B027  Most strategies have nothing to do.
        """Leave all ranks with the same weights."""

    def worst_error(self) -> tuple[float, str]:
        """The largest per-weight error in the gradients or the weights, and whose it is."""
        every = filter(None, [self.channel.stats, self.weight_stats])
        return max((stats.worst_error, stats.worst_parameter) for stats in every)

    def state_dict(self) -> dict[str, Any]:
        return self.channel.state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.channel.set_state_dict(state)

    def can_start_from(self, rank: int) -> bool:
        """Whether what that rank has saved, in a job of any size, is of use to this one."""
        return False

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Resume from such a state, for lack of this rank's own."""
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> str: ...

    def close(self) -> None:
        self.undo.close()
