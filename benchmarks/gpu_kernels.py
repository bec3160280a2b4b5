"""The CUDA kernels' bytes per second, against a copy on the device. Needs NumPy and CuPy only."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1]))  # So that a bare clone is enough.
import numpy as np
from cupy_kernels import run_with_cupy, why_no_gpu

from paddle_qcomm.kernels.formats import BF16, FP32, TILE, TILE_BYTES
from paddle_qcomm.kernels.tasks import Call, Task


def seconds(work: Callable[[], object], repeats: int = 7, launches: int = 20) -> float:
    import cupy

    times = []
    for _ in range(1 + repeats):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        work()  # Keeps the device busy while the timed launches are queued.
        start.record()
        for _ in range(launches):
            work()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) / 1e3 / launches)
    return median(times[1:])


def bytes_per_second(name: str, values: np.ndarray, rows: int) -> dict[str, float]:
    """Counts reads and writes. With more than one row, the tensor is laid out as an output head."""
    import cupy

    tensor, size, tiles = cupy.asarray(values), values.itemsize, len(values) // TILE
    packed, kept = tiles * TILE_BYTES[name], tiles * TILE_BYTES["int8"]
    buffers = [cupy.zeros(count, cupy.uint8) for count in (4 * packed, kept, packed)]
    payload, residual, out = (buffer.data.ptr for buffer in buffers)
    window = FP32 if size == 4 else BF16, rows, len(values) // rows, size, rows * size
    read_and_written = 2 * values.nbytes + 3 * packed
    task = Task(tensor.data.ptr, *window, payload, 0, residual, out)
    return {
        label: moved / seconds(partial(run_with_cupy, call, [task]))
        for label, call, moved in [
            ("encode", Call("encode", name), values.nbytes + packed),
            ("with feedback", Call("encode", name, True), values.nbytes + packed + 2 * kept),
            ("merge of 4", Call("merge", name, False, 4, packed, 0.25), 5 * packed),
            ("decode", Call("decode", name), values.nbytes + packed),
            ("collect 3", Call("collect", name, False, 3, packed, 0.25), read_and_written),
        ]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name in TILE_BYTES if name != "level"]
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4", "bf16"], choices=names)
    parser.add_argument("--mib", type=int, default=256, help="size of the tensor")
    options = parser.parse_args()
    if reason := why_no_gpu():
        print(f"Skipped: {reason}")
        return
    import cupy

    nbytes = options.mib << 20
    noise = np.random.default_rng(0).standard_normal(nbytes // 2, np.float32)
    fp32, bf16 = noise[: nbytes // 4], (noise.view(np.uint32) >> 16).astype(np.uint16)
    source, target = cupy.asarray(fp32), cupy.asarray(fp32)
    copy = 2 * nbytes / seconds(lambda: target.data.copy_from_device_async(source.data, nbytes))
    print(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, {options.mib} MiB")
    print(f"A copy moves {copy / 1e9:.0f} GB/s. The aim for int8 is 70% of that, each way.")
    cases: list[tuple[str, np.ndarray, int]] = [("fp32", fp32, 1), ("bf16", bf16, 1)]
    for name in options.codecs:
        for label, values, rows in [*cases, ("fp32 head", fp32, len(fp32) // 2048)]:
            speeds = bytes_per_second(name, values, rows).items()
            print(
                f"{name:12}{label:10}", ", ".join(f"{k} {speed / copy:.0%}" for k, speed in speeds)
            )


if __name__ == "__main__":
    main()
