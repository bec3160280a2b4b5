"""The estimate from one gradient, against the error over each value's true size."""

import numpy as np
import paddle
import pytest

from paddle_qcomm import get_codec
from paddle_qcomm.codecs.pieces import Matrix
from paddle_qcomm.compression.protection.ladder import ladder_for
from paddle_qcomm.compression.protection.weight_error import estimate


def every(period, count, factor):
    return np.where(np.arange(count) % period, 1.0, factor)


def used_rows(count):
    return np.where(np.arange(count) % 5, 0.0, 10.0 ** (np.arange(count) % 7))


SIZES = {
    "even matrix": np.ones((200, 300)),
    "large columns": np.ones((192, 1)) * every(12, 256, 100),
    "large rows": every(12, 384, 100)[:, None] * np.ones(12),
    "LoRA's A": every(100, 576, 100)[:, None] * np.ones(8),
    "convolution": np.ones((64, 1, 3, 3)) * every(8, 32, 50)[:, None, None],
    "stacked experts": np.ones((4, 64, 1)) * every(12, 96, 100),
    "even vector": np.ones(2048),
    "vector": every(12, 2048, 100),
    "embedding": used_rows(500)[:, None] * np.ones(128),
    "larger than a band": np.ones((1500, 1)) * every(12, 512, 100),
}


def gradient_of(sizes):
    return (sizes * np.random.default_rng(0).standard_normal(sizes.shape)).astype(np.float32)


def true_error(values, sizes, codec):
    lost = codec.decode(codec.encode(paddle.to_tensor(values)), values.shape).numpy() - values
    return np.sqrt(np.mean((lost[sizes > 0] / sizes[sizes > 0]) ** 2))


def estimated(values, shape, codec, first=0):
    flat = paddle.to_tensor(values.ravel())
    return estimate(flat, shape, Matrix(1, values.size), [codec], first).errors


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("kind", SIZES)
def test_the_estimate_is_within_a_factor_of_two(kind, name):
    sizes, codec = SIZES[kind], get_codec(name)
    values = gradient_of(sizes)
    (found,) = estimated(values, sizes.shape, codec)
    assert 0.5 < found / true_error(values, sizes, codec) < 2


def estimates_of_steps(gradients, codec):
    found, profile = [], None
    for values in gradients:
        flat, matrix = paddle.to_tensor(values.astype(np.float32).ravel()), Matrix(1, values.size)
        (error,), _, profile = estimate(flat, values.shape, matrix, [codec], profile=profile)
        found.append(error)
    return found


@pytest.mark.parametrize("shape", [(64, 512), (512, 16)])
def test_earlier_samples_even_out_what_a_batch_leaves_small_by_chance(shape):
    draw, lines = (
        np.random.default_rng(0).standard_normal,
        [size // 512 * 511 + 1 for size in shape],
    )
    found = estimates_of_steps(
        [draw(shape) * np.exp(draw(lines)) for _ in range(6)], get_codec("int8")
    )
    assert found[0] > 0.03 and max(found[3:]) < 0.6 * found[0]


@pytest.mark.parametrize("large", [1, 11], ids=["a few grow", "most grow"])
def test_earlier_samples_do_not_hide_a_real_change(large):
    sizes = np.ones((64, 1)) * np.where(np.arange(512) % 12 < large, 100, 1)
    gradients, codec = (
        [*[gradient_of(np.ones(sizes.shape))] * 4, gradient_of(sizes)],
        get_codec("int8"),
    )
    found = estimates_of_steps(gradients, codec)
    assert found[-1] > true_error(gradients[-1], sizes, codec) / 4.2 > 4 * found[-2]


def test_a_shard_that_starts_inside_a_row():
    sizes, codec = SIZES["large columns"], get_codec("int8")
    values, own = (one.ravel()[1000:30000] for one in (gradient_of(sizes), sizes))
    (found,) = estimated(values, sizes.shape, codec, first=1000)
    assert found == pytest.approx(true_error(values, own, codec), rel=0.1)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_gradients_own_scale_does_not_count(scale):
    values, codec = gradient_of(SIZES["large rows"]), get_codec("int8")
    expected = estimated(values, values.shape, codec)
    assert estimated(values * scale, values.shape, codec) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(64, 64), (300,)])
def test_zeros_and_overflows_tell_nothing(value, shape):
    values = gradient_of(np.ones(shape)) * bool(value)
    values.flat[5] = value
    assert estimated(values, shape, get_codec("int8")) == []


def test_a_ladder_leads_to_bf16_unless_a_rule_has_fixed_the_codec():
    def names(*given):
        return [codec.name for codec in ladder_for(*given).codecs]

    assert names(get_codec("int4")) == ["int4", "int8", "bf16"]
    assert names(get_codec("int8")) == ["int8", "bf16"]
    assert names(get_codec("int4"), True) == ["int4"]
    ladder = ladder_for(get_codec("int4"))
    assert [ladder.rung_for(errors) for errors in [(0.2, 0.01), (0.9, 0.05), (5, 0.4)]] == [0, 1, 2]
