"""What every set of fused kernels must compute, bit for bit. Needs NumPy only.

`tests/golden/kernel_digests_v2.json` holds the results of the CPU kernels. `kernel_digests.json`
has those of version 1, which had no marks, and still holds for the formats that have none.
`kernel_digests_whole_tiles.json` has tiles without marks, which the fast paths take.
"""

import hashlib
import json

import numpy as np

from harness import ROOT
from paddle_qcomm.kernels.cuda.source import FAST_FORMATS, TASKS_PER_LAUNCH
from paddle_qcomm.kernels.cuda.source import FORMATS as ALL_FORMATS
from paddle_qcomm.kernels.formats import (
    BF16,
    FP16,
    FP32,
    GUARD_CODE,
    GUARDED_FORMATS,
    MARKING_FORMATS,
    TILE_BYTES,
    tiles_for,
)
from paddle_qcomm.kernels.tasks import Call, Task

GOLDEN = ROOT / "tests" / "golden" / "kernel_digests_v2.json"
FORMATS = [name for name in ALL_FORMATS if name != "residual"]  # The feedback cases cover it.
GUARD = 256
# Rows, width, whether transposed, and the values before the first, which misalign it.
WINDOWS = [(1, 4500, False, 0), (1, 300, False, 1), (5, 200, False, 0), (37, 130, True, 0)]
WINDOWS += [(1, 1 + 9 * number, False, 0) for number in range(46)]
assert len(WINDOWS) > TASKS_PER_LAUNCH
# A block of 32 tiles in the first head spans two columns of tiles. The last head ends in a part.
WHOLE_WINDOWS = [(1, 128 * 45, False, 0), (3, 128 * 5, False, 0), (1, 128 * 4, False, 2)]
WHOLE_WINDOWS += [(48, 256, True, 1), (34, 129, True, 0)]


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
    """The ranks' tensors, and the buffers of a sum, with guard bytes after each."""

    def __init__(self, name, element, put, has_zeros, windows, ranks):
        self.put, self.element, self.has_zeros, self.windows = put, element, has_zeros, windows
        self.huge = 3e38 if name in MARKING_FORMATS else 1
        self.tiles = [rows * tiles_for(width) for rows, width, *_ in windows]
        bits = np.arange(sum(self.tiles)) % 9
        sizes = (
            np.full(len(bits), TILE_BYTES[name])
            if name in TILE_BYTES
            else (2 + 16 * bits) * (bits > 0)
        )
        self.starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        self.stride = -(-int(self.starts[-1]) // 4) * 4 + GUARD
        self.layout = put(self.starts)
        self.payloads, self.merged = self.bytes(ranks * self.stride), self.bytes(self.stride)
        self.residual = self.bytes(sum(self.tiles) * TILE_BYTES["int8"] + GUARD)

    def bytes(self, count):
        return self.put(np.zeros(count, np.uint8))

    def tensors(self, seed):
        counts = [skipped + rows * width + GUARD for rows, width, _, skipped in self.windows]
        arrays = [
            noise(count, 99 * seed + at, self.element, self.has_zeros, self.huge)
            for at, count in enumerate(counts)
        ]
        if self.windows is WHOLE_WINDOWS:
            # The noise's tiles of zeros must be the window's tiles, or they would mark those.
            for array, (rows, width, transposed, skipped) in zip(arrays, self.windows):
                values = noise(rows * tiles_for(width) * 128, seed, self.element)
                values = values.reshape(rows, -1)[:, :width]
                array[skipped:-GUARD] = (values.T if transposed else values).ravel()
        return [self.put(array) for array in arrays]

    def tasks(self, tensors, payload):
        size, tile, tasks = 4 if self.element == FP32 else 2, 0, []
        for (rows, width, transposed, skipped), tensor, tiles in zip(
            self.windows, tensors, self.tiles
        ):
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


def results_of(
    kernels,
    name,
    element,
    feedback,
    put=HostBuffer,
    decoder=None,
    has_zeros=True,
    windows=WINDOWS,
    sources=3,
):
    """A digest of each stage of a sum. `decoder` may be other kernels, for the last stage."""
    job = Job(name, element, put, has_zeros, windows, sources)
    if feedback:
        earlier = Job("int8", element, put, False, windows, 1)
        earlier_tensors = earlier.tensors(7)
        kernels(Call("encode", "residual"), earlier.tasks(earlier_tensors, job.residual.address))
    ranks = [job.tensors(rank) for rank in range(sources)]
    for rank, tensors in enumerate(ranks):
        payload = job.payloads.address + rank * job.stride
        kernels(Call("encode", name, feedback), job.tasks(tensors, payload))
    stages = {"encode": _digest(job.payloads, job.residual)}
    if name != "level":
        total = sources, job.stride, 1 / sources, np.inf if has_zeros else 0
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
        f"{name} of {label}{' with feedback' if feedback else ''}": (name, element, feedback)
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


def whole_tile_cases():
    """By name: (format, element, feedback, sources). The fast paths add sources in fours."""
    return {
        f"{name} of {sources} in {label}{' with feedback' if feedback else ''}": (
            name,
            element,
            feedback,
            sources,
        )
        for name in FAST_FORMATS
        for label, element, feedback, sources in [
            ("fp32", FP32, False, 6),
            ("fp32", FP32, True, 3),
            ("bf16", BF16, False, 4),
            ("bf16", BF16, True, 9),
        ]
    }


def results_of_whole_tiles(kernels, name, element, feedback, sources, put=HostBuffer):
    return results_of(kernels, name, element, feedback, put, None, False, WHOLE_WINDOWS, sources)


def differences(kernels, name, put=HostBuffer):
    """The cases of a format in which these kernels do not give the CPU's bits."""
    whole_tiles = json.loads(GOLDEN.with_name("kernel_digests_whole_tiles.json").read_text())
    found = [
        case
        for case, arguments in cases().items()
        if arguments[0] == name and results_of(kernels, *arguments, put) != expected(case)
    ]
    found += [
        case
        for case, arguments in whole_tile_cases().items()
        if arguments[0] == name
        and results_of_whole_tiles(kernels, *arguments, put) != whole_tiles[case]
    ]
    if name != "level" and not non_finite_survives(kernels, name, put):
        found.append(f"{name} of inf and NaN")
    if name != "level" and not gap_is_skipped(kernels, name, put):
        found.append(f"{name} with a gap")
    if name in GUARDED_FORMATS and not guard_holds(kernels, name, put):
        found.append(f"{name} with a guard")
    return found


def gap_is_skipped(kernels, name, put=HostBuffer):
    """Six sources, with bytes between two of them, give the sum that they give without."""
    windows = [(2, 128, False, 0), (1, 100, False, 0)]  # For the fast paths, and the general one.

    def merged(gap_at, gap):
        job = Job(name, FP32, put, False, windows, 7)
        ranks = [job.tensors(rank) for rank in range(6)]
        for rank, tensors in enumerate(ranks):
            payload = job.payloads.address + rank * job.stride + (gap if rank >= gap_at else 0)
            kernels(Call("encode", name), job.tasks(tensors, payload))
        call = Call("merge", name, False, 6, job.stride, gap_at=gap_at, gap=gap)
        kernels(call, job.tasks(ranks[0], job.payloads.address))
        return _digest(job.merged)

    return merged(0, 0) == merged(0, 16) == merged(5, 16)


def guard_holds(kernels, name, put=HostBuffer):
    """Of two tensors, the second has a tile past its limit. Only that gets the mark and a flag."""
    values, tiles, size = np.cos(np.arange(40 * 128.0, dtype=np.float32) ** 2), 40, TILE_BYTES[name]
    grown = values.copy()
    grown[35 * 128 + 7] = 1e6
    tensors, limit = [put(values), put(grown)], int(np.float32(5).view(np.uint32))

    def headers(kernel, is_guarded):
        payload, merged = (put(np.zeros(2 * tiles * size, np.uint8)) for _ in range(2))
        alarms, tasks = put(np.zeros(4, np.int32)), []
        for at, tensor in enumerate(tensors):
            start, window = at * tiles * size, (tensor.address, FP32, 1, len(values), 0, 4)
            tasks.append(Task(*window, payload.address + start, 0, 0, merged.address + start))
        if kernel == "merge":
            kernels(Call("encode", name), tasks)
        call = Call(kernel, name)
        if is_guarded:
            call = call._replace(alarms=alarms.address, guard_factor=2.0)
            tasks = [task._replace(guard=limit | at << 32) for at, task in enumerate(tasks, 1)]
        kernels(call, tasks)
        packed = (merged if kernel == "merge" else payload).get()
        return packed.view(np.uint32).reshape(2 * tiles, -1), alarms.get().tolist()

    for kernel in ("encode", "merge"):
        (expected, _), (found, alarms) = headers(kernel, False), headers(kernel, True)
        expected[tiles + 35, 0] = expected[tiles + 35, 0] & 0x7FFFFFF0 | 0x80000000 | GUARD_CODE
        if alarms != [0, 0, 1, 0] or (found != expected).any():
            return False
    return True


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
