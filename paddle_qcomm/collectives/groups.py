"""Process groups of our own, made without the ranks outside a parent group."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

import paddle
import paddle.distributed as dist
from paddle.distributed import collective
from paddle.distributed.communication.group import Group

from ..versions import require
from .flags import gather_json
from .transport import Transport

_FIRST_ID = 1 << 20
"""Far above the ids that Paddle counts up for `new_group`."""
_made = 0


def own_address() -> str:
    """Of this rank's endpoint. Host names can repeat across containers."""
    return os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]


def ranks_by_host(transport: Transport) -> list[list[int]]:
    hosts: dict[str, list[int]] = {}
    for rank, address in enumerate(gather_json(own_address(), transport)):
        hosts.setdefault(address, []).append(rank)
    return list(hosts.values())


def subgroup(parent: Transport, members: Sequence[int], inline: bool = False) -> Transport | None:
    """Every rank of `parent` calls it, with the ranks of its own new group. None for a lone rank.

    `dist.new_group` would need all ranks of the job, and hangs on Gloo, whose groups read each
    other's keys unless each has a store of its own.
    """
    global _made
    require(collective, "_new_process_group_impl", "_default_store")
    is_gloo = parent.backend == "gloo"
    with socket.socket() as reserved:
        if is_gloo:
            reserved.bind(("", 0))
        offers = gather_json([_made, own_address(), reserved.getsockname()[1]], parent)
    _made = max(made for made, _, _ in offers) + 1
    if len(members) < 2:
        return None
    rank, ranks = members.index(parent.rank), [parent.group.ranks[one] for one in members]
    number, store = _FIRST_ID + _made * dist.get_world_size() + ranks[0], collective._default_store
    if is_gloo:
        _, address, port = offers[members[0]]
        store = paddle.base.core.TCPStore(address, port, rank == 0, len(ranks))
    name = f"qcomm{number}"
    process_group = collective._new_process_group_impl(
        parent.backend, store, rank, len(ranks), name, None, number
    )
    made = Transport(Group(rank, number, ranks, pg=process_group, name=name))
    made.is_inline = made.agreed["inline"] = inline or parent.is_inline
    gather_json(None, made)  # A CCL connects at its first call, which blocks the host.
    return made
