"""Times Paddle's own all-reduce on a group, to estimate what a stock sync would take."""

from __future__ import annotations

import time

import paddle
from paddle.distributed import ReduceOp

from .flags import largest
from .transport import Transport, ring_bytes

_FEWEST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20
_LONG_ENOUGH = 0.1
"""Seconds, against which latency and a link's burst allowance no longer count."""


def seconds_per_byte(transport: Transport, step_bytes: int) -> float:
    """For each byte that a rank sends. It tries at most a step's bytes, once for a group."""
    if transport.size < 2 or not step_bytes:
        return 0.0
    most, known = min(step_bytes, _MOST_BYTES), transport.agreed.link_speeds
    if most not in known:
        nbytes = min(most, _FEWEST_BYTES)
        while (seconds := _seconds_for(nbytes, transport)) < _LONG_ENOUGH and nbytes < most:
            nbytes = min(most, 4 * nbytes)
        seconds = min(seconds, _seconds_for(nbytes, transport))
        known[most] = seconds / ring_bytes(nbytes, transport.size)
    return known[most]


def _seconds_for(nbytes: int, transport: Transport) -> float:
    """The slowest rank's."""
    values = paddle.zeros([nbytes // 4], "float32")
    largest([0], transport)  # Ranks start together.
    start = time.perf_counter()
    transport.all_reduce(values, ReduceOp.SUM)
    if not transport.blocks:
        paddle.device.synchronize()
    return largest([round((time.perf_counter() - start) * 1e6) + 1], transport)[0] / 1e6
