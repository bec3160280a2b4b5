"""`codec: auto`, which tries each candidate on a few real steps."""

from __future__ import annotations

import math

from ..comm.flags import largest
from ..comm.transport import Transport
from ..config.names import LOSSLESS

_ROUNDS, _STEPS_FOR_EACH_WAY = 3, 4
_WORTH_A_LOSS = 0.9
"""A coarser codec must take at most this share of a finer one's time."""


class CodecTuner:
    def __init__(self, candidates: tuple[str, ...], chosen: str | None = None) -> None:
        self._candidates, self.chosen = candidates, chosen if chosen in candidates else None
        self._seconds: list[float] = []

    @property
    def codec(self) -> str:
        """For this step."""
        return self.chosen or self._candidates[len(self._seconds) % len(self._candidates)]

    def agree(self, decision_group: Transport) -> None:
        """After a resume, at which some ranks may have had no state to load."""
        options = [None, *self._candidates]
        self.chosen = options[largest([options.index(self.chosen)], decision_group)[0]]

    def note(self, seconds: float, decision_group: Transport) -> str:
        """Takes a trial step's time. After the last one, chooses and returns why."""
        count = len(self._candidates)
        self._seconds.append(seconds)
        if len(self._seconds) < _ROUNDS * count:
            return ""
        # Noise only adds time, so a rank's best counts. All ranks then wait for the slowest.
        best = [_micros(min(self._seconds[at::count])) for at in range(count)]
        times = dict(zip(self._candidates, largest(best, decision_group)))
        self.chosen = cheapest(times)
        told = ", ".join(f"{micros / 1e3:.1f} ms with {name}" for name, micros in times.items())
        return f"auto chose {self.chosen}: a step's sync takes {told}"


class WeightTuner:
    """Both ways give the same bits, so each run chooses anew and saves nothing."""

    def __init__(self) -> None:
        self.way, self.is_tuning = "none", True
        self._seconds: list[float] = []

    def note(self, seconds: float, decision_group: Transport) -> str:
        """Takes a trial step's time, which is 0 if it was skipped. Returns as `CodecTuner` does."""
        self._seconds.append(seconds or math.inf)
        if len(self._seconds) == _STEPS_FOR_EACH_WAY:
            self.way = LOSSLESS
        if len(self._seconds) < 2 * _STEPS_FOR_EACH_WAY:
            return ""
        # Not the first two of each: weights start whole, and overlap spreads that over two.
        trials = self._seconds[2:_STEPS_FOR_EACH_WAY], self._seconds[_STEPS_FOR_EACH_WAY + 2 :]
        stock, ours = largest([_micros(min(times)) for times in trials], decision_group)
        self.way, self.is_tuning = cheapest({"none": stock, LOSSLESS: ours}), False
        told = f"{stock / 1e3:.1f} ms with none, {ours / 1e3:.1f} ms with {LOSSLESS}"
        return f"auto chose `weights: {self.way}`: a step's weights take {told}"


def _micros(seconds: float) -> int:
    return round(min(seconds * 1e6, 2**31 - 1))


def cheapest(times: dict[str, int]) -> str:
    """`times` runs from the finest codec to the coarsest."""
    chosen, *coarser = times
    for name in coarser:
        if times[name] <= _WORTH_A_LOSS * times[chosen]:
            chosen = name
    return chosen
