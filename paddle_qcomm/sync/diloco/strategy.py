"""DiLoCo: data parallel inside each island, and an outer step between the islands."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from ...serialization.schemas import DiLoCoState, validated
from ..data_parallel.loop_guard import STEPS_WITHOUT_A_COUNT
from ..data_parallel.strategy import DataParallelStrategy
from ..strategy import Strategy
from .outer_loop import OuterLoop


class DiLoCoStrategy(Strategy):
    skips_steps_alone = True

    def __init__(self, island: DataParallelStrategy, outer: OuterLoop) -> None:
        self._island, self.outer = island, outer
        self.channel, self.undo, self._updates = outer.channel, island.undo, 0
        self._frozen = [weight for weight in island.parameters if not weight.is_trainable]
        self.undo.callback(outer.close)
        island.guard.counts_updates = True

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        return self._island.micro_batch(is_last)

    def before_update(self) -> None:
        self._updates += 1
        if not self.outer.steps and self._updates > STEPS_WITHOUT_A_COUNT:
            raise RuntimeError("with `diloco`, call sync.step() after each optimizer step")
        self.outer.before_update()
        self._island.before_update()

    def after_update(self) -> None:
        if any(weight.is_trainable for weight in self._frozen):
            raise RuntimeError(
                "a weight was unfrozen, and DiLoCo has no anchor for it. Call finish() and close() "
                "before you unfreeze it, and then make a new GradSync."
            )
        self._island.guard.count_updates_anew()
        self.outer.step()

    def finish(self) -> None:
        self.outer.finish()
        self._island.guard.counts_updates = False  # A rank may now go on alone.

    def state_dict(self) -> dict[str, Any]:
        outer = {**self.outer.state_dict(), "island": self._island.state_dict()}
        return {**self.channel.state_dict(), "diloco": outer}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self.channel.set_state_dict(state)
        if "diloco" not in state:
            self.outer.start_anew()
            warnings.warn("DiLoCo starts anew, from the present weights", stacklevel=3)
            return
        saved = validated(DiLoCoState, state["diloco"], "DiLoCo")
        self._island.set_state_dict(saved.island)
        try:
            self.outer.set_state_dict(saved)
        except (KeyError, TypeError, AttributeError, AssertionError) as error:
            raise ValueError(f"DiLoCo's state does not fit this job: {error!r}") from error

    def describe(self) -> str:
        return str(self.outer)
