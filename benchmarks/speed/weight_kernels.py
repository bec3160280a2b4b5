"""Speed of the lossless weight kernels on one core, against a copy of the same weights."""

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

TARGETS = {1e-6: None, 1e-5: 0.7, 3e-4: 0.4}
"""For each learning rate, the share of a copy's speed that encode and decode should reach.
The last two change a tenth and three-quarters of the weights."""
KERNELS = "Checksum", "Measure", "Encode", "Decode"


def upper_bits(weights: np.ndarray) -> np.ndarray:
    """A new array of each weight's upper 16 bits."""
    return weights.view(np.uint16).reshape(len(weights), -1)[:, -1].copy()


def old_and_new(rate: float, nbytes: int, is_fp32: bool) -> list[np.ndarray]:
    count = nbytes // (4 if is_fp32 else 2)
    noise = np.random.default_rng(0).standard_normal((2, count), np.float32)
    # AdamW moves a weight by about 0.4 of the learning rate.
    masters = [0.02 * noise[0], 0.02 * noise[0] + 0.4 * rate * noise[1]]
    if is_fp32:
        return masters
    return [master.astype(ml_dtypes.bfloat16).view(np.uint16) for master in masters]


def measure(old: np.ndarray, new: np.ndarray, target: float | None, repeats: int) -> list[str]:
    owner, copied, upper = tensors.from_numpy(new), old.copy(), upper_bits(old)
    copy_seconds, shares = [], defaultdict(list)

    def timed(name: str, work: Callable[..., Any], *args: Any) -> Any:
        # Each run has a copy of its own just before it, since the memory's speed drifts.
        start = time.perf_counter()
        np.copyto(copied, new)
        middle = time.perf_counter()
        result = work(*args)
        shares[name].append((middle - start) / (time.perf_counter() - middle))
        copy_seconds.append(middle - start)
        return result

    for _ in range(repeats):
        received = old.copy()
        copy, receiver = tensors.from_numpy(upper.copy()), tensors.from_numpy(received)
        timed("Checksum", changes.checksums, [receiver])
        sizes = timed("Measure", changes.measure, [owner], [copy]).numpy()
        payload = tensors.zeros(changes.payload_bytes(sizes), paddle.uint8, owner)
        layout = np.cumsum([0, *sizes], dtype=np.int64)
        timed("Encode", changes.encode, [owner], [copy], [layout], [payload])
        timed("Decode", changes.decode, [receiver], [payload])
        if not np.array_equal(received, new):
            raise SystemExit("The weights arrived wrong.")
    speeds = {name: median(shares[name]) for name in KERNELS}
    slowest = min(speeds["Encode"], speeds["Decode"])
    return [
        f"{np.mean(upper != upper_bits(new)):.0%}",
        f"{8 * len(payload) / len(new):.2f}",
        f"{new.nbytes / median(copy_seconds) / 1e9:.1f}",
        *(f"{speed:.2f}x" for speed in speeds.values()),
        f"{target}x {'met' if slowest >= target else 'miss'}" if target else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--fp32", action="store_true", help="fp32 weights in place of bf16")
    options = parser.parse_args()
    paddle.set_device("cpu")
    title = f"Lossless {'fp32' if options.fp32 else 'bf16'} weights on one core, against a copy"
    table = Table("Rate", "Changed", "Bits", "Copy GB/s", *KERNELS, "Target", title=title, box=None)
    for rate, target in TARGETS.items():
        weights = old_and_new(rate, options.mib << 20, options.fp32)
        table.add_row(f"{rate:g}", *measure(weights[0], weights[1], target, options.repeats))
    Console().print(table)


if __name__ == "__main__":
    main()
