"""What every set of fused kernels must compute, bit for bit. Needs NumPy only.

`golden/kernel_digests_v2.json` holds the results of the CPU kernels. `kernel_digests.json` has
those of version 1, which had no marks, and still holds for the formats that have none.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

from paddle_qcomm.kernels.cuda.source import FORMATS as ALL_FORMATS
from paddle_qcomm.kernels.cuda.source import TASKS_PER_LAUNCH
from paddle_qcomm.kernels.formats import BF16, FP16, FP32, MARKING_FORMATS, TILE_BYTES, tiles_for
from paddle_qcomm.kernels.tasks import Call, Task

GOLDEN = Path(__file__).parents[2] / "golden" / "kernel_digests_v2.json"
FORMATS = [name for name in ALL_FORMATS if name != "residual"]  # The feedback cases cover it.
GUARD = 256
# Rows, width, whether transposed, and the values before the first, which misalign it.
WINDOWS = [(1, 4500, False, 0), (1, 300, False, 1), (5, 200, False, 0), (37, 130, True, 0)]
WINDOWS += [(1, 1 + 9 * number, False, 0) for number in range(TASKS_PER_LAUNCH)]


class HostBuffer:
    def __init__(self, array):
        self.array = array.copy()
        self.address = self.array.ctypes.data

    def get(self):
        return self.array.copy()


def noise(count, seed, element=FP32, has_zeros=False, huge=1):
    """By integer arithmetic, which no NumPy release will change. Some tiles are zero or extreme."""
    state = (np.arange(count, dtype=np.uint64) + np.uint64(seed << 20)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    state = (state ^ state >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    uniform = (state >> np.uint64(40)).astype(np.float32) / np.float32(2**23) - np.float32(1)
    sizes = np.float32([1, 300, 0, 1e-3, 1, 1e-30 if element != FP16 else 1e-6, 7])
    values = uniform * uniform * uniform * sizes[np.arange(count) // 128 % len(sizes)]
    if has_zeros:  # In every third tile: some on all ranks, and some on this one.
        at = np.arange(count)
        values[(at // 128 % 3 == 1) & ((at % 5 == 0) | (abs(uniform) < 0.2))] = 0
        values[at // 128 == 14] *= np.float32(65504 if element == FP16 else huge)
    if element == BF16:
        return (values.view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    return values.astype(np.float16) if element == FP16 else values


class Job:
    """Three ranks' tensors, and the buffers of a sum, with guard bytes after each."""

    def __init__(self, name, element, put, has_zeros):
        self.put, self.element, self.has_zeros = put, element, has_zeros
        self.huge = 3e38 if name in MARKING_FORMATS else 1
        self.tiles = [rows * tiles_for(width) for rows, width, *_ in WINDOWS]
        bits = np.arange(sum(self.tiles)) % 9
        sizes = (
            np.full(len(bits), TILE_BYTES[name])
            if name in TILE_BYTES
            else (2 + 16 * bits) * (bits > 0)
        )
        self.starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        self.stride = -(-int(self.starts[-1]) // 4) * 4 + GUARD
        self.layout = put(self.starts)
        self.payloads, self.merged = self.bytes(3 * self.stride), self.bytes(self.stride)
        self.residual = self.bytes(sum(self.tiles) * TILE_BYTES["int8"] + GUARD)

    def bytes(self, count):
        return self.put(np.zeros(count, np.uint8))

    def tensors(self, seed):
        counts = [skipped + rows * width + GUARD for rows, width, _, skipped in WINDOWS]
        return [
            self.put(noise(count, 99 * seed + at, self.element, self.has_zeros, self.huge))
            for at, count in enumerate(counts)
        ]

    def tasks(self, tensors, payload):
        size, tile, tasks = 4 if self.element == FP32 else 2, 0, []
        for (rows, width, transposed, skipped), tensor, tiles in zip(WINDOWS, tensors, self.tiles):
            steps = (size, rows * size) if transposed else (width * size, size)
            window = tensor.address + skipped * size, self.element, rows, width, *steps
            start, residual = (
                int(self.starts[tile]),
                self.residual.address + tile * TILE_BYTES["int8"],
            )
            places = (
                payload + start,
                self.layout.address + 8 * tile,
                residual,
                self.merged.address + start,
            )
            tasks.append(Task(*window, *places))
            tile += tiles
        return tasks


def results_of(kernels, name, element, feedback, put=HostBuffer, decoder=None, has_zeros=True):
    """A digest of each stage of a sum. `decoder` may be other kernels, for the last stage."""
    job = Job(name, element, put, has_zeros)
    if feedback:
        earlier = Job("int8", element, put, False)
        earlier_tensors = earlier.tensors(7)
        kernels(Call("encode", "residual"), earlier.tasks(earlier_tensors, job.residual.address))
    ranks = [job.tensors(rank) for rank in range(3)]
    for rank, tensors in enumerate(ranks):
        payload = job.payloads.address + rank * job.stride
        kernels(Call("encode", name, feedback), job.tasks(tensors, payload))
    stages = {"encode": _digest(job.payloads, job.residual)}
    if name != "level":
        total = 3, job.stride, 1 / 3, np.inf if has_zeros else 0
        kernels(Call("merge", name, feedback, *total), job.tasks(ranks[0], job.payloads.address))
        stages["merge"] = _digest(job.merged, job.residual)
        decoder = decoder or kernels
        decoder(Call("decode", name, False, *total), job.tasks(ranks[0], job.payloads.address))
        decoder(Call("decode", name), job.tasks(ranks[1], job.merged.address))
        stages["decode"] = _digest(*ranks[0], *ranks[1])
        decoder(Call("collect", name, False, *total), job.tasks(ranks[2], job.payloads.address))
        stages["collect"] = _digest(*ranks[2])
    return stages


def cases():
    """By name: (format, element, feedback)."""
    return {
        f"{name} of {label}{' with feedback' * feedback}": (name, element, feedback)
        for name in FORMATS
        for label, element, feedback in [
            ("fp32", FP32, False),
            ("fp32", FP32, True),
            ("fp16", FP16, False),
            ("bf16", BF16, True),
        ]
    }


def expected(case):
    return json.loads(GOLDEN.read_text())[case]


def non_finite_survives(kernels, name, put=HostBuffer):
    """Apart from the digests, since a NaN's bits differ from device to device."""
    values = np.ones(4 * 128, np.float32)
    values[[5, 128 + 77, 256 + 127]] = np.inf, -np.inf, np.nan
    tensor, layout = put(values), put(np.arange(5, dtype=np.int64) * 66)
    payload, merged = (put(np.zeros(4 * 512, np.uint8)) for _ in range(2))
    task = Task(
        tensor.address,
        FP32,
        1,
        len(values),
        0,
        4,
        payload.address,
        layout.address,
        0,
        merged.address,
    )
    kernels(Call("encode", name), [task])
    kernels(Call("merge", name), [task])
    kernels(Call("decode", name), [task._replace(payload=merged.address)])
    finite = np.isfinite(tensor.get())
    return not finite[[5, 128 + 77, 256 + 127]].any() and finite[384:].all()


def _digest(*buffers):
    return hashlib.sha256(b"".join(buffer.get().tobytes() for buffer in buffers)).hexdigest()[:12]
