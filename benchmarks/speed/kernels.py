"""Speed of each codec on one core, against a copy of the same fp32 values in the same run."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import paddle
from rich.console import Console
from rich.table import Table

import paddle_qcomm as qcomm
from paddle_qcomm.codecs.base import FusedCodec
from paddle_qcomm.codecs.pieces import TileRange
from paddle_qcomm.config.names import BUILT_IN
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.tasks import Call


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=BUILT_IN)
    parser.add_argument("--mib", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=25)
    options = parser.parse_args()
    paddle.set_device("cpu")
    values = np.random.default_rng(0).standard_normal(options.mib << 18, np.float32)
    tensor, target, copy = paddle.to_tensor(values), paddle.to_tensor(values), np.empty_like(values)
    columns = "Codec", "Encode", "Decode", "Encode in place", "Decode in place"
    table = Table(*columns, title="GB/s of fp32 on one core, and against a copy")
    for name in options.codecs:
        codec = qcomm.get_codec(name)
        payload = codec.encode(tensor)
        passes = [partial(codec.encode, tensor), partial(codec.decode, payload, copy.shape)]
        if isinstance(codec, FusedCodec):
            # Like the copy and the sync, these write to memory that exists.
            for kernel, place in ("encode", tensor), ("decode", target):
                task = TileRange.whole(values.size).task(place, payload.data_ptr())
                passes.append(partial(run_on_cpu, Call(kernel, codec.tile_format), [task]))
        baseline = seconds(partial(np.copyto, copy, values), options.repeats)
        times = [seconds(work, options.repeats) for work in passes]
        cells = [f"{values.nbytes / one / 1e9:.1f} ({baseline / one:.2f}x)" for one in times]
        table.add_row(name, *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
