"""Replacements for functions of `paddle.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..collectives.calls import Request, stateless_config
from ..collectives.public import run_all_reduce
from ..comm.attendance import check_signatures, sign_in
from ..comm.exact import sendable
from ..config import ConfigLike
from ..paddle_compat import tensors
from .swap import swapped, wrap_for_good, wrapped

SMALL = 1024
"""The size below which `patch` keeps a tensor exact, as it is a loss, a norm or a flag."""


@contextmanager
def patch(config: ConfigLike = "int8") -> Iterator[None]:
    """Make `paddle.distributed.all_reduce` quantize, until the block ends in any way.

    Code that imported the function by name keeps the stock one, as does `paddle.DataParallel`.

    Args:
        config: A codec's name, or any other form of a config.

    Returns:
        A context manager, which all ranks must enter at the same point.

    Raises:
        ValueError: If the config is bad, or at a call in which the ranks' configs differ.

    Example:
        >>> with qcomm.patch("int8"):
        ...     train()
    """
    settings = stateless_config(config)

    def patched(
        tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, sync_op: bool = True
    ) -> Any:
        codec: ConfigLike = "none" if tensors.count_of(tensor) < SMALL else settings
        request = Request("all_reduce", tensor, op, group, codec, block=settings)
        return run_all_reduce(request, tensor, op, sync_op)

    with swapped(dist, "all_reduce", patched):
        yield


def require_qcomm_on_all_ranks(activations: Callable[[], str]) -> None:
    """Makes `init_parallel_env` raise from now on if a rank has not called this.

    `activations` is then called on each rank, and must return the same.
    """

    def join_store(stock: Callable[[], Any]) -> Any:
        if dist.get_rank():
            sign_in()
        store = stock()
        if not dist.get_rank():  # Its store did not exist before.
            sign_in()
        return store

    def make_group(stock: Callable[..., Any], backend: str, *args: Any, **kwargs: Any) -> Any:
        group = stock(backend, *args, **kwargs)
        check_signatures(backend == "gloo", activations())
        return group

    wrap_for_good(paddle.base.core, "create_or_get_global_tcp_store", join_store)
    wrap_for_good(dist.parallel, "_new_process_group_impl", make_group)


@contextmanager
def bools_sent_as_int32() -> Iterator[None]:
    """Keep bool flags and buffers away from the CCL. All other calls stay as they are."""
    with wrapped(dist, "all_reduce", _without_bool), wrapped(dist, "broadcast", _without_bool):
        yield


def _without_bool(collective: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype != paddle.bool:
        return collective(tensor, *args, **kwargs)
    with tensors.plain_ops(), sendable(tensor) as wide:
        task = collective(wide, *args, **kwargs)
        if task is not None:
            task.wait()
    return task
