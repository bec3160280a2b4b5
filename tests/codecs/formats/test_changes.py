"""The lossless changes of weights."""

from unittest.mock import patch

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cuda import changes_checks
from paddle_qcomm.codecs import backends
from paddle_qcomm.codecs.formats import changes
from paddle_qcomm.kernels.cpu import run_on_cpu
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
