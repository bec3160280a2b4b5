"""The lossless changes of weights."""

import ctypes
import mmap
from functools import cache
from unittest.mock import patch

import numba
import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cuda import changes_checks
from paddle_qcomm.codecs import backends
from paddle_qcomm.codecs.formats import changes
from paddle_qcomm.kernels import changes as kernels
from paddle_qcomm.kernels import shuffles
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.formats import CHANGES_TILE
from paddle_qcomm.paddle_compat import tensors


def as_weights(bits):
    return tensors.from_numpy(bits.copy().view(np.float32 if bits.itemsize == 4 else np.uint16))


def send(old, new, whole=False):
    """The payload, the checksum of the old weights, and the bits at the receiver."""
    owner, receiver = as_weights(new), as_weights(old)
    copy = as_weights((old >> 8 * (old.itemsize - 2)).astype(np.uint16))
    (checksum,) = set(changes.checksums([copy, receiver]).tolist())
    sizes = (
        changes.whole_sizes(len(owner), owner.element_size())
        if whole
        else changes.measure([owner], [copy]).numpy()
    )
    payload = tensors.zeros(changes.payload_bytes(sizes), paddle.uint8, owner)
    changes.encode([owner], [copy], [np.cumsum([0, *sizes], dtype=np.int64)], [payload])
    receiver = as_weights(~old) if whole else receiver
    changes.decode([receiver], [payload])
    assert len(set(changes.checksums([copy, owner]).tolist())) == 1
    return payload.numpy().tobytes(), checksum, receiver.numpy().tobytes()


@pytest.mark.parametrize("name", changes_checks.ELEMENTS)
def test_golden_payloads(name):
    found = changes_checks.results_of(run_on_cpu, changes_checks.ELEMENTS[name])
    assert found == changes_checks.expected(name)


@given(
    count=st.integers(1, 5000),
    dtype=st.sampled_from([np.uint16, np.uint32]),
    share=st.sampled_from([0, 0.01, 0.2, 1]),
    reach=st.sampled_from([1, 2, 9, 129, 32768]),
    whole=st.booleans(),
)
def test_every_bit_arrives_and_paddle_ops_give_the_same_bytes(count, dtype, share, reach, whole):
    random, shift = np.random.default_rng(count), 8 * (dtype().itemsize - 2)
    old = random.integers(0, 1 << 16 + shift, count)  # With every NaN, inf and zero.
    change = random.integers(-reach << shift, (reach << shift) + 1, count)
    old, new = old.astype(dtype), (old + change * (random.random(count) < share)).astype(dtype)
    payload, _, received = fused = send(old, new, whole)
    assert received == new.tobytes()
    assert len(payload) <= 1.001 * new.nbytes + 8
    with patch.object(backends, "kernels_for", lambda tensor: None):
        assert send(old, new, whole) == fused


def in_own_tiles(rows):
    """Each row of changes at the start of a tile, whose unchanged rest makes it shrink."""
    return np.concatenate([np.pad(row, (0, CHANGES_TILE - len(row))) for row in rows])


