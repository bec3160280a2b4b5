"""Tells of each collective that the process starts, and of each wait for the whole device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from ...paddle_compat.collective_calls import collective_methods, group_of
from ..optimizers import preceded_by
from ..swap import SharedHook


@contextmanager
def _install() -> Iterator[None]:
    core = paddle.base.core
    with ExitStack() as stack:
        for name in collective_methods():
            stack.enter_context(preceded_by(core.ProcessGroup, name, _notice_collective))
        stack.enter_context(preceded_by(core.EagerReducer, "prepare_for_backward", _notice_reducer))
        for module in (paddle.device, paddle.device.cuda):
            stack.enter_context(preceded_by(module, "synchronize", _notice_wait))
        yield


OTHER_CALLS = SharedHook(_install)
"""Calls each listener's `before_collective(process_group)`, `before_device_wait()`, and
`before_stock_reducer()` for Paddle's reducer, whose collectives never pass through Python."""


def ranks_in(process_group: Any) -> set[int] | None:
    """The global ranks of a process group. None for one that `new_group` has not made."""
    group = group_of(process_group)
    return None if group is None else set(group.ranks)


def _notice_collective(process_group: Any, *args: Any, **kwargs: Any) -> None:
    for listener in OTHER_CALLS.listeners:
        listener.before_collective(process_group)


def _notice_reducer(*args: Any, **kwargs: Any) -> None:
    for listener in OTHER_CALLS.listeners:
        listener.before_stock_reducer()


def _notice_wait(*args: Any, **kwargs: Any) -> None:
    for listener in OTHER_CALLS.listeners:
        listener.before_device_wait()
