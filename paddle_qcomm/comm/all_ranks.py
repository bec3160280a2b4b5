"""Turns what goes wrong on some ranks of a group into the same error on all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .flags import by_rank, gather_json
from .transport import Transport


class AllRanks:
    """The ranks of a group, which all call each method at the same point.

    `transport` is None on one rank. `meet` comes before each collective, and is told what for.
    """

    def __init__(
        self, transport: Transport | None, meet: Callable[[str], None] = lambda occasion: None
    ) -> None:
        self._transport, self._meet = transport, meet
        self.rank, self.size = (transport.rank, transport.size) if transport else (0, 1)
        self._ranks = transport.group.ranks if transport else [0]

    def gather(self, value: Any, occasion: str = "") -> list[Any]:
        """Each rank's value, in rank order."""
        if self._transport is None:
            return [value]
        self._meet(occasion)
        return gather_json(value, self._transport)

    @contextmanager
    def doing(
        self, action: str, checkpoint: Path | None = None, remedy: str = ""
    ) -> Iterator[None]:
        """Wait for all ranks after the block, and if it failed on any, raise on all."""
        problem = ""
        try:
            yield
        except (OSError, ValueError) as error:
            problem = f"{checkpoint}: {error}" if checkpoint else str(error)
        self.raise_any(action, self.gather(problem, f"the checkpoint {checkpoint}"), remedy)

    def raise_any(self, action: str, problems: Sequence[str], remedy: str = "") -> None:
        """Raise unless each of the ranks' gathered problems is empty."""
        if told := by_rank(problems, self._ranks):
            raise ValueError(f"qcomm cannot {action}. {told.removesuffix('.')}.{remedy}")

    def require_same(self, what: str, own: str, remedy: str = "") -> None:
        """Raise unless all ranks describe that thing alike."""
        if len(set(told := self.gather(own))) > 1:
            raise ValueError(differing(what, told, self._ranks, remedy))


def differing(what: str, told: Sequence[str], ranks: Sequence[int], remedy: str = "") -> str:
    """The message for something that these ranks must have in common, and have not."""
    message = f"qcomm needs the same {what} on all ranks. {by_rank(told, ranks)}"
    return f"{message}. {remedy}" if remedy else message
