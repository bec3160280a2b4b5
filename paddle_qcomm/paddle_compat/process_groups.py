"""The job's group and store, and groups that `dist.new_group` cannot make."""

from __future__ import annotations

import ctypes
import os
import socket
import sys
from functools import cache
from typing import Any

import paddle
from paddle.distributed import collective
from paddle.distributed.communication.group import Group, _get_global_group

from .versions import require

global_group = _get_global_group
JOINED_RANKS = "init/"
"""The key under which the job's store counts the ranks that Paddle has connected to it."""


def job_store() -> Any:
    require(collective, "_default_store")
    return _prepared(collective._default_store)


def job_store_endpoint() -> tuple[str, int]:
    """The address and port at which Paddle looks for the job's store."""
    endpoints = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    address, _, port = endpoints.split(",")[0].rpartition(":")
    return address, int(port)


@cache
def _prepared(store: Any) -> Any:
    _turn_off_nagle(job_store_endpoint()[1])
    return store


def tcp_store(address: str, port: int, is_server: bool) -> Any:
    """A further store client or server. It is none of the `JOINED_RANKS`, and waits for none."""
    store = paddle.base.core.TCPStore(address, port, is_server, 0)
    _turn_off_nagle(port)
    return store


def _turn_off_nagle(port: int) -> None:
    """Sets TCP_NODELAY on the sockets to a port, or a request's second piece would wait 40 ms.

    Paddle hides the socket. Python's wrapper around it could make it non-blocking.
    """
    libc, peer = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if libc.getpeername(descriptor, peer, ctypes.byref(ctypes.c_uint(len(peer)))) == 0:
            is_ip = int.from_bytes(peer.raw[:2], sys.byteorder) in (socket.AF_INET, socket.AF_INET6)
            if is_ip and int.from_bytes(peer.raw[2:4], "big") == port:
                on = ctypes.byref(ctypes.c_int(1))
                libc.setsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_NODELAY, on, 4)


def new_group(backend: str, store: Any, rank: int, ranks: list[int], number: int) -> Group:
    """Makes a group. Only its members call this. `rank` is their place in the global `ranks`."""
    require(collective, "_new_process_group_impl")
    name = f"qcomm{number}"
    made = collective._new_process_group_impl(backend, store, rank, len(ranks), name, None, number)
    return Group(rank, number, ranks, pg=made, name=name)
