"""Waits for the ranks of a group at a store, and names those that do not come."""

from __future__ import annotations

import itertools
import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import paddle.distributed as dist

from . import liveness
from .flags import gather_json
from .rank_names import name_ranks
from .store import Store, store_of_job
from .transport import Transport

GLOO_SECONDS = 30.0
_numbers = itertools.count()
_GIVEN_UP = -(1 << 40)  # Added to the count of arrivals, which then stays negative.
_RANKS_IN_A_WORD = 62
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25
_SECONDS_A_RANK_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_LOOKS = 0.01, 2.0
_SECONDS_UNTIL_PROBING = 1.0
_ERRORS = {
    kind.__name__: kind for kind in (ConnectionError, RuntimeError, TimeoutError, ValueError)
}


class StoreLostError(ConnectionError):
    """The rank that holds the store has exited, or its link is down."""


class StoreSilentError(TimeoutError):
    """The rank that holds the store is frozen or cut off."""


class RollCall:
    """A barrier that sends nothing through the group, and has a timeout of its own.

    So it is safe where a rank may be in another collective, whose call ours would be paired with.
    `name` is the same on all `ranks`, and `advice` ends the message of a timeout. A subclass adds
    its own reasons to stop waiting to `judge`.
    """

    def __init__(
        self, store: Store, name: str, ranks: Sequence[int], seconds: float, advice: str
    ) -> None:
        self.store, self.ranks, self.seconds, self.advice = store, list(ranks), seconds, advice
        self.key, self.meetings = f"qcomm/{name}", 0
        self._deadline = 0.0

    @classmethod
    def of(cls, transport: Transport, seconds: float, advice: str) -> RollCall:
        """Make a roll call, at the group's own store if it has one. All its ranks call it."""
        ranks, number = transport.group.ranks, gather_json(next(_numbers), transport)[0]
        store = transport.agreed.store or store_of_job()
        return cls(store, f"roll_call/{ranks[0]}/{number}", ranks, seconds, advice)

    def meet(self, occasion: str) -> None:
        """Returns once all ranks have called it. Else all raise, also one that comes later still.

        A collective must follow, or the store's rank could exit while others still ask it.
        """
        self.meetings += 1
        with self.reaching_the_store(occasion):
            failure = self.failure() if self._wait(occasion) < 0 else None
        if failure:
            time.sleep(2 * _LONGEST_PAUSE)  # The others read it before this rank ends the job.
            raise failure

    @contextmanager
    def reaching_the_store(self, occasion: str) -> Iterator[None]:
        """Gives the block's requests `seconds` in all, and names the store's rank if they fail."""
        self._deadline = time.monotonic() + self.seconds
        try:
            yield
        except TimeoutError:
            raise StoreSilentError(self._timed_out([self.store.rank], occasion)) from None
        except ConnectionError as error:
            raise StoreLostError(self.lost([self.store.rank], occasion)) from error
        finally:
            self._deadline = 0.0

    def failure(self) -> Exception | None:
        """Why a rank has stopped waiting, if one has."""
        if self.number(f"{self.key}/count") >= 0:
            return None
        kind, message = json.loads(self.store.get(f"{self.key}/failure", self._deadline))
        return _ERRORS[kind](message)

    def judge(self, late: list[int], waited: float, occasion: str) -> Exception | None:
        """The error for all ranks, or None to go on waiting. A wait asks it now and then."""
        if waited > _SECONDS_UNTIL_PROBING and (exited := liveness.exited_among(late)):
            return ConnectionError(self.lost(exited, occasion))
        return TimeoutError(self._timed_out(late, occasion)) if waited > self.seconds else None

    def add(self, key: str, amount: int) -> int:
        return self.store.add(key, amount, self._deadline)

    def number(self, key: str) -> int:
        return self.add(key, 0)

    def _wait(self, occasion: str) -> int:
        """Wait until all have arrived or one has given up. Returns the count of arrivals."""
        start = time.monotonic()
        word, bit = divmod(self.ranks.index(dist.get_rank()), _RANKS_IN_A_WORD)
        # Each arrival flips the rank's bit, so a few requests show who is late in a large group.
        self.add(f"{self.key}/ranks/{word}", (1 if self.meetings % 2 else -1) << bit)
        counter, everyone = f"{self.key}/count", self.meetings * len(self.ranks)
        count = self.add(counter, 1)
        next_look = least_between = _SECONDS_A_RANK_BETWEEN_LOOKS * len(self.ranks)
        while 0 <= count < everyone:
            waited, error = time.monotonic() - start, None
            if waited > min(next_look, self.seconds):
                next_look = waited + max(least_between, min(waited, _MOST_SECONDS_BETWEEN_LOOKS))
                error = self.judge(late, waited, occasion) if (late := self._late()) else None
            if error is None:
                time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            count = self.number(counter)
            if error and 0 <= count < everyone:  # Else a rank has come, or given up, meanwhile.
                told = json.dumps([type(error).__name__, str(error)])
                self.store.set(f"{self.key}/failure", told, self._deadline)
                count = self.add(counter, _GIVEN_UP)
        return count

    def _late(self) -> list[int]:
        late = []
        for word, first in enumerate(range(0, len(self.ranks), _RANKS_IN_A_WORD)):
            bits = self.number(f"{self.key}/ranks/{word}")
            ranks = enumerate(self.ranks[first : first + _RANKS_IN_A_WORD])
            late += [rank for bit, rank in ranks if bits >> bit & 1 != self.meetings % 2]
        return late

    def _timed_out(self, ranks: Sequence[int], occasion: str) -> str:
        whom = name_ranks(ranks)
        return f"qcomm waited {self.seconds:g} s for {whom} at {occasion}. {self.advice}"

    def lost(self, ranks: Sequence[int], occasion: str) -> str:
        whom = name_ranks(ranks)
        return f"qcomm lost its connection to {whom} at {occasion}. Look for the cause there."


def name_of(transport: Transport) -> str:
    """A name for the group that its ranks know without a call."""
    return f"{transport.group.id}/{zlib.crc32(str(transport.group.ranks).encode())}"


def library_seconds(is_gloo: bool) -> float:
    """How long the CCL waits for a rank, so that a late one fails no sooner than in a call."""
    if is_gloo:
        return GLOO_SECONDS
    return int(os.environ.get("PADDLE_PG_TIMEOUT", 30 * 60 * 1000)) / 1000
