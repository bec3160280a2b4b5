import re
import tracemalloc

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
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
from harness.ranks import ON_DEVICE, RANK, WORLD, digest, draws, gather
from paddle_qcomm.paddle_compat import recycling

dist.init_parallel_env()
SHAPES = {"big": (300, 70), "odd": (131,), "tiny": (3,), "square": (64, 64)}


class Weights(nn.Layer):
    """A model whose gradients are whatever `backward` is told."""

    def __init__(self, shapes=SHAPES, dtype="float32"):
        super().__init__()
        for name, shape in shapes.items():
            start = nn.initializer.Constant(RANK + 1.0)
            setattr(
                self, name, self.create_parameter(shape, dtype=dtype, default_initializer=start)
            )

    def forward(self, gradients):
        return sum(
            (getattr(self, name).astype("float32") * paddle.to_tensor(gradient)).sum()
            for name, gradient in gradients.items()
        )

    def backward(self, **gradients):
        self(gradients).backward()

    def gradients(self):
        return [parameter.grad for parameter in self.parameters()]


def of_rank(rank, seed=0):
    return {name: draws(rank, shape, seed) for name, shape in SHAPES.items()}


def worst_error(model, seeds=(0,), attribute="grad"):
    return max(
        relative_error(
            as_numpy(getattr(getattr(model, name), attribute)),
            sum(of_rank(rank, seed)[name] for rank in range(WORLD) for seed in seeds) / WORLD,
        )
        for name in SHAPES
    )


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("bucket_mb", [0.001, 25])
@pytest.mark.parametrize(
    ("codec", "dtype", "limit"),
    [
        ("int8", "float32", 0.012),
        ("int8", "bfloat16", 0.013),
        ("int8", "float16", 0.012),
        ("int8", "float64", 1e-6),
        ("none", "float32", 1e-6),
        ("none", "bfloat16", 0.006),
    ],
)
def test_averages(codec, dtype, limit, bucket_mb):
    model = Weights(dtype=dtype)
    sync = qcomm.GradSync(model, {"codec": codec, "bucket_mb": bucket_mb})
    model.backward(**of_rank(RANK))
    sync.wait()
    assert worst_error(model) < limit
    assert_same_on_all_ranks(*model.gradients())


@needs_peers
def test_broadcasts_weights_and_buffers_but_no_bool_and_no_expert():
    model = Weights()
    model.register_buffer("mask", paddle.to_tensor([RANK == 0, RANK != 0]))
    model.tiny.no_sync = True
    with recorded_calls() as calls:
        sync = qcomm.GradSync(model)
        model.backward(**of_rank(RANK))
        sync.wait()
    assert (model.big == 1).all() and model.mask.tolist() == [True, False]
    assert (model.tiny == RANK + 1).all()
    assert model.tiny.grad.tolist() == of_rank(RANK)["tiny"].tolist()
    assert {dtype for _, dtype in calls} == {"uint8", "int32", "float32"}


@needs_peers
def test_accumulation_sends_nothing_until_the_last_micro_batch():
    model = Weights()
    sync = qcomm.GradSync(model)
    with recorded_calls() as calls, sync.no_sync():
        for seed in (1, 2):
            model.backward(**of_rank(RANK, seed))
            sync.wait()
    model.backward(**of_rank(RANK))
    sync.wait()
    assert not calls and worst_error(model, seeds=(0, 1, 2)) < 0.012


@needs_peers
@pytest.mark.parametrize("master", [False, True])
def test_unused_parameters(master):
    model, attribute = Weights(), "main_grad" if master else "grad"
    if master:
        MixPrecisionLayer(model, "bfloat16")
    sync = qcomm.GradSync(model)
    branch = {0: ["big"], 1: ["odd", "tiny"]}.get(RANK)
    if branch:  # Further ranks run no backward pass at all.
        model.backward(**{name: of_rank(RANK)[name] for name in branch})
    with recorded_calls() as calls:
        sync.wait()
    assert getattr(model.square, attribute) is None
    for rank, name in [(0, "big"), (1, "odd"), (1, "tiny")]:
        got = as_numpy(getattr(getattr(model, name), attribute))
        assert relative_error(got, of_rank(rank)[name] / WORLD) < 0.012
    point_to_point = {"send": "swap", "recv": "swap"}
    order = [(point_to_point.get(name, name), dtype) for name, dtype in calls]
    assert all(other == order for other in gather(order))


