"""What a job needs on each rank: its place, seeded data, and the bytes that it has sent."""

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import paddle.distributed as dist

RANK, WORLD = dist.get_rank(), dist.get_world_size()
ON_DEVICE = "TESTDEV_TRACE" in os.environ
OLD_PADDLE = paddle.__version__.startswith("2.")

TOKENS = 32
_WINDOWS = np.frombuffer("".join(topics.values()).encode()[: 512 * (TOKENS + 1)], np.uint8)
SAMPLES = [
    {"input_ids": window[:-1], "labels": window[1:]}
    for window in _WINDOWS.astype(np.int64).reshape(-1, TOKENS + 1)
]


def draws(rank, shape, seed=0):
    return np.random.default_rng([seed, rank]).standard_normal(shape).astype(np.float32)


def digest(*tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def gather(value):
    if WORLD == 1:
        return [value]
    values = []
    dist.all_gather_object(values, value)
    return values


_calls, _bytes_read = [], 0


def trace():
    """(call, dtype, bytes) of all that this rank has asked of the test device."""
    global _bytes_read
    with Path(os.environ["TESTDEV_TRACE"], f"trace.{RANK}").open("a+") as file:
        file.seek(_bytes_read)
        rows = map(str.split, file.read().splitlines())
        _calls.extend((call, dtype, int(size)) for call, dtype, size in rows)
        _bytes_read = file.tell()
    return _calls


@contextmanager
def traced():
    start, calls = len(trace()), []
    yield calls
    calls += trace()[start:]


def wire_bytes():
    """What all ranks have sent so far, by the test device's trace or the loopback interface."""
    if ON_DEVICE:
        return sum(gather(sum(size for _, dtype, size in trace() if dtype != "-")))
    dist.barrier()
    (line,) = [row for row in Path("/proc/net/dev").read_text().splitlines() if " lo:" in row]
    dist.barrier()
    return gather(int(line.split(":")[1].split()[8]))[0]
