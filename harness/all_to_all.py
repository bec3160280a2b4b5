"""An all-to-all for two ranks on Gloo, which has none. It fills a link in both directions."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_qcomm.comm.tasks import Finished
from paddle_qcomm.hooks import swap


def give_gloo_an_all_to_all() -> None:
    """Both ranks call it. It goes below any hook that the process group's class has by then."""
    rank, peer, sending = dist.get_rank(), _connect(), ThreadPoolExecutor(2)

    def all_to_all_single(
        group: Any,
        out: Tensor,
        given: Tensor,
        received: Sequence[int],
        sent: Sequence[int],
        sync_op: bool,
    ) -> Finished:
        outgoing, incoming = _shards(given, sent), _shards(out, received)
        is_sent, rest = sending.submit(peer.sendall, outgoing[1 - rank]), incoming[1 - rank]
        is_copied = sending.submit(
            np.copyto, np.asarray(incoming[rank]), np.asarray(outgoing[rank])
        )
        while len(rest):
            rest = rest[peer.recv_into(rest, flags=socket.MSG_WAITALL) or _peer_has_left() :]
        is_sent.result()
        is_copied.result()
        return Finished()

    kind = paddle.base.core.ProcessGroup
    if patches := swap._PATCHES.get((id(kind), "all_to_all_single")):
        patches[0].below = all_to_all_single
    else:
        kind.all_to_all_single = all_to_all_single


def _connect() -> socket.socket:
    with socket.create_server((os.environ["POD_IP"], 0)) as server:
        addresses: list[tuple[str, int]] = []
        dist.all_gather_object(addresses, server.getsockname())
        peer = socket.create_connection(addresses[0]) if dist.get_rank() else server.accept()[0]
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peer


def _shards(tensor: Tensor, rows: Sequence[int]) -> tuple[memoryview, memoryview]:
    nbytes = int(tensor.size) * tensor.element_size()
    whole = memoryview((ctypes.c_char * nbytes).from_address(tensor.data_ptr() if nbytes else 1))
    middle = nbytes * rows[0] // sum(rows) if sum(rows) else nbytes // 2
    return whole.cast("B")[:middle], whole.cast("B")[middle:]


def _peer_has_left() -> int:
    raise ConnectionError("the other rank has left")
