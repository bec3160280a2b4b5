"""Paddle's own optimizer for sharding stage 1, over one group and without `fleet.init`.

`fleet.init` makes many groups, which can hang on Gloo.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from paddle.distributed import fleet

from ...paddle_compat.versions import paddle_module

_MODULE = "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer"


@contextmanager
def stage_1_over(group: Any, optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the sharded optimizer, and the groups that its `reduce_gradients` takes."""
    groups = SimpleNamespace(
        get_sharding_parallel_group=lambda: group,
        get_sharding_parallel_rank=lambda: group.rank,
        get_sharding_parallel_world_size=lambda: group.nranks,
        **{f"get_{kind}_parallel_world_size": lambda: 1 for kind in ("data", "model", "pipe")},
    )
    before = vars(fleet.fleet)
    settings = {"_hcg": groups, "_user_defined_strategy": fleet.DistributedStrategy()}
    fleet.fleet.__dict__ = before | settings
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "nccl reduce_avg")  # Paddle then sums and divides.
            sharded = paddle_module(_MODULE).DygraphShardingOptimizer(optimizer, groups)
        yield sharded, groups
    finally:
        fleet.fleet.__dict__ = before
