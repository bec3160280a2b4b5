"""Collectives that run in order, while the caller goes on computing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import paddle

from ..codecs import tensors
from .flags import largest
from .groups import subgroup
from .transport import Transport

Work = Callable[[], object]


def why_no_background(transport: Transport) -> str:
    if transport.backend == "bkcl":
        return "an XPU's collectives share its compute stream"
    if transport.blocks and not tensors.has_views():
        return "FLAGS_use_stride_kernel is off"
    return ""


class Background:
    """Has a process group of its own, so the caller's collectives can come in any order with it.

    Gloo's calls block, and run on a thread. A device's run on a second stream. Paddle's current
    stream is the same for all threads, so a thread would not help there.
    """

    def __init__(self, parent: Transport) -> None:
        # Groups cannot be destroyed, so a closed one serves the next that asks.
        made, self._taken = parent.agreed.setdefault("background", ({}, set()))
        (self._number,) = largest([max(self._taken, default=0) + 1], parent)
        if self._number not in made:
            made[self._number] = subgroup(parent, range(parent.size), inline=not parent.blocks)
        self._taken.add(self._number)
        self.transport: Transport = made[self._number]
        self.transport.shares_cores = parent.blocks
        self._stream: Any = None if parent.blocks else paddle.device.Stream()
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._is_busy = False

    def submit(self, work: Work) -> None:
        """Never waits or raises. The caller keeps the tensors that `work` uses until `join`."""
        self._is_busy = True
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
        self._is_busy = False

    def close(self) -> None:
        if self._is_busy:  # Ranks may have come to different points, so the group is lost.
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
