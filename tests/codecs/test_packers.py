"""The packer for Paddle ops, against the kernels, on a bucket with every kind of piece."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import paddle
import pytest
from codec_limits import ERROR_LIMITS
from test_pieces import MATRICES, SHAPES

from paddle_qcomm import get_codec
from paddle_qcomm.codecs import backends
from paddle_qcomm.codecs.packers import RESIDUAL, Gap, packer_for
from paddle_qcomm.codecs.pieces import TileRange
from paddle_qcomm.codecs.tile_packer import TilePacker
from paddle_qcomm.collectives.plans.chunks import Tiles
from paddle_qcomm.paddle_compat.tensors import plain_ops

every_codec = pytest.mark.parametrize("name", ["int8", "int4", "fp8", "normfloat4"])
with_and_without_feedback = pytest.mark.parametrize("feedback", [False, True])


@contextmanager
def running_as(portable):
    with pytest.MonkeyPatch.context() as patch, plain_ops():
        if portable:
            patch.setattr(backends, "kernels_for", lambda tensor: None)
        yield


def bucket(codec, gap=8):
    """Pieces that are cut inside rows, with gaps in the payload; and its size."""
    tiles, pieces, end = Tiles(MATRICES), [], 0
    for ends in [(0, 4), (4, 24), (24, tiles.total)]:
        for piece in tiles.pieces(*ends):
            pieces.append(replace(piece, offset=end))
            end += piece.tiles * codec.tile_bytes
        end += gap
    return pieces, end


def gradients(seed):
    """With zeros beside other values, and whole tiles of them, at the same places for any seed."""
    draw = np.random.default_rng(seed).standard_normal
    arrays = [np.asarray(draw(shape), np.float32) for shape in SHAPES]
    arrays[1][1], arrays[2][3, ::7], arrays[3][:9, 2] = 0, 0, 0
    return arrays


def new_packer(codec, seed, feedback=False):
    residuals = [
        RESIDUAL.encode(paddle.to_tensor(np.cos(np.arange(one.tiles * 128.0, dtype="f4")) * 0.3))
        for one in MATRICES
    ]
    return packer_for(codec, list(map(paddle.to_tensor, gradients(seed))), residuals * feedback)


def flat(arrays):
    return np.concatenate([np.ravel(np.asarray(array)) for array in arrays])


def decoded(codec, payload):
    packer = new_packer(codec, 99)
    packer.decode(bucket(codec)[0], payload, 1, 1.0)
    return flat(packer.values)


def kept_by(packer):
    """The residuals, without their padding."""
    codec, tiles = RESIDUAL, Tiles(MATRICES)
    reader, payload = new_packer(codec, 99), paddle.concat(packer.residuals)
    reader.decode(bucket(codec, 0)[0], payload, 1, 1.0)
    assert payload.shape == [tiles.total * codec.tile_bytes]
    return flat(reader.values)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def payloads_of(codec, sources):
    return paddle.concat(
        [new_packer(codec, seed).encode(*bucket(codec)) for seed in range(sources)]
    )


@every_codec
@with_and_without_feedback
def test_encode(name, feedback):
    codec, values = get_codec(name), flat(gradients(0))
    packer, (pieces, nbytes) = new_packer(codec, 0, feedback), bucket(codec)
    before = kept_by(packer) if feedback else 0
    with running_as(portable=True):
        packer = packer_for(codec, packer.values, packer.residuals)
        payload = packer.encode(pieces, nbytes)
    assert isinstance(packer, TilePacker) and np.array_equal(flat(packer.values), values)
    assert payload.shape == [nbytes] and not payload.numpy()[-8:].any()
    arrived, meant = decoded(codec, payload), values + before * (values != 0)
    assert not arrived[values == 0].any() and distance(arrived, meant) < 1.2 * ERROR_LIMITS[name]
    if feedback:
        after, in_zero_tiles = kept_by(packer), slice(300 + 256, 300 + 512)
        assert np.array_equal(after[in_zero_tiles], before[in_zero_tiles])
        assert distance(after[values != 0], (meant - arrived)[values != 0]) < 0.02


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_tiles_that_the_kernels_mark_are_marked_and_padding_marks_none(name):
    codec, marks = get_codec(name), []
    for portable in (False, True):
        with running_as(portable):
            payload = new_packer(codec, 0).encode(*bucket(codec, 0))
        marks.append((payload.numpy().reshape(-1, codec.tile_bytes)[:, 3] >> 7).tolist())
    assert marks[0] == marks[1] and sum(marks[0]) == 3


@every_codec
@pytest.mark.parametrize("sources", [1, 2, 3])
@pytest.mark.parametrize("method", ["decode", "collect"])
def test_sums_are_those_of_the_kernels(name, sources, method):
    codec, results = get_codec(name), []
    payloads = payloads_of(codec, sources)
    untouched = payloads.numpy().copy()
    for portable in (False, True):
        with running_as(portable):
            packer = new_packer(codec, 7)
            getattr(packer, method)(bucket(codec)[0], payloads, sources, 0.25)
        results.append(flat(packer.values))
    assert distance(*results) < 1e-6 and np.array_equal(payloads.numpy(), untouched)


@every_codec
@with_and_without_feedback
def test_merge(name, feedback):
    codec, weight = get_codec(name), 0.25
    payloads, packer = payloads_of(codec, 3), new_packer(codec, 7, feedback)
    total = weight * sum(decoded(codec, part.clone()) for part in payloads.reshape([3, -1]))
    before = kept_by(packer) if feedback else 0
    with running_as(portable=True):
        packer = packer_for(codec, packer.values, packer.residuals)
        merged = packer.merge(bucket(codec)[0], payloads, 3, weight)
    arrived = decoded(codec, merged)
    assert not arrived[total == 0].any() and distance(arrived, total) < 1.2 * ERROR_LIMITS[name]
    if feedback:
        assert distance(kept_by(packer), before + (total - arrived) / weight) < 0.02


@with_and_without_feedback
def test_a_round_trip_tells_what_encode_would_lose_and_changes_nothing(feedback):
    codec = get_codec("int4")
    pieces, nbytes = bucket(codec)
    with running_as(portable=True):
        packer = new_packer(codec, 0, feedback)
        meant, arrived = map(flat, zip(*map(packer.round_trip, pieces)))
        payload = packer.encode(pieces, nbytes)
        sent = flat(packer.decoded_sum(piece, payload) for piece in pieces)
    assert distance(arrived, sent) < 1e-3
    assert 0.05 < distance(arrived, meant) < 1.2 * ERROR_LIMITS["int4"]


@pytest.mark.parametrize(("name", "feedback"), [("int8", False), ("int4", True)])
def test_extra_memory_is_a_few_buckets_of_fp32(name, feedback):
    codec, count, core = get_codec(name), 1 << 17, paddle.base.core
    with running_as(portable=True):
        values = paddle.randn([count])
        packer = packer_for(codec, [values], [RESIDUAL.encode(values)] * feedback)
        pieces, nbytes = [TileRange.whole(count)], codec.nbytes(count)
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        packer.decode(pieces, paddle.concat([packer.encode(pieces, nbytes)] * 2), 2, 0.5)
    buckets = (core.host_memory_stat_peak_value("Allocated", 0) - before) / (4 * count)
    assert 2 < buckets < 4.5


@every_codec
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("at", range(4))
def test_a_gap_between_the_payloads_changes_no_sum(name, portable, at):
    codec = get_codec(name)
    pieces, nbytes = bucket(codec)
    payloads, gap = payloads_of(codec, 3), Gap(at, 16)
    apart = paddle.to_tensor(np.insert(payloads.numpy(), at * nbytes, [255] * 16))
    with running_as(portable):
        plain, ours = new_packer(codec, 7), new_packer(codec, 7)
        target = paddle.zeros([32 + nbytes + 16], "uint8")
        ours.merge_into(pieces, apart, 3, gap, target, 32)
        expected = np.pad(plain.merge(pieces, payloads, 3, 1.0).numpy(), (32, 16))
        plain.collect(pieces, payloads, 3, 0.25)
        ours.collect(pieces, apart, 3, 0.25, gap)
    assert np.array_equal(target.numpy(), expected)
    assert np.array_equal(flat(ours.values), flat(plain.values))
