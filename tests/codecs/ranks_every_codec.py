import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from codec_limits import ERROR_LIMITS, EVERY_CODEC
from paddle import nn
from ranks_collectives import mine, total
from ranks_grad_sync import Weights
from support import (
    as_numpy,
    assert_same_on_all_ranks,
    bytes_for,
    cpu_only,
    needs_peers,
    recorded_calls,
    relative_error,
)

import paddle_qcomm as qcomm
from harness.ranks import RANK, WORLD, digest, draws

dist.init_parallel_env()
pytestmark = needs_peers
every_codec = pytest.mark.parametrize("codec", EVERY_CODEC)
on_both_backends = pytest.mark.usefixtures("backend")


def limit(codec):
    """For a value that is quantized twice."""
    return 1.5 * ERROR_LIMITS[codec] + 1e-6


@every_codec
@on_both_backends
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_all_reduce(codec, dtype):
    first, second = mine(30_011, dtype), mine(30_011, dtype)
    config = {"codec": codec, "bucket_mb": 0.06}
    qcomm.all_reduce(first, codec=config)  # A config's first call also compares it between ranks.
    with recorded_calls() as calls:
        qcomm.all_reduce(second, codec=config)
    rounding = 0.003 * (dtype == "bfloat16")
    assert relative_error(as_numpy(first), total(30_011, dtype)) < limit(codec) + rounding
    assert digest(first) == digest(second)
    assert codec == "none" or {dtype for _, dtype in calls} == {"uint8"}
    assert_same_on_all_ranks(first)


@every_codec
@on_both_backends
def test_parameters_share_neither_scale_nor_nan(codec):
    sizes = {"huge": 1e3, "small": 1e-3, "zero": 0, "after": 1}
    if codec != "fp16":
        sizes.update(huge=1e37, small=1e-30)
    model, values = Weights(dict.fromkeys([*sizes, "broken"], (2000,))), draws(0, 2000)
    sync, broken = qcomm.GradSync(model, codec), values.copy()
    broken[1234] = -np.inf if RANK == WORLD - 1 else 0
    model.backward(broken=broken, **{name: values * size for name, size in sizes.items()})
    sync.wait()
    assert not model.zero.grad.numpy().any() and not np.isfinite(model.broken.grad.numpy()[1234])
    for name in ("huge", "small", "after"):
        # adaptive leaves two bits to a parameter that is small beside the others.
        allowed = 0.5 if codec == "adaptive" else limit(codec)
        assert relative_error(as_numpy(getattr(model, name).grad) / sizes[name], values) < allowed
    assert_same_on_all_ranks(*model.gradients())


@on_both_backends
@pytest.mark.parametrize("codec", [codec for codec in EVERY_CODEC if codec != "linear8"])
def test_untouched_tokens_stay_zero_in_embedding_and_head(codec):
    model = nn.LayerDict({"table": nn.Embedding(300, 200), "head": nn.Linear(200, 300)})
    sync, token = qcomm.GradSync(model, {"codec": codec, "bucket_mb": 0.1}), 7 * RANK + 1
    model["head"](model["table"](paddle.to_tensor([token])))[0, token].backward()
    expected = [model["table"].weight.grad.clone(), model["head"].weight.grad.contiguous().clone()]
    sync.wait()
    for exact, layer, axis in zip(expected, model.values(), (1, 0)):
        dist.all_reduce(exact)
        got = as_numpy(layer.weight.grad)
        assert np.flatnonzero(got.any(axis=axis)).tolist() == list(range(1, 7 * WORLD, 7))
        if codec not in ("uniform8bit", "quantile8bit"):  # To them, these rows are outliers.
            assert relative_error(got, as_numpy(exact) / WORLD) < limit(codec)


def uneven(rank, count):
    """Blocks whose sizes differ as those of a transformer's gradient do."""
    sizes = np.exp(1.5 * draws(WORLD, (count // 128, 1)) + 0.3 * draws(rank, (count // 128, 1), 1))
    return (draws(rank, (count // 128, 128)) * sizes).ravel()


@cpu_only
def test_adaptive_halves_the_error_of_int4_on_fewer_bytes():
    count, errors, bits = 1 << 22, {}, {}
    values = uneven(RANK, count)
    expected = sum(uneven(rank, count) for rank in range(WORLD))
    for codec in ("int4", "adaptive"):
        sent = bytes_for(
            lambda codec=codec: qcomm.all_reduce(paddle.to_tensor(values), codec=codec)
        )
        bits[codec], tensor = sent * 8 / count / (2 * (WORLD - 1)), paddle.to_tensor(values)
        qcomm.all_reduce(tensor, codec=codec)
        errors[codec] = relative_error(as_numpy(tensor), expected)
    assert 4.25 < bits["int4"] < 4.3 and 3.95 < bits["adaptive"] < 4.05
    assert errors["adaptive"] < errors["int4"] / 2


@on_both_backends
@pytest.mark.parametrize("touched", [0, 1, 130])
def test_adaptive_with_almost_nothing_to_send(touched):
    values = np.zeros(20_000, np.float32)
    values[len(values) - touched :] = RANK == 1
    tensor = paddle.to_tensor(values)
    qcomm.all_reduce(tensor, codec="adaptive")
    assert np.abs(tensor.numpy() - (np.arange(20_000) >= 20_000 - touched)).max() < 0.05
    assert not tensor.numpy()[:19_800].any()


@on_both_backends
@pytest.mark.parametrize("codec", ["int8", "int4", "adaptive", "bf16"])
def test_a_finite_average_stays_finite_and_an_overflow_reaches_all(codec):
    def reduced(value, op):
        tensor = paddle.full([4096], value, "float16")
        qcomm.all_reduce(tensor, op, codec=codec)
        return as_numpy(tensor)

    for value in (50_000, 65_504):
        assert abs(reduced(value, dist.ReduceOp.AVG).mean() / value - 1) < 0.1
    assert np.isinf(reduced(50_000, dist.ReduceOp.SUM)).mean() > 0.9
    assert not np.isfinite(reduced(1 if RANK else np.inf, dist.ReduceOp.AVG)).any()


@on_both_backends
@pytest.mark.parametrize("codec", ["int8", "int4", "adaptive", "fp8"])
def test_zeros_on_all_ranks_stay_zero_with_error_feedback(codec):
    model = Weights({"table": (9, 96)})
    sync = qcomm.GradSync(model, {"codec": codec, "error_feedback": True})
    for step in range(4):
        # The first step is dense, and leaves residuals. Ranks also have zeros of their own.
        is_used = (draws(9, (9, 96), step) > 0) & (np.arange(9)[:, None] < 5) | (step == 0)
        gradients = [draws(rank, (9, 96), step).clip(-0.5) + 0.5 for rank in range(WORLD)]
        model.backward(table=gradients[RANK] * is_used)
        sync.wait()
        got = as_numpy(model.table.grad)
        assert not got[~is_used].any()
        assert relative_error(got, np.mean(gradients, 0) * is_used) < 0.35
        model.clear_gradients()
    sync.close()
