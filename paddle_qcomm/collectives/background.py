"""Collectives that run in order, while the caller goes on computing."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.base import FlatCodec, FusedCodec
from ..codecs.catalog import get_codec
from ..comm.flags import by_rank, gather_json, largest
from ..comm.groups import subgroup
from ..comm.transport import Transport
from ..paddle_compat import tensors
from ..paddle_compat.streams import has_streams, why_streams_share_memory

Work = Callable[[], object]

_abandoned: list[object] = []
"""Work that was never joined. A stream may still write to its tensors."""


def why_no_background(transport: Transport, codecs: Sequence[FlatCodec], device_of: Tensor) -> str:
    """Why the group cannot have a `Background`. Empty if it can. All its ranks must call it.

    Paddle's flags may differ between hosts, and then one rank's reason holds for all.
    """
    own = _why_not_here(transport, codecs, device_of)
    digest = zlib.crc32(own.encode()) >> 1
    most, minus_least = largest([digest, -digest], transport)
    if most == -minus_least:
        return own
    return by_rank(gather_json(own, transport), transport.group.ranks)


def _why_not_here(transport: Transport, codecs: Sequence[FlatCodec], device_of: Tensor) -> str:
    if transport.blocks:
        return "" if tensors.has_views() else "FLAGS_use_stride_kernel is off"
    if not has_streams():
        return "an XPU's collectives share its compute stream"
    for codec in codecs or [get_codec("none")]:
        if codec.survey:
            return f"{codec.name} waits for the device in each bucket"
        # cuBLAS and Eigen stay on the default stream, whatever the current one is.
        if not (isinstance(codec, FusedCodec) and codec.has_kernels(device_of)):
            return f"{codec.name} runs on Paddle ops, which may ignore a second stream"
    return why_streams_share_memory()


class Background:
    """Runs collectives on a group of its own, so the caller's can come in any order with them.

    Gloo's calls block, and run on a thread. A device's run on a second stream. Paddle's current
    stream is the same for all threads, so a thread would not help there.
    """

    def __init__(self, parent: Transport) -> None:
        # Groups cannot be destroyed, so a closed one serves the next that asks.
        made, self._taken = parent.agreed.background_groups, parent.agreed.busy_background_groups
        (self._number,) = largest([max(self._taken, default=0) + 1], parent)
        if self._number not in made:
            made[self._number] = subgroup(parent, range(parent.size), not parent.blocks) or parent
        self._taken.add(self._number)
        self.transport: Transport = made[self._number]
        self.transport.shares_cores = parent.blocks
        self._stream: Any = None if parent.blocks else paddle.device.Stream()
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._unjoined: list[object] = []

    def submit(self, work: Work) -> None:
        """Queue the work, and keep what it refers to alive until `join`. It never waits or raises.

        Beside our kernels, it may use only Paddle ops that keep to the current stream: full, cast,
        concat, scale, sum, and arithmetic between two tensors.
        """
        self._unjoined.append(work)
        if self._stream is not None:
            self._stream.wait_stream(paddle.device.current_stream())
            with paddle.device.stream_guard(self._stream), tensors.plain_ops():
                self._run(work)
            return
        if self._thread is None:
            # A daemon, so that a rank that fails can exit while the thread waits for a peer.
            self._thread = threading.Thread(target=self._serve, name="qcomm", daemon=True)
            self._thread.start()
        self._queue.put(work)

    def join(self) -> None:
        if self._stream is not None:
            paddle.device.current_stream().wait_stream(self._stream)
        elif self._thread is not None:
            self._queue.put(None)
            self._thread.join()
            self._thread = None
        if self._failure:
            raise self._failure
        self._unjoined.clear()

    def start_largest(self, number: int) -> Callable[[], int]:
        """Start a maximum over the ranks, in turn with the other work. Only reading it waits."""
        result = tensors.one_int32(number)
        self.submit(lambda: self.transport.all_reduce(result, ReduceOp.MAX))

        def read() -> int:
            self.join()
            return int(tensors.to_host(result)[0])

        return read

    def close(self) -> None:
        if self._unjoined:  # Ranks may have come to different points, so the group is lost.
            _abandoned.extend(self._unjoined if self._stream is not None else ())
            self._queue.put(None)
        else:
            self._taken.discard(self._number)

    def _serve(self) -> None:
        with paddle.no_grad():  # Each thread has its own mode, and its own auto-cast.
            while work := self._queue.get():
                self._run(work)

    def _run(self, work: Work) -> None:
        if self._failure is None:
            try:
                work()
            except Exception as error:
                self._failure = error
