"""`codec: auto`, which tries each candidate on a few real steps."""

from __future__ import annotations

from ..collectives.flags import largest
from ..collectives.transport import Transport
from ..config.names import AUTO_CANDIDATES

_ROUNDS = 3
_WORTH_A_LOSS = 0.9
"""A coarser codec must take at most this share of a finer one's time."""


class CodecTuner:
    def __init__(self, chosen: str | None = None) -> None:
        self.chosen = chosen
        self._seconds: list[float] = []

    @property
    def codec(self) -> str:
        """For this step."""
        return self.chosen or AUTO_CANDIDATES[len(self._seconds) % len(AUTO_CANDIDATES)]

    def agree(self, decision_group: Transport) -> None:
        """After a resume, at which some ranks may have had no state to load."""
        options = [None, *AUTO_CANDIDATES]
        self.chosen = options[largest([options.index(self.chosen)], decision_group)[0]]

    def note(self, seconds: float, decision_group: Transport) -> str:
        """Takes a trial step's time. After the last one, chooses and returns why."""
        count = len(AUTO_CANDIDATES)
        self._seconds.append(seconds)
        if len(self._seconds) < _ROUNDS * count:
            return ""
        # Noise only adds time, so a rank's best counts. All ranks then wait for the slowest.
        best = [min(round(min(self._seconds[at::count]) * 1e6), 2**31 - 1) for at in range(count)]
        times = dict(zip(AUTO_CANDIDATES, largest(best, decision_group)))
        self.chosen = cheapest(times)
        told = ", ".join(f"{micros / 1e3:.1f} ms with {name}" for name, micros in times.items())
        return f"auto chose {self.chosen}: a step's sync takes {told}"


def cheapest(times: dict[str, int]) -> str:
    """`times` runs from the finest codec to the coarsest."""
    chosen, *coarser = times
    for name in coarser:
        if times[name] <= _WORTH_A_LOSS * times[chosen]:
            chosen = name
    return chosen
