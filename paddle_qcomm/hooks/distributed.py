"""Temporary replacements for functions of `paddle.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..collectives.calls import stateless_config
from ..collectives.exact import sendable
from ..collectives.public import all_reduce
from ..collectives.same_setup import compare
from ..collectives.transport import Transport
from ..config import ConfigLike
from ..paddle_compat import tensors
from .swap import swapped, wrapped

SMALL = 1024
"""Tensors of fewer values are losses, norms or flags, which `patch` keeps exact."""


@contextmanager
def patch(config: ConfigLike = "int8") -> Iterator[None]:
    """Make `paddle.distributed.all_reduce` quantize, until the block ends in any way.

    Code that imported the function by name keeps the stock one, as does `paddle.DataParallel`.

    Args:
        config: A codec's name, or any other form of a config.

    Returns:
        A context manager, which all ranks must enter at the same point.

    Raises:
        ValueError: If the config is bad, or at a group's first call if its ranks' configs differ.

    Example:
        >>> with qcomm.patch("int8"):
        ...     train()
    """
    settings = stateless_config(config)
    compared: set[Any] = set()

    def patched(
        tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, sync_op: bool = True
    ) -> Any:
        transport = Transport.of(group)
        if transport and transport.group not in compared:
            compare(settings, transport)
            compared.add(transport.group)
        codec: ConfigLike = "none" if tensors.count_of(tensor) < SMALL else settings
        return all_reduce(tensor, op, group, sync_op, codec=codec)

    with swapped(dist, "all_reduce", patched):
        yield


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
