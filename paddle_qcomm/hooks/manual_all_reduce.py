"""Keeps our parameters out of the all-reduce that loops and hybrid optimizers call by hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from paddle import Tensor
from paddle.distributed.fleet.utils import hybrid_parallel_util

from ..comm.transport import ranks_of
from ..paddle_compat.topology import Topology
from .swap import SharedHook, wrapped


def _all_but_ours(
    stock: Any, parameter_list: Any, group: Any, bucket_size: int = 1 << 27, scale: Any = None
) -> None:
    left, ranks = list(parameter_list), len(ranks_of(group))
    # Strategies average, and add up only the ranks that share a sequence.
    is_usual = scale is None or math.isclose(float(scale) * ranks, Topology.current().sep)
    for listener in MANUAL_ALL_REDUCE.listeners[::-1] if is_usual else []:
        left = listener(left, group) if left else left
    if left:  # Paddle 2.6 fails on an empty list.
        stock(left, group, bucket_size, scale)


MANUAL_ALL_REDUCE = SharedHook(
    lambda: wrapped(hybrid_parallel_util, "fused_allreduce_gradients_with_group", _all_but_ours)
)
"""The hook on the function in which every manual all-reduce ends. A listener takes the parameters
and the group, and returns those that it has not synced. The latest listener is asked first."""


def redirect_data_all_reduce(
    group: Any, ours: Iterable[Tensor], instead: Callable[[], None]
) -> AbstractContextManager[None]:
    """Calls `instead` in place of each manual all-reduce of `ours` over the group."""
    # Trainers all-reduce by hand with recompute, master gradients, experts or hybrid parallel.
    our_ids, our_ranks = set(map(id, ours)), ranks_of(group)

    def take_ours(weights: Sequence[Tensor], group: Any) -> Sequence[Tensor]:
        others = [weight for weight in weights if id(weight) not in our_ids]
        if ranks_of(group) != our_ranks or len(others) == len(weights):
            return weights
        instead()
        return others if take_ours in MANUAL_ALL_REDUCE.listeners else weights  # It may have ended.

    return MANUAL_ALL_REDUCE.listening(take_ours)
