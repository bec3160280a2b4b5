"""`auto`, which tries each candidate on a few real steps, and the rule for whether one pays."""

from __future__ import annotations

import math

from ..comm.flags import largest
from ..comm.timing import slowest
from ..comm.transport import Transport
from ..config.names import LOSSLESS
from ..log import say

_LEAST_GAIN_IN_SYNC, _LEAST_GAIN_IN_STEP = 0.1, 0.02


def pays(sync: float, stock_sync: float, rest_of_step: float = 0.0) -> bool:
    """Whether a coarser way to sync saves enough time to be worth its loss, and to be no noise."""
    least = _LEAST_GAIN_IN_SYNC * stock_sync, _LEAST_GAIN_IN_STEP * (sync + rest_of_step)
    return sync < math.inf and stock_sync - sync >= max(least)


def cheapest(times: dict[str, float]) -> str:
    """The name to choose. `times` runs from the finest codec to the coarsest."""
    chosen, *coarser = times
    for name in coarser:
        if pays(times[name], times[chosen]):
            chosen = name
    return chosen


class Tuner:
    """Chooses among candidates, from the finest to the coarsest, by their time in real steps.

    Each gets `rounds` turns of `steps` steps, of which the second half counts. `line` announces it.
    """

    def __init__(self, candidates: tuple[str, ...], rounds: int, steps: int, line: str) -> None:
        self._candidates, self._line = candidates, line
        turns = [(name, step >= steps // 2) for name in candidates for step in range(steps)]
        self._trials = turns * rounds
        self.resume(None)

    @classmethod
    def for_gradients(cls, candidates: tuple[str, ...]) -> Tuner:
        return cls(candidates, 3, 1, "auto chose {}: a step's sync takes {}")

    @classmethod
    def for_sums_inside_hosts(cls, candidates: tuple[str, ...]) -> Tuner:
        return cls(candidates, 3, 1, "auto chose {} inside hosts, where a step's sums take {}")

    @classmethod
    def for_weights(cls) -> Tuner:
        """The tuner for weights. It chooses anew in each run, as both ways give the same bits."""
        # Weights start whole, and overlap spreads that over two steps.
        return cls(("none", LOSSLESS), 1, 4, "auto chose `weights: {}`: a step's weights take {}")

    @property
    def candidate(self) -> str:
        """The candidate to use in this step."""
        return self.chosen or self._trials[len(self._seconds)][0]

    def resume(self, chosen: str | None) -> None:
        self.chosen = chosen if chosen in self._candidates else None
        self._seconds: list[float] = []
        self.times: dict[str, float] = {}
        """Each candidate's seconds on the slowest rank, once the trial has ended."""
        self.spared: dict[str, float] = {}
        """The seconds of each candidate's trial that later steps will not spend."""

    def agree(self, deciders: Transport) -> None:
        """Share a saved choice with the ranks that have had no state to load."""
        options = [None, *self._candidates]
        self.chosen = options[largest([options.index(self.chosen)], deciders)[0]]

    def note(self, seconds: float, deciders: Transport) -> None:
        """Take a trial step's time, or 0 if it sent nothing, and choose after the last one."""
        self._seconds.append(seconds)
        if len(self._seconds) < len(self._trials):
            return
        # Noise only adds time, so a rank's best counts. All ranks then wait for the slowest.
        timed = [pair for pair in zip(self._trials, self._seconds) if pair[1]]
        best = [
            min((own for trial, own in timed if trial == (name, True)), default=0.0)
            for name in self._candidates
        ]
        # A candidate whose steps all ranks have skipped cannot win.
        agreed = slowest(best, deciders)
        self.times = times = {
            name: own - self.spared.get(name, 0) if own else math.inf
            for name, own in zip(self._candidates, agreed)
        }
        self.chosen = cheapest(times)
        if deciders.rank == 0 and any(agreed):
            told = ", ".join(f"{own * 1e3:.1f} ms with {name}" for name, own in times.items())
            say(self._line.format(self.chosen, told))
