"""Times work that all ranks do together."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median

import paddle

from ..comm.flags import largest
from ..comm.transport import Transport


def seconds_for(
    work: Callable[[], object],
    transport: Transport | None,
    prepare: Callable[[], object] = lambda: None,
) -> float:
    """The slowest rank's median time, after one run to warm up."""
    times = []
    for _ in range(6):
        prepare()
        largest([0], transport)  # Ranks start together.
        start = time.perf_counter()
        work()
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
        times.append(time.perf_counter() - start)
    return largest([min(round(median(times[1:]) * 1e6) + 1, 2**31 - 1)], transport)[0] / 1e6
