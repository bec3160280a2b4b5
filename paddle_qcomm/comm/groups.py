"""Process groups of our own, made without the ranks outside a parent group."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist

from ..paddle_compat.process_groups import job_store, new_group, tcp_store
from .flags import gather_json
from .network import host_id, store_address
from .store import Store
from .transport import Transport

_FIRST_ID = 1 << 20  # Far above the ids that Paddle counts up for `new_group`.
_made = 0


def ranks_by_host(transport: Transport) -> list[list[int]]:
    """The group's ranks on each host. At its first call, all its ranks must take part."""
    if not transport.agreed.ranks_by_host:
        hosts: dict[str, list[int]] = {}
        for rank, host in enumerate(gather_json(host_id(), transport)):
            hosts.setdefault(host, []).append(rank)
        transport.agreed.ranks_by_host = list(hosts.values())
    return transport.agreed.ranks_by_host


def describe_ranks(transport: Transport) -> str:
    """Words for what `ranks_by_host` has found. It calls no other rank."""
    sizes = [len(ranks) for ranks in transport.agreed.ranks_by_host]
    if len(sizes) == 1:
        return f"{transport.size} ranks on 1 host"
    each = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else sizes[0]
    return f"{transport.size} ranks on {len(sizes)} hosts ({each} on each)"


def open_store() -> tuple[Any, tuple[str, int] | None]:
    """A store on a free port, and its endpoint. Neither if this rank has no address to offer.

    It listens before the others know of it, since one that comes early sleeps for 3 s.
    """
    if (address := store_address()) is None:
        return None, None
    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    return tcp_store(address, port, True), (address, port)


def subgroup(parent: Transport, members: Sequence[int], inline: bool = False) -> Transport | None:
    """Make a group of `members`, or None of a lone rank. All of `parent` call it, with their own.

    `dist.new_group` would need all ranks of the job, and hangs on Gloo, whose groups read each
    other's keys unless each has a store of its own.
    """
    global _made
    is_gloo = parent.backend == "gloo"
    is_first = len(members) > 1 and members[0] == parent.rank
    store, endpoint = open_store() if is_gloo and is_first else (job_store(), None)
    offers = gather_json([_made, endpoint], parent)
    _made = max(made for made, _ in offers) + 1
    if len(members) < 2:
        return None
    rank, ranks = members.index(parent.rank), [parent.group.ranks[member] for member in members]
    number = _FIRST_ID + _made * dist.get_world_size() + ranks[0]
    if is_gloo:
        if (endpoint := offers[members[0]][1]) is None:
            raise RuntimeError(
                f"qcomm finds no address at which other ranks can reach rank {ranks[0]}. Set "
                "GLOO_SOCKET_IFNAME there to an interface that has an IPv4 address."
            )
        store = store if is_first else tcp_store(endpoint[0], endpoint[1], False)
    made = Transport(new_group(parent.backend, store, rank, ranks, number))
    made.is_inline = made.agreed.is_inline = inline or parent.is_inline
    made.agreed.store = Store(ranks[0], lambda: store) if is_gloo else None
    gather_json(None, made)  # A CCL connects at its first call, which blocks the host.
    return made
