"""The one hook on all places that send activations."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist

from ...paddle_compat.activation_sites import PIPELINE_MODULES
from ..optimizers import preceded_by
from ..swap import SharedHook, wrapped
from .calls import METHODS
from .collectives import batch_of_sends, collective
from .pipeline import send_and_receive


@contextmanager
def _install() -> Iterator[None]:
    with ExitStack() as stack:

        def take_over(owner: object, name: str, stand_in: Callable[..., Any]) -> None:
            stack.enter_context(wrapped(owner, name, partial(_by_newest, stand_in)))

        for method in METHODS:
            stand_in = partial(_on_process_group, method)
            stack.enter_context(wrapped(paddle.base.core.ProcessGroup, method, stand_in))
        take_over(dist, "batch_isend_irecv", batch_of_sends)
        for module in filter(None, map(sys.modules.get, PIPELINE_MODULES)):
            take_over(module, "_p2p_helper", send_and_receive)
        # Ring attention never waits for its tasks, only for the device.
        stack.enter_context(preceded_by(paddle.device, "synchronize", _finish_started))
        yield


ACTIVATIONS = SharedHook(_install)
"""Hands each exchange to the newest listener, a `Sender`."""


def _on_process_group(
    method: str, stock: Callable[..., Any], process_group: Any, *args: Any, **kwargs: Any
) -> Any:
    if args and getattr(args[0], "dtype", None) == paddle.uint8:  # Our own payloads.
        return stock(process_group, *args, **kwargs)
    return collective(ACTIVATIONS.listeners[-1], method, stock, process_group, *args, **kwargs)


def _by_newest(stand_in: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stand_in(ACTIVATIONS.listeners[-1], *args, **kwargs)


def _finish_started(*args: Any, **kwargs: Any) -> None:
    for sender in ACTIVATIONS.listeners:
        sender.finish_started()
