"""What the CPU and the CUDA kernels are asked to do, as addresses and sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from .formats import tiles_for


class Call(NamedTuple):
    kernel: str
    """The kernel's name. encode: window to payload. decode: the sources' sum to the window.
    collect: the same, with the window's own values as one more source. merge: the sum, encoded, to
    `out`. The format `changes` has kernels of its own: see changes.py."""
    format: str
    feedback: bool = False
    """Whether to keep what is lost. encode adds the residual and replaces it; merge adds to it."""
    sources: int = 1
    stride: int = 0
    """The bytes from one source's payload to the next."""
    factor: float = 1.0
    """What multiplies each source in a sum, such as 1/N for an average."""
    ceiling: float = 0.0
    """The magnitude up to which an fp16 window stores its largest value in place of inf."""
    gap_at: int = 0
    gap: int = 0
    """The further bytes that lie before the payload of the source number `gap_at`."""
    alarms: int = 0
    """The address of the int32 flags that the tasks' guards set."""
    guard_factor: float = 0.0
    """The factor that turns a guard's limit into the largest step that passes."""


class Task(NamedTuple):
    """A window of a tensor, each of whose rows starts a tile and is padded with zeros."""

    address: int
    element: int
    rows: int
    width: int
    row_step: int
    column_step: int
    """The bytes from one column to the next, as `row_step` is for rows."""
    payload: int
    layout: int = 0
    """The address of each tile's int64 position and the last one's end, if tiles differ in size."""
    residual: int = 0
    """The window's error feedback, in the format `residual`."""
    out: int = 0
    guard: int = 0
    """A limit as fp32 in the low half, and the number of a flag in the high half. A tile that
    encode or merge writes with a larger step gets the mark `GUARD_CODE`, and sets the flag."""

    @property
    def tiles(self) -> int:
        return self.rows * tiles_for(self.width)


class TaskTable(Sequence[Task]):
    """Tasks as the int64 rows of an array, which a launch takes with no loop in Python.

    A row has one more column than a `Task` has fields, for a launch's own use.
    """

    def __init__(self, rows: np.ndarray, grids: dict[int, Any] | None = None) -> None:
        self.rows = rows
        self.grids = {} if grids is None else grids
        """What launches have worked out from the tasks' sizes. Tables of equal sizes share it."""

    @classmethod
    def of_columns(cls, count: int, **fields: Any) -> TaskTable:
        """Each of `Task`'s fields is one number, or one for each task. The others are 0."""
        rows = np.zeros((count, len(Task._fields) + 1), np.int64)
        for name, column in fields.items():
            rows[:, Task._fields.index(name)] = column
        return cls(rows)

    def column(self, name: str) -> np.ndarray:
        return self.rows[:, Task._fields.index(name)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Task]:
        return starmap(Task, self.rows[:, :-1].tolist())


class Recording:
    """Tasks that can be replayed on other memory: each field is a constant plus one base."""

    def __init__(self, tasks: Sequence[Task], bases: Sequence[int], **numbers: Any) -> None:
        """`numbers` give the base of each field that has one. `bases` starts with a 0."""
        self._numbers = TaskTable.of_columns(len(tasks), **numbers).rows
        self._constants = np.array([(*task, 0) for task in tasks]) - np.take(bases, self._numbers)
        self._grids: dict[int, Any] = {}

    def replay(self, bases: Sequence[int]) -> TaskTable:
        rows = np.array(bases, np.int64).take(self._numbers)
        rows += self._constants
        return TaskTable(rows, self._grids)


Kernels = Callable[[Call, Sequence[Task]], None]
