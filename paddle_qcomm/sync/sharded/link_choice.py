"""Which of sharding's sums `auto` leaves to Paddle, by the class of their link."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...comm.groups import ranks_by_host
from ...comm.transport import Transport
from ...compression.policy import Policy
from ...compression.tuner import Tuner
from ...paddle_compat.stopwatch import Stopwatch


class LinkChoice:
    """Gives the groups inside one host a trial of their own, beside the policy's.

    They take Paddle's path if that wins there, and else the policy's codec. All ranks make it.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._world = policy, Transport.of()
        self._neighbors: set[int] = set()
        self._stopwatch: Stopwatch | None = None
        self.tuner: Tuner | None = None
        """None unless the job has both classes of link."""
        if policy.may_leave_to_paddle and self._world:
            hosts, rank = ranks_by_host(self._world), self._world.rank
            if 1 < len(hosts) < self._world.size:
                self._neighbors = next(set(ranks) for ranks in hosts if rank in ranks)
                self.tuner = Tuner.for_sums_inside_hosts(policy.config.candidates)

    def is_left_to_paddle(self, group: Any) -> bool:
        if self.tuner and self.tuner.candidate == "none" and self._is_inside(group):
            return True
        return self._policy.leaves_to_paddle

    def timed(self, group: Any) -> AbstractContextManager[None]:
        """A block around a sum over that group, or a wait for one."""
        if not (self._is_on_trial and self._is_inside(group)):
            return nullcontext()
        self._stopwatch = self._stopwatch or Stopwatch(not Transport(group).blocks)
        return self._stopwatch.running()

    def end_step(self) -> None:
        """Call it before the policy's step ends."""
        stopwatch, self._stopwatch = self._stopwatch, None
        if self.tuner and self._world and self._is_on_trial:
            self.tuner.note(stopwatch.seconds() if stopwatch else 0.0, self._world)
            if self.tuner.chosen == "none" and self._policy.tuner:
                # What a codec loses inside hosts must not count against it between them.
                times = {name: own for name, own in self.tuner.times.items() if math.isfinite(own)}
                stock = times.get("none", math.inf)
                self._policy.tuner.spared = {name: max(0, times[name] - stock) for name in times}

    @property
    def _is_on_trial(self) -> bool:
        return self.tuner is not None and not (self.tuner.chosen or self._policy.is_warming_up)

    def _is_inside(self, group: Any) -> bool:
        return self._neighbors.issuperset(group.ranks)