@needs_peers
def test_a_second_wait_syncs_only_what_has_changed():
    model = Weights()
    sync = qcomm.GradSync(model)
    model.backward(**of_rank(RANK))
    sync.wait()
    once = digest(*model.gradients()), sync.stats.bytes_sent
    sync.wait()
    assert (digest(*model.gradients()), sync.stats.bytes_sent) == once
    model.big.grad.set_value(of_rank(RANK)["big"])
    sync.wait()
    assert worst_error(model) < 0.02


def test_a_parameter_that_is_unfrozen_later_is_synced():
    model = Weights()
    model.big.stop_gradient = True
    sync = qcomm.GradSync(model)
    model.backward(**of_rank(RANK))
    sync.wait()
    assert model.big.grad is None
    model.clear_gradients()
    model.big.stop_gradient = False
    model.backward(**of_rank(RANK))
    sync.wait()
    assert worst_error(model) < 0.012


def test_the_strided_gradient_of_a_transposed_weight():
    model = Weights()
    sync = qcomm.GradSync(model)
    (model.big.T * paddle.to_tensor(of_rank(RANK)["big"].T.copy())).sum().backward()
    assert not model.big.grad.is_contiguous()
    sync.wait()
    expected = sum(of_rank(rank)["big"] for rank in range(WORLD)) / WORLD
    assert relative_error(as_numpy(model.big.grad), expected) < 0.012


@pytest.mark.usefixtures("backend")
def test_neighbors_share_neither_scale_nor_nan():
    model = Weights(dict.fromkeys(["huge", "small", "broken", "after"], (100,)))
    sync = qcomm.GradSync(model)
    values = draws(0, 100)
    broken = values * (np.nan if RANK == WORLD - 1 else 1)
    model.backward(huge=values * 1e6, small=values * 1e-6, broken=broken, after=values)
    sync.wait()
    assert relative_error(as_numpy(model.small.grad), values * 1e-6) < 0.013
    assert relative_error(as_numpy(model.after.grad), values) < 0.013
    assert not np.isfinite(model.broken.grad.numpy()).any()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("width", [8, 96, 128, 200])
def test_untouched_embedding_rows_stay_zero(width):
    model = nn.Embedding(50, width)
    sync = qcomm.GradSync(model, {"bucket_mb": 0.002})
    (
        model(paddle.to_tensor([3 * RANK + 1])) * paddle.to_tensor(draws(RANK, width))
    ).sum().backward()
    sync.wait()
    gradient = model.weight.grad.numpy()
    assert np.flatnonzero(gradient.any(axis=1)).tolist() == list(range(1, 3 * WORLD, 3))
    assert relative_error(gradient[1], draws(0, width) / WORLD) < 0.013


@needs_peers
def test_warm_up_is_exact_and_its_position_is_state():
    def step(sync, model):
        model.clear_gradients()
        model.backward(**of_rank(RANK))
        sync.wait()
        return worst_error(model) < 1e-6

    first, second = Weights(), Weights()
    sync, resumed = (qcomm.GradSync(model, {"warmup_steps": 3}) for model in (first, second))
    assert [step(sync, first), step(sync, first)] == [True, True]
    resumed.set_state_dict(sync.state_dict())
    assert [step(resumed, second), step(resumed, second)] == [True, False]
    assert 0.003 < resumed.stats.error < 0.008
    with pytest.raises(ValueError, match="not version 99"):
        resumed.set_state_dict({"version": 99})


