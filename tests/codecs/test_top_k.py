"""The payload of DiLoCo's sparse outer steps."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_qcomm.codecs.top_k import TopK


def round_trip(values, density):
    codec = TopK(len(values), density)
    payload = codec.encode(paddle.to_tensor(values))
    assert payload.dtype == np.uint8 and payload.shape == (codec.nbytes,)
    return codec.decode(payload).added_to(paddle.zeros([len(values)]), 1).numpy()


def test_the_layout_is_as_documented():
    values = np.zeros(16, np.float32)
    values[[0, 2, 7, 9, 15]] = 0.5, -1, 6, 3, -8
    bits = [
        *(1, 0, 1, 0, 1, 0, 1),  # Positions 2, 7, 9 and 15, without their two low bits.
        *(0, 1, 1, 1),
        *(1, 1, 0, 1),
        *(0, 1, 0, 1),  # 6 and 8 take the larger level.
        *(1, 0, 0, 1),
    ]
    expected = np.array([2, 7], "<f4").tobytes() + np.packbits(bits, bitorder="little").tobytes()
    assert TopK(16, 0.25).encode(paddle.to_tensor(values)).tobytes() == expected
    entries = TopK(16, 0.25).decode(np.frombuffer(expected, np.uint8))
    assert (entries.positions.tolist(), entries.values.tolist()) == ([2, 7, 9, 15], [-2, 7, 2, -7])


@given(
    count=st.sampled_from([1, 2, 131, 4096, 4097, 10_000]),
    density=st.floats(1e-4, 0.5),
    zeros=st.sampled_from([0, 0.99, 1]),
    seed=st.integers(0, 100),
)
def test_each_chunks_largest_values_arrive_and_zeros_stay(count, density, zeros, seed):
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(count, np.float32) * (generator.random(count) >= zeros)
    arrived = round_trip(values, density)
    width = -(-count // -(-count // 4096))
    for start in range(0, count, width):
        own, got = values[start : start + width], arrived[start : start + width]
        is_sent = got != 0
        assert is_sent.sum() == min(max(1, round(density * width)), np.count_nonzero(own))
        assert np.abs(own[is_sent]).min(initial=np.inf) >= np.abs(own[~is_sent]).max(initial=0)
        assert np.array_equal(np.sign(got[is_sent]), np.sign(own[is_sent]))
        assert np.abs(got).sum() == pytest.approx(np.abs(own[is_sent]).sum(), rel=1e-5)
        assert len(np.unique(np.abs(got[is_sent]))) <= 2


def test_three_percent_take_under_three_tenths_of_a_bit():
    assert TopK(4096, 0.03).nbytes == 8 + (250 + 123 * 7 + 7) // 8 < 0.3 * 4096 / 8
