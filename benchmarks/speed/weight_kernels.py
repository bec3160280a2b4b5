"""Speed of the lossless weight kernels on one core, against a copy of the same bf16 weights."""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from rich.console import Console
from rich.table import Table

from paddle_qcomm.codecs.formats import changes
from paddle_qcomm.paddle_compat import tensors


def measure(rate: float, count: int, repeats: int) -> list[str]:
    noise = np.random.default_rng(0).standard_normal((2, count), np.float32)
    # AdamW moves a weight by about 0.4 of the learning rate.
    masters = 0.02 * noise[0], 0.02 * noise[0] + 0.4 * rate * noise[1]
    old, new = (master.astype(ml_dtypes.bfloat16).view(np.uint16) for master in masters)
    owner, target, times = tensors.from_numpy(new), old.copy(), defaultdict(list)

    def timed(name: str, work: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = work(*args)
        times[name].append(time.perf_counter() - start)
        return result

    for _ in range(repeats):
        copy, receiver = tensors.from_numpy(old.copy()), tensors.from_numpy(old.copy())
        timed("copy", np.copyto, target, new)
        timed("checksum", changes.checksums, [receiver])
        sizes = timed("measure", changes.measure, [owner], [copy]).numpy()
        payload = tensors.zeros(changes.payload_bytes(sizes), paddle.uint8, owner)
        layout = np.cumsum([0, *sizes], dtype=np.int64)
        timed("encode", changes.encode, [owner], [copy], [layout], [payload])
        timed("decode", changes.decode, [receiver], [payload])
    baseline = median(times.pop("copy"))
    facts = [f"{rate:g}", f"{np.mean(old != new):.0%}", f"{8 * len(payload) / count:.2f}"]
    speeds = [f"{baseline / median(seconds):.2f}x" for seconds in times.values()]
    return [*facts, f"{new.nbytes / baseline / 1e9:.1f}", *speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    paddle.set_device("cpu")
    columns = "Rate", "Changed", "Bits", "Copy GB/s", "Checksum", "Measure", "Encode", "Decode"
    table = Table(*columns, title="Lossless weights on one core, against a copy")
    for rate in (1e-6, 1e-5, 3e-4):
        table.add_row(*measure(rate, options.mib << 19, options.repeats))
    Console().print(table)


if __name__ == "__main__":
    main()
