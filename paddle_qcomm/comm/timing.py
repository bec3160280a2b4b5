"""Times work that all ranks do together, such as Paddle's own all-reduce on their link."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import median

import paddle
from paddle.distributed import ReduceOp

from ..paddle_compat.stopwatch import Stopwatch
from .flags import largest
from .transport import Transport, ring_bytes

_FIRST_SIZE, _MOST_BYTES = 1 << 20, 64 << 20
_LONG_ENOUGH = 0.1
"""The seconds against which latency and a link's burst allowance no longer count."""
_TIMED_SUMS, _LEAST_TIMED_BYTES = 8, 4 << 20


def seconds_for(
    work: Callable[[], object],
    transport: Transport | None,
    prepare: Callable[[], object] = lambda: None,
    runs: int = 6,
) -> float:
    """The slowest rank's median time. The first of several runs only warms up."""
    stopwatches = [Stopwatch(on_device=False) for _ in range(runs)]
    for stopwatch in stopwatches:
        prepare()
        largest([0], transport)  # Ranks start together.
        with stopwatch.running():
            work()
            if paddle.get_device() != "cpu":
                paddle.device.synchronize()
    return slowest([median(one.seconds() for one in stopwatches[1:] or stopwatches)], transport)[0]


def slowest(seconds: list[float], transport: Transport | None) -> list[float]:
    """The largest of each time over the ranks, in whole microseconds and at most 35 minutes."""
    micros = [math.ceil(min(own * 1e6, 2**31 - 1)) for own in seconds]
    return [most / 1e6 for most in largest(micros, transport)]


def grown_until_slow(
    seconds_of: Callable[[int], float], most: int, long_enough: float = _LONG_ENOUGH
) -> tuple[int, float]:
    """A size of work and its seconds. It grows to `most` only while fixed costs would count."""
    size = min(most, _FIRST_SIZE)
    while (seconds := seconds_of(size)) < long_enough and size < most:
        size = min(most, 4 * size)
    return size, seconds


def seconds_per_byte(transport: Transport, step_bytes: int) -> float:
    """What Paddle's all-reduce takes for each byte that a rank sends. It is timed only once."""

    def seconds_of(nbytes: int) -> float:
        values = paddle.zeros([nbytes // 4], "float32")
        return seconds_for(lambda: transport.all_reduce(values, ReduceOp.SUM), transport, runs=1)

    if transport.size < 2 or not step_bytes:
        return 0.0
    most, known = min(step_bytes, _MOST_BYTES), transport.agreed.link_speeds
    if most not in known:
        nbytes, seconds = grown_until_slow(seconds_of, most)
        known[most] = min(seconds, seconds_of(nbytes)) / ring_bytes(nbytes, transport.size)
    return known[most]


def note_sum(transport: Transport, nbytes: int, seconds: float) -> None:
    """Learn a Gloo group's speed from its first large sums. All its ranks call it alike.

    Each has sent `nbytes`. Kernels and late ranks add to the time, so no link seems too fast.
    """
    agreed = transport.agreed
    if transport.blocks and agreed.timed_sums < _TIMED_SUMS and nbytes >= _LEAST_TIMED_BYTES:
        agreed.timed_sums += 1
        gbit = int(8e-9 * nbytes / slowest([seconds], transport)[0])
        agreed.fastest_gbit = max(agreed.fastest_gbit, gbit)
