"""What the kernels for the changes of weights must compute, bit for bit. Needs NumPy only."""

import hashlib
import json

import numpy as np

from harness import ROOT
from harness.cuda.kernel_checks import GUARD, HostBuffer, noise
from paddle_qcomm.kernels.formats import BF16, CHANGES, CHANGES_TILE, FP32
from paddle_qcomm.kernels.tasks import Call, Task

GOLDEN = ROOT / "tests" / "golden" / "changes_v1.json"
ELEMENTS = {"16 bits": BF16, "fp32": FP32}
# The weights, and the values before the first, which misalign it. The first takes two CUDA blocks.
SIZES = [(9 * CHANGES_TILE + 77, 0), (1, 0), (CHANGES_TILE, 1), (3 * CHANGES_TILE - 1, 3)]


def old_and_new(count, element):
    """Tiles in turn have few changes, none, many of each size, and nothing in common."""
    draws = [
        noise(128 * 7 * count, seed).view(np.uint32).reshape(count, -1)[:, 0] for seed in range(4)
    ]
    old, size, share, lower = ((draw >> 3 & 0xFFFF).astype(np.int64) for draw in draws)
    kind = np.arange(count) // CHANGES_TILE % 4
    change = (size - 32768) >> np.where(kind == 3, 0, 16 - share % 7 * share % 11)
    new = old + change * (share // 16 % 64 < np.array([3, 0, 50, 64])[kind])
    if element == FP32:
        return ((old << 16) + size).astype(np.uint32), ((new << 16) + lower).astype(np.uint32)
    return old.astype(np.uint16), new.astype(np.uint16)


def results_of(kernels, element, put=HostBuffer):
    """The digest of the checksums and payloads. It fails unless the receiver gets every bit."""

    def guarded(array, skip):
        return np.concatenate([array[:1].repeat(skip), array, np.full(GUARD, 7, array.dtype)])

    digest = hashlib.sha256()
    for count, skip in SIZES:
        old, new = old_and_new(count, element)
        copy = put(guarded((old >> 8 * (old.itemsize - 2)).astype(np.uint16), 0))
        owner, receiver = put(guarded(new, skip)), put(guarded(old, skip))
        tiles, start = -(-count // CHANGES_TILE), skip * old.itemsize
        found = put(np.zeros(4 + tiles, np.uint32))

        def run(kernel, address, kind=element, count=count, **fields):
            task = Task(address, kind, 1, count, 0, 0, fields.pop("payload", 0), **fields)
            kernels(Call(kernel, CHANGES), [task])

        run("checksum", copy.address, BF16, out=found.address)
        run("checksum", receiver.address + start, out=found.address + 4)
        run("checksum", owner.address + start, out=found.address + 8)
        places = {"payload": found.address + 12, "out": found.address + 16}
        run("measure", owner.address + start, residual=copy.address, **places)
        sums, (total,), sizes = np.split(found.get(), [3, 4])
        assert total == 4 * tiles + sizes.sum()
        assert sums[0] == sums[1] and (sums[2] != sums[0] or count == 1)
        layout = put(np.cumsum([40, *sizes], dtype=np.int64))
        payload = put(guarded(np.zeros(4 * tiles + int(sizes.sum()), np.uint8), 0))
        places = {"payload": payload.address, "layout": layout.address, "residual": copy.address}
        run("encode", owner.address + start, **places)
        run("decode", receiver.address + start, payload=payload.address)
        assert np.array_equal(receiver.get()[skip:], guarded(new, 0))
        assert np.array_equal(copy.get(), guarded((new >> 8 * (new.itemsize - 2)), 0))
        digest.update(sums.tobytes() + payload.get().tobytes())
    return digest.hexdigest()


def expected(name):
    return json.loads(GOLDEN.read_text())[name]
