"""The job's group and store, and groups that `dist.new_group` cannot make."""

from __future__ import annotations

from typing import Any

from paddle.distributed import collective
from paddle.distributed.communication.group import Group, _get_global_group

from .versions import require

global_group = _get_global_group


def job_store() -> Any:
    require(collective, "_default_store")
    return collective._default_store


def new_group(backend: str, store: Any, rank: int, ranks: list[int], number: int) -> Group:
    """Only its members call it. `rank` is this one's place among the global `ranks`."""
    require(collective, "_new_process_group_impl")
    name = f"qcomm{number}"
    made = collective._new_process_group_impl(backend, store, rank, len(ranks), name, None, number)
    return Group(rank, number, ranks, pg=made, name=name)
