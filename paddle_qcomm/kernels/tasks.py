"""What the CPU and the CUDA kernels are asked to do, as addresses and sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .formats import tiles_for


class Call(NamedTuple):
    kernel: str
    """encode: window to payload. decode: the sources' weighted sum to the window. collect: the
    same, with the window's own values as one more source. merge: the sum, encoded, to `out`.
    The format `changes` has kernels of its own: see changes.py."""
    format: str
    feedback: bool = False
    """encode adds the residual, then stores in it what is lost. merge adds to it what is lost."""
    sources: int = 1
    stride: int = 0
    """The bytes from one source's payload to the next."""
    weight: float = 1.0
    ceiling: float = 0.0
    """An fp16 window stores magnitudes from its largest one up to this as the largest, not inf."""
    alarms: int = 0
    """Where the int32 flags lie that the tasks' guards set."""
    guard_factor: float = 0.0
    """Turns a guard's limit into the largest step that passes."""


class Task(NamedTuple):
    """A window of a tensor, each of whose rows starts a tile and is padded with zeros."""

    address: int
    element: int
    rows: int
    width: int
    row_step: int
    column_step: int
    """Steps are in bytes."""
    payload: int
    layout: int = 0
    """Where tiles differ in size: int64 positions of each tile, and of the last one's end."""
    residual: int = 0
    """The window's error feedback, in the format `residual`."""
    out: int = 0
    guard: int = 0
    """A limit as fp32 in the low half, and the number of a flag in the high half. A tile that
    encode or merge writes with a larger step gets the mark `GUARD_CODE`, and sets the flag."""

    @property
    def tiles(self) -> int:
        return self.rows * tiles_for(self.width)


Kernels = Callable[[Call, Sequence[Task]], None]
