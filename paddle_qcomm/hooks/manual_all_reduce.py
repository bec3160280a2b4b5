"""Keeps our parameters out of the all-reduce that Trainers and hybrid optimizers call by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from paddle import Tensor
from paddle.distributed.fleet.utils import hybrid_parallel_util

from ..collectives.transport import ranks_of
from .swap import wrapped


def redirect_data_all_reduce(
    group: Any, ours: Iterable[Tensor], instead: Callable[[], None]
) -> AbstractContextManager[None]:
    """Trainers all-reduce by hand with recompute, master gradients, experts or hybrid parallel.

    Their helper is a closure, but every path ends in this function.
    """
    name = "fused_allreduce_gradients_with_group"
    our_ids, our_ranks = set(map(id, ours)), ranks_of(group)

    def all_but_ours(
        stock: Any, parameter_list: Any, group: Any, *args: Any, **kwargs: Any
    ) -> None:
        if ranks_of(group) == our_ranks:
            instead()
            if getattr(hybrid_parallel_util, name) is not stock:  # `instead` may have ended this.
                parameter_list = [tensor for tensor in parameter_list if id(tensor) not in our_ids]
        if parameter_list:  # Paddle 2.6 fails on an empty list.
            stock(parameter_list, group, *args, **kwargs)

    return wrapped(hybrid_parallel_util, name, all_but_ours)
