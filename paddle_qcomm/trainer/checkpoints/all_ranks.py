"""The ranks of a job, as they work on its checkpoints together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...comm.flags import by_rank, gather_json
from ...comm.transport import Transport


class AllRanks:
    """`world` is None on one rank. `meet` comes before each collective, and is told what for."""

    def __init__(
        self, world: Transport | None, meet: Callable[[str], None] = lambda occasion: None
    ) -> None:
        self._world, self._meet = world, meet
        self.rank, self.size = (world.rank, world.size) if world else (0, 1)

    def gather(self, value: Any, occasion: str) -> list[Any]:
        """Each rank's value, in rank order."""
        if self._world is None:
            return [value]
        self._meet(occasion)
        return gather_json(value, self._world)

    @contextmanager
    def doing(self, action: str, path: Path, remedy: str = "") -> Iterator[None]:
        """Wait for all ranks after the block, and if it failed on any, raise on all."""
        problem = ""
        try:
            yield
        except (OSError, ValueError) as error:
            problem = f"{path}: {error}"
        raise_problems(action, self.gather(problem, f"the checkpoint {path}"), remedy)


def raise_problems(action: str, problems: list[str], remedy: str = "") -> None:
    """Raises unless each rank's problem is empty."""
    if told := by_rank(problems, range(len(problems))):
        raise ValueError(f"qcomm cannot {action}. {told.removesuffix('.')}.{remedy}")