@needs_peers
@cpu_only
def test_takes_over_from_data_parallel_until_closed():
    model = Weights({"big": (1000, 1000)})
    wrapped, gradients = paddle.DataParallel(model), {"big": draws(RANK, (1000, 1000))}
    sync = qcomm.GradSync(wrapped)
    ours = bytes_for(lambda: (wrapped(gradients).backward(), sync.wait()))
    sync.close()
    assert 0.25 < ours / bytes_for(lambda: wrapped(gradients).backward()) < 0.27
    assert sync.stats.bytes_sent / sync.stats.steps * WORLD == pytest.approx(ours, rel=0.03)
    with pytest.raises(RuntimeError, match="closed"):
        sync.wait()


@needs_peers
@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        (SHAPES, "none", "codec = int8; rank 1: codec = none"),
        (SHAPES, "missing.yaml", "rank 1: missing.yaml: no such file"),
        ({**SHAPES, "odd": (5,)}, "int8", "[131]); rank 1: odd (float32, [5])"),
        ({**SHAPES, "extra": (5,)}, "int8", "no further parameter; rank 1: extra"),
    ],
)
def test_a_rank_that_differs_is_named_on_every_rank(shapes, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        qcomm.GradSync(*((Weights(shapes), config) if RANK == 1 else (Weights(), "int8")))


@pytest.mark.skipif(not ON_DEVICE, reason="Paddle shards on devices only")
def test_a_sharded_model_is_refused():
    model = nn.Linear(4, 4)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    sharded, *_ = paddle.distributed.sharding.group_sharded_parallel(model, optimizer, "os_g")
    with pytest.raises(NotImplementedError, match="sharded model and its `optimizer=`"):
        qcomm.GradSync(sharded)


@needs_peers
@cpu_only
@pytest.mark.parametrize("others", ["sparse", "unused", "dense"])
def test_a_sparse_gradient_is_averaged_exactly(others):
    def gradient_on(rank, model):
        ids = paddle.to_tensor([rank, 7, 7, 40][: 2 + rank])
        if rank == 0 or others != "unused":
            rows = nn.functional.embedding(
                ids, model.weight, sparse=rank == 0 or others == "sparse"
            )
            (rows * paddle.to_tensor(draws(rank, rows.shape))).sum().backward()

    model, reference = nn.Embedding(50, 128, sparse=True), nn.Embedding(50, 128)
    sync, optimizer = qcomm.GradSync(model, "none"), paddle.optimizer.SGD(1.0, model.parameters())
    for _ in range(2):
        before = as_numpy(model.weight)
        gradient_on(RANK, model)
        sync.wait()
        assert model.weight.grad.is_selected_rows() == (others != "dense")
        optimizer.step()
        optimizer.clear_grad()
    start = as_numpy(reference.weight)
    for rank in range(WORLD):
        gradient_on(rank, reference)
    paddle.optimizer.SGD(1 / WORLD, reference.parameters()).step()
    expected = start - as_numpy(reference.weight)
    np.testing.assert_allclose(before - as_numpy(model.weight), expected, atol=1e-5)
    assert_same_on_all_ranks(model.weight)


@needs_peers
@cpu_only
@pytest.mark.parametrize("codec", ["int8", "int4", "adaptive", "none"])
def test_extra_memory_is_about_three_buckets(codec):
    model = Weights({f"w{number}": (100_000,) for number in range(40)})
    sync = qcomm.GradSync(model, {"codec": codec, "bucket_mb": 1})
    for parameter in model.parameters():
        parameter.grad = paddle.ones_like(parameter)
    sync.wait()  # The first step also measures the error,
    sync.wait()  # and the second looks for an optimizer.
    recycling._kept.clear()
    core = paddle.base.core
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    before = core.host_memory_stat_current_value("Allocated", 0)
    tracemalloc.start()
    sync.wait()
    _, in_numpy = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    in_paddle = core.host_memory_stat_peak_value("Allocated", 0) - before
    assert 2**17 < in_numpy + in_paddle < 3 * 2**20


@pytest.mark.skipif(WORLD > 1, reason="one rank")
def test_one_rank_does_nothing():
    model = Weights()
    sync = qcomm.GradSync(model)
    model.backward(**of_rank(0))
    sync.wait()
    assert worst_error(model) == 0 and sync.stats.bytes_sent == 0