def every_mask(lanes_for_each_bit, values):
    """Changes in which every pattern of 8 bits picks from the two arrays that `values` gives."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)).repeat(lanes_for_each_bit)
    return in_own_tiles(np.where(bits, *values(len(bits))).reshape(-1, 512))


def pattern_of(name):
    draw = np.random.default_rng(0).integers
    if name == "every change":
        return in_own_tiles(np.random.default_rng(0).permutation(1 << 16).reshape(-1, 1024))
    if name == "every mask of groups":
        return every_mask(4, lambda count: (draw(1, 4, count), 0))
    if name == "every mask of wide changes":
        return every_mask(1, lambda count: (draw(2, 300, count), draw(-1, 2, count)))
    if name == "every mask of escapes":
        kinds = (np.arange(81)[:, None] // 3 ** np.arange(4) % 3).ravel()
        return in_own_tiles([np.choose(kinds, draw([2, -128, 128], [9, -8, 9999], (324, 3)).T)])
    if name == "fewer wide changes in each tile":  # So that the scratch memory has leftovers.
        return in_own_tiles([draw(-200, 200, count) | 2 for count in range(66, -1, -1)])
    assert name == "tiles at the edge of shrinking"
    return np.concatenate(
        [np.where(np.arange(CHANGES_TILE) < words, 999, 99) for words in range(436, 448)]
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
@pytest.mark.parametrize(
    "name",
    [
        "every change",
        "every mask of groups",
        "every mask of wide changes",
        "every mask of escapes",
        "fewer wide changes in each tile",
        "tiles at the edge of shrinking",
    ],
)
def test_the_vector_steps_give_the_bytes_of_paddle_ops(name, dtype):
    change, shift = pattern_of(name), 8 * (dtype().itemsize - 2)
    old = np.random.default_rng(1).integers(0, 1 << 16 + shift, len(change))
    old, new = old.astype(dtype), (old + (change << shift)).astype(dtype)
    payload, _, received = fused = send(old, new)
    assert received == new.tobytes()
    assert len(payload) < new.nbytes + 4 * changes.tiles_in(len(new))
    with patch.object(backends, "kernels_for", lambda tensor: None):
        assert send(old, new) == fused


def test_cpus_without_a_byte_shuffle_give_the_golden_payload(monkeypatch):
    compiled = []

    def compile_afresh(function, signature, variant):
        compiled.append(numba.njit(signature)(function))  # The disk's cache has the native code.
        return compiled[-1]

    monkeypatch.setattr(shuffles, "NATIVE_SHUFFLES", {})
    monkeypatch.setattr(kernels, "compile_kernel", compile_afresh)
    monkeypatch.setattr(kernels, "_kernel", cache(kernels._kernel.__wrapped__))
    found = changes_checks.results_of(run_on_cpu, changes_checks.ELEMENTS["16 bits"])
    assert found == changes_checks.expected("16 bits")
    code = "".join(text for kernel in compiled for text in kernel.inspect_llvm().values())
    assert "shuffles_" in code and "pshuf.b" not in code and "neon.tbl" not in code


def before_a_closed_page(array):
    """A copy of the array, past whose end any access is a fault."""
    nbytes = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, nbytes + mmap.PAGESIZE), np.uint8)
    closed = ctypes.c_void_p(pages.ctypes.data + nbytes)
    assert ctypes.CDLL(None).mprotect(closed, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[nbytes - array.nbytes : nbytes].view(array.dtype)
    copy[:] = array
    tensor = tensors.from_numpy(copy)
    assert tensor.data_ptr() == copy.ctypes.data
    return tensor


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("count", [33, CHANGES_TILE, 2 * CHANGES_TILE - 1])
def test_the_kernels_stay_inside_their_tensors(count, dtype):
    upper = np.random.default_rng(count).integers(-12, 13, count).astype(np.uint16)
    new = upper if dtype == np.uint16 else (upper.astype(np.uint32) << 16).view(dtype)
    owner, receiver, copy = map(before_a_closed_page, (new, np.zeros_like(new), 0 * upper))
    sizes = changes.measure([owner], [copy]).numpy()
    payload = before_a_closed_page(np.zeros(changes.payload_bytes(sizes), np.uint8))
    changes.encode([owner], [copy], [np.cumsum([0, *sizes], dtype=np.int64)], [payload])
    changes.decode([receiver], [payload])
    assert receiver.numpy().tobytes() == new.tobytes()


def test_unchanged_weights_cost_next_to_nothing():
    same = np.arange(1 << 16).astype(np.uint16)
    assert len(send(same, same)[0]) == 8 * 32


@pytest.mark.parametrize(
    "edit",
    [
        lambda bits: bits ^ (np.arange(len(bits)) == 4000),
        lambda bits: bits ^ 0x8000,
        lambda bits: np.roll(bits, 2048),
        lambda bits: bits + np.resize([1, -1], len(bits)),
    ],
    ids=["one unit of one weight", "all signs", "swapped tiles", "changes that cancel"],
)
def test_the_checksum_sees(edit):
    bits = np.random.default_rng(0).integers(0, 1 << 16, 4096)
    pair = [as_weights(one.astype(np.uint16)) for one in (bits, edit(bits))]
    assert len(set(changes.checksums(pair).tolist())) == 2


def test_kernels_that_decode_wrongly_fail_their_trial(monkeypatch):
    changes.check_round_trip(paddle.zeros([1]))
    monkeypatch.setattr(changes, "decode", lambda weights, payloads: None)
    with pytest.raises(RuntimeError, match="weights: none"):
        changes.check_round_trip(paddle.zeros([1]))
