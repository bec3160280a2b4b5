"""Checks the CUDA kernels' variants, and times them against a copy. Needs NumPy and CuPy only."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

# So that a bare clone is enough.
sys.path.append(str(Path(__file__).parents[2]))
from harness.cuda import changes_checks
from harness.cuda.cupy_kernels import GpuBuffer, run_with_cupy, why_no_gpu
from harness.cuda.kernel_checks import differences
from paddle_qcomm.kernels.cuda.source import DEFAULT_VARIANT, FAST_FORMATS, variants_of
from paddle_qcomm.kernels.formats import BF16, CHANGES, CHANGES_TILE, FP32, TILE, TILE_BYTES
from paddle_qcomm.kernels.tasks import Call, Task

TARGET, BF16_TARGET = 0.5, 0.75
COLUMNS = "encode", "+feedback", "merge 4", "+feedback", "decode", "collect 3"
WEIGHT_KERNELS = "checksum", "measure", "encode", "decode"
WITH_ZEROS = "bf16, 1% zeros"
"""Has no target. It shows what a variant costs where its fast path gives up."""
HEAD_WIDTH = 2048
Work = Callable[[], object]


class Run:
    """Times kernels, prints their rows, and collects what the last lines report."""

    def __init__(self, nbytes: int, repeats: int, launches: int) -> None:
        import cupy

        self.repeats, self.launches = repeats, launches
        self.wrong: list[str] = []
        self.shares: dict[str, list[tuple[float, float]]] = defaultdict(list)
        source, target = (cupy.zeros(nbytes, cupy.uint8) for _ in range(2))
        self.copy = 2 * nbytes / self.seconds(partial(copy, target, source))

    def seconds(self, work: Work) -> float:
        import cupy

        times = []
        for _ in range(self.repeats):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            work()  # Keeps the device busy while the timed launches are queued.
            start.record()
            for _ in range(self.launches):
                work()
            end.record()
            end.synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end) / 1e3 / self.launches)
        return median(times)

    def row(self, title: str, group: str, speeds: list[float], targets: list[float]) -> None:
        shares = [(speed / self.copy, target) for speed, target in zip(speeds, targets)]
        self.shares[group] += [(share, target) for share, target in shares if target]
        cells = (f"{share:10.0%}{'!' if share < target else ' '}" for share, target in shares)
        print(f"{title:36}{''.join(cells)}", flush=True)

    def check(self, title: str, wrong: list[str]) -> None:
        self.wrong += [f"{title}: {case}" for case in wrong]
        print(f"{title}:", "WRONG BITS" if wrong else "the CPU's bits", flush=True)


def copy(target: Any, source: Any) -> None:
    target.data.copy_from_device_async(source.data, source.nbytes)


def to_bf16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def time_codec(run: Run, name: str, label: str, values: np.ndarray) -> None:
    """Counts reads and writes. Each variant must also end with the same bytes as the first."""
    import cupy

    size, tiles, original = values.itemsize, len(values) // TILE, cupy.asarray(values)
    rows = len(values) // HEAD_WIDTH if "head" in label else 1
    window = FP32 if size == 4 else BF16, rows, len(values) // rows, size, rows * size
    packed, kept = tiles * TILE_BYTES[name], tiles * TILE_BYTES["int8"]
    # Encoding comes first, since decoded values hold zeros, which would mark their tiles.
    calls = [
        (Call("encode", name), values.nbytes + packed),
        (Call("encode", name, True), values.nbytes + packed + 2 * kept),
        (Call("merge", name, False, 4, packed, 0.25), 5 * packed),
        (Call("merge", name, True, 4, packed, 0.25), 5 * packed + 2 * kept),
        (Call("decode", name), values.nbytes + packed),
        (Call("collect", name, False, 3, packed, 0.25), 2 * values.nbytes + 3 * packed),
    ]
    one_way = BF16_TARGET if label == "bf16" else TARGET
    targets = (
        [0.0] * 6 if label == WITH_ZEROS else [one_way, TARGET, TARGET, TARGET, one_way, TARGET]
    )
    first = None
    for variant in variants_of(name):
        buffers = [cupy.zeros(count, cupy.uint8) for count in (4 * packed, kept, packed)]
        buffers.append(original.copy())
        payload, residual, out, tensor = (buffer.data.ptr for buffer in buffers)
        tasks = [Task(tensor, *window, payload + at * packed, 0, residual, out) for at in range(4)]
        run_with_cupy(calls[0][0], tasks, variant)
        speeds = [
            moved / run.seconds(partial(run_with_cupy, call, tasks[:1], variant))
            for call, moved in calls
        ]
        group = variant if name in FAST_FORMATS else name
        run.row(f"{name:12}{label:16}{variant}", group, speeds, targets)
        first = first or buffers
        if not all(map(cupy.array_equal, first, buffers)):
            run.wrong.append(f"{name} {variant}: {label}, at full size")


def time_changes(run: Run, old: np.ndarray, new: np.ndarray) -> None:
    """A decode counts as reading and writing every weight, though it skips the unchanged."""
    import cupy

    original, owner, kept, receiver = (cupy.asarray(array) for array in (old, new, old, old))
    tiles = -(-len(old) // CHANGES_TILE)
    found = cupy.zeros(tiles, cupy.uint32)
    task = Task(owner.data.ptr, BF16, 1, len(old), 0, 0, 0, 0, kept.data.ptr, found.data.ptr)

    def work(kernel: str, **fields: int) -> Work:
        return partial(run_with_cupy, Call(kernel, CHANGES), [task._replace(**fields)])

    seconds = [run.seconds(work("checksum")), run.seconds(work("measure"))]
    starts = np.concatenate([[0], np.cumsum(found.get(), dtype=np.int64)])
    layout, payload = cupy.asarray(starts), cupy.zeros(4 * tiles + int(starts[-1]), cupy.uint8)
    encode = work("encode", payload=payload.data.ptr, layout=layout.data.ptr)
    decode = work("decode", payload=payload.data.ptr, address=receiver.data.ptr)

    def reset() -> None:
        """An encode updates the kept weights, and needs a payload of zeros."""
        copy(kept, original)
        payload.fill(0)

    def encode_anew() -> None:
        reset()
        encode()

    resetting = run.seconds(reset)
    seconds.append(run.seconds(encode_anew) - resetting)
    decode()
    label = f"{np.mean(old != new):.0%} of weights"
    if not cupy.array_equal(receiver, owner):
        run.wrong.append(f"{CHANGES}: {label}, at full size")
    seconds.append(run.seconds(decode))
    whole = old.nbytes
    moved = whole, 2 * whole, 3 * whole + payload.nbytes, 2 * whole + payload.nbytes
    speeds = [count / took for count, took in zip(moved, seconds)]
    run.row(f"{CHANGES:12}{label}", CHANGES, speeds, [TARGET] * 4)


def wrong_changes() -> Iterator[str]:
    for name, element in changes_checks.ELEMENTS.items():
        try:
            found = changes_checks.results_of(run_with_cupy, element, GpuBuffer)
        except AssertionError:
            found = None
        if found != changes_checks.expected(name):
            yield name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name in TILE_BYTES if name not in ("level", "residual")]
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4", "bf16"], choices=names)
    parser.add_argument("--mib", type=float, default=256, help="size of the tensor")
    parser.add_argument("--repeats", type=int, default=7, help="timings, whose median counts")
    parser.add_argument("--launches", type=int, default=20, help="launches in each timing")
    options = parser.parse_args()
    nbytes = int(options.mib * 2**20) // (4 * HEAD_WIDTH) * 4 * HEAD_WIDTH
    if min(nbytes, options.repeats, options.launches) <= 0:
        parser.error("--mib must be at least 0.008, and --repeats and --launches at least 1")
    if reason := why_no_gpu():
        print(f"Skipped: {reason}")
        return
    import cupy

    run = Run(nbytes, options.repeats, options.launches)
    print(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, {options.mib:g} MiB")
    for name in options.codecs:
        for variant in variants_of(name):
            kernels = partial(run_with_cupy, variant=variant)
            run.check(f"{name} {variant}", differences(kernels, name, GpuBuffer))
    run.check(CHANGES, list(wrong_changes()))

    print(f"\nShares of a copy's {run.copy / 1e9:.0f} GB/s. A ! marks a missed target:", end=" ")
    print(f"{BF16_TARGET:.0%} for encode and decode of bf16, and {TARGET:.0%} for the rest.")
    print(" " * 36 + "".join(f"{column:>10} " for column in COLUMNS))
    noise = np.random.default_rng(0).standard_normal(nbytes // 2, np.float32)
    fp32, bf16 = noise[: nbytes // 4], to_bf16(noise)
    cases = {"fp32": fp32, "bf16": bf16, "fp32 head": fp32, "bf16 head": bf16}
    cases[WITH_ZEROS] = bf16 * (abs(noise) > 0.0125)
    for name in options.codecs:
        for label, values in cases.items():
            time_codec(run, name, label, values)
    print("\n" + " " * 36 + "".join(f"{kernel:>10} " for kernel in WEIGHT_KERNELS))
    old = to_bf16(0.02 * noise)
    for rate in (1e-6, 1e-5, 3e-4):  # AdamW moves a weight by about 0.4 of the learning rate.
        time_changes(run, old, to_bf16(0.02 * noise + 0.4 * rate * noise[::-1]))

    print(f"\nTraining uses the variant {DEFAULT_VARIANT}.")
    for group, shares in run.shares.items():
        met = sum(share >= target for share, target in shares)
        mean = geometric_mean(share for share, _ in shares)
        print(f"{group}: {met} of {len(shares)} targets met, geometric mean {mean:.0%}")
    if run.wrong:
        sys.exit("Wrong bits:\n" + "\n".join(run.wrong))


if __name__ == "__main__":
    main()
