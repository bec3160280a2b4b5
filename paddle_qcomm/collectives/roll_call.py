"""Waits for the ranks of a group with a timeout of its own, and names those that do not come."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..paddle_compat.process_groups import job_store
from .flags import gather_json, name_ranks
from .transport import Transport

_numbers = itertools.count()
_GIVEN_UP = -(1 << 40)
"""Added to the count of arrivals, which then stays negative."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25


class RollCall:
    """Counts arrivals in the group's store, since Paddle cannot set a collective's timeout.

    All ranks make it at the same point. `advice` ends the error's message. A process has one socket
    to a store, so only a group with a store of its own may meet on another thread.
    """

    def __init__(self, transport: Transport, seconds: float, advice: str) -> None:
        self._ranks, self._seconds, self._advice = transport.group.ranks, seconds, advice
        self._store = transport.agreed.store or job_store()
        self._store_rank = self._ranks[0] if transport.agreed.store else 0
        number = gather_json(next(_numbers), transport)[0]
        self._key = f"qcomm/roll_call/{self._ranks[0]}/{number}"
        self._rank, self._meetings = self._ranks[transport.rank], 0

    def meet(self, occasion: str) -> None:
        """Returns once all ranks have called it. Else all raise, also one that comes later still.

        A collective must follow, or the store's rank could exit while others still ask it.
        """
        self._meetings += 1
        start, everyone = time.monotonic(), self._meetings * len(self._ranks)
        self._add(self._rank, 1, occasion)
        count = self._add("all", 1, occasion)
        while 0 <= count < everyone:
            waited = time.monotonic() - start
            if waited > self._seconds:
                self._give_up(occasion)
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            count = self._add("all", 0, occasion)
        if count < 0:
            with self._reaching_the_store(occasion):
                why = self._store.get(f"{self._key}/why").decode()
            time.sleep(2 * _LONGEST_PAUSE)  # The others read it before this rank ends the job.
            raise TimeoutError(why)

    def _give_up(self, occasion: str) -> None:
        if late := [rank for rank in self._ranks if self._add(rank, 0, occasion) < self._meetings]:
            why = f"qcomm waited {self._seconds:g} s for {name_ranks(late)} at {occasion}."
            with self._reaching_the_store(occasion):
                self._store.set(f"{self._key}/why", f"{why} {self._advice}")
            self._add("all", _GIVEN_UP, occasion)

    def _add(self, counter: int | str, amount: int, occasion: str) -> int:
        """Unlike `get`, it never blocks on a key that is missing."""
        with self._reaching_the_store(occasion):
            return int(self._store.add(f"{self._key}/{counter}", amount))

    @contextmanager
    def _reaching_the_store(self, occasion: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            raise ConnectionError(
                f"qcomm lost its connection to rank {self._store_rank} at {occasion}. "
                "That rank's log has the cause."
            ) from error
