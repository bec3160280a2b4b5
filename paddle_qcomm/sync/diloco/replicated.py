"""DiLoCo with plain data parallel inside each island."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...comm.transport import Transport
from ...compression.gradient_channel import GradientChannel
from ...compression.policy import Policy
from ...config import Config
from ...paddle_compat.topology import Topology
from ..data_parallel.averager import Averager
from ..data_parallel.strategy import DataParallelStrategy
from .outer_loop import OuterLoop
from .strategy import DiLoCoStrategy


class ReplicatedDiLoCo(DiLoCoStrategy):
    def __init__(self, island: DataParallelStrategy, outer: OuterLoop, topology: Topology) -> None:
        super().__init__(island, outer)
        self.island, config = island, outer.channel.config
        island.guard.counts_updates = True
        island.meet_before_sums(self._meeting_of)
        self._warm_up, self._has_averaged = None, False
        if config.warmup_steps:
            exact = Config(codec="none", overlap=False, hierarchy=config.hierarchy)
            channel = GradientChannel(Policy(exact, island.parameters, set()))
            self._warm_up = Averager(channel, set(), outer.islands.world, topology, self.undo)
            self._warm_up.meet_before_sums(self._meeting_of)

    def finish(self) -> None:
        super().finish()
        self.island.guard.counts_updates = False  # A rank may now go on alone.

    def before_inner_update(self) -> None:
        self.island.before_update()
        self.drop_stale_gradients()
        if self._warm_up and self.outer.is_warming_up:
            # Sparse gradients are averaged by backward passes, which the island must not send.
            with self.outer.working(), self.island.no_sync(), self.island.guard.averaging():
                self._warm_up.average()
            self._has_averaged = True

    def after_inner_update(self) -> None:
        if self.outer.is_warming_up and not self._has_averaged:
            raise RuntimeError("with `warmup_steps`, call sync.wait() before each optimizer step")
        self._has_averaged = False
        self.island.guard.count_updates_anew()

    def _meeting_of(self, group: Transport) -> Callable[[], None]:
        return partial(self.outer.islands.roll_call(group).meet, "an average of gradients")
