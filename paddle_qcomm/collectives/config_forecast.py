"""Predicts the config of a group's next single collective from those of its earlier ones."""

from __future__ import annotations

Settings = tuple[str, ...]
_Run = tuple[Settings, int]
"""A config, and how many calls in a row have used it."""

CALLS_UNTIL_SETTLED = 8
_RUNS_REMEMBERED, _MOST_SWITCHES = 3, 1024


class ConfigForecast:
    """Learns a loop's switches between configs. Ranks that note the same calls predict alike."""

    def __init__(self) -> None:
        self._runs: tuple[_Run, ...] = ()
        self._switches: dict[tuple[_Run, ...], Settings] = {}
        self._hits = 0

    @property
    def expected(self) -> Settings | None:
        """The next call's config. None until the last few predictions have all been right."""
        return self._predicted() if self._hits >= CALLS_UNTIL_SETTLED else None

    def note(self, settings: Settings) -> None:
        self._hits = self._hits + 1 if settings == self._predicted() else 0
        runs = self._runs
        if runs and runs[-1][0] == settings:
            self._switches.pop(runs, None)
            self._runs = (*runs[:-1], (settings, runs[-1][1] + 1))
            return
        if len(self._switches) == _MOST_SWITCHES:
            self._switches.clear()
        self._switches[runs] = settings
        self._runs = (*runs, (settings, 1))[-_RUNS_REMEMBERED:]

    def start_over(self) -> None:
        self._hits = 0

    def _predicted(self) -> Settings | None:
        return self._switches.get(self._runs, self._runs[-1][0] if self._runs else None)
