"""What our collectives return, with the methods of Paddle's own tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor

from ..paddle_compat.streams import has_streams


class Finished:
    """The task of a collective that leaves nothing to wait for."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def is_completed(self) -> bool:
        return True


class AllOf(Finished):
    def __init__(self, tasks: Iterable[Any]) -> None:
        self._tasks = list(tasks)

    def wait(self, timeout: object = None) -> bool:
        for task in self._tasks:
            task.wait()
        return True


class Queued(Finished):
    """The task of a collective whose last kernel is now in the current stream."""

    def __init__(self) -> None:
        self._event = paddle.device.current_stream().record_event()

    def wait(self, timeout: object = None) -> bool:
        """Make the current stream wait, and not the host."""
        paddle.device.current_stream().wait_event(self._event)
        return True

    def synchronize(self) -> None:
        self._event.synchronize()

    def is_completed(self) -> bool:
        return bool(self._event.query())


class TimedTask:
    """A task of Paddle's, each of whose waits runs in a `timed()` block."""

    def __init__(self, task: Any, timed: Callable[[], AbstractContextManager[None]]) -> None:
        self._task, self._timed = task, timed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        with self._timed():
            return self._task.wait(*args, **kwargs)

    def synchronize(self) -> None:
        with self._timed():
            self._task.synchronize()


def task_for(result: Tensor, sync_op: bool) -> Finished:
    is_queued = not sync_op and not result.place.is_cpu_place() and has_streams()
    return Queued() if is_queued else Finished()
