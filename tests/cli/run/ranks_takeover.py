"""Loops that know nothing of us, on the test device under `qcomm run -- fleetrun`."""

import gc

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet, sharding
from paddle.distributed.fleet.utils.hybrid_parallel_util import (
    fused_allreduce_gradients,
    fused_allreduce_gradients_with_group,
)
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from sharded_checks import Given, noise
from support import as_numpy, relative_error

from harness.jobs.fleets import init_fleet, leave_fleet
from harness.ranks import WORLD, gather, traced
from paddle_qcomm.compression import tuner
from paddle_qcomm.sync.takeover import Takeover

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
STEPS = 4


def check(model, step):
    """Each step moves the weights by the mean of the ranks' noise, on few bytes."""
    step()
    with traced() as calls:
        for _ in range(STEPS - 1):
            step()
    if hasattr(model, "get_all_parameters"):
        model.get_all_parameters()
    for weight in model.parameters()[1:]:
        every = [
            noise(call + 1, weight.shape, rank) for call in range(STEPS) for rank in range(WORLD)
        ]
        assert 1e-4 < relative_error(-as_numpy(weight), np.sum(every, axis=0) / WORLD) < 0.01
    values = sum(int(np.prod(weight.shape)) for weight in model.parameters())
    return sum(gather(sum(size for _, dtype, size in calls if dtype != "-"))) / (STEPS - 1) / values


def stepper(model, optimizer, before_update=lambda: None):
    def step():
        model(paddle.ones([1]), None).backward()
        before_update()
        optimizer.step()
        optimizer.clear_grad()

    return step


def sgd(model):
    return paddle.optimizer.SGD(1.0, model.parameters())


def test_data_parallel(backend):
    model = paddle.DataParallel(Given(noise))
    assert check(model, stepper(model, sgd(model))) < 0.27 * 8


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_manual_all_reduce(is_wrapped, backend):
    inner = Given(noise)
    model = paddle.DataParallel(inner) if is_wrapped else inner
    step = stepper(inner, sgd(model), lambda: fused_allreduce_gradients(model.parameters(), None))
    assert check(model, step) < 0.27 * 8


def test_a_manual_sum_stays_a_sum(backend):
    model = Given(lambda call, shape: np.ones(shape, np.float32))
    model(None, None).backward()
    fused_allreduce_gradients_with_group(model.parameters(), None, scale=1.0)
    assert all((weight.grad == WORLD).all() for weight in model.parameters())


def test_model_fit(backend):
    model = Given(noise)
    job = paddle.Model(model)
    job.prepare(sgd(model), loss=lambda output, label: output)
    batch = [paddle.ones([1]), paddle.ones([1]), paddle.ones([1])]
    job._inputs = [paddle.static.InputSpec([1])] * 2
    assert check(model, lambda: job.fit([batch], verbose=0)) < 0.27 * 8


def test_fleets_data_parallel(backend):
    fleet.init(is_collective=True)
    model = Given(noise)
    optimizer, model = fleet.distributed_optimizer(sgd(model)), fleet.distributed_model(model)
    assert check(model, stepper(model, optimizer)) < 0.27 * 8
    leave_fleet()


# Stock sends 8 bytes for each value in stages 1 and 2, and 16 in stage 3. Half are weights.
@pytest.mark.parametrize(("level", "most"), [("os_g", 0.7 * 8), ("p_g_os", 0.6 * 16)])
def test_group_sharded_parallel(level, most, backend):
    model = Given(noise)
    model, optimizer, _ = sharding.group_sharded_parallel(model, sgd(model), level)
    assert check(model, stepper(model, optimizer)) < most


@pytest.mark.parametrize("option", ["", "split_param", "enable_stage1_tensor_fusion"])
def test_fleets_sharded_optimizer(option, backend):
    masters = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
    init_fleet(sharding="stage1", sharding_parallel_config=option, **masters)
    model = Given(noise)
    if option == "split_param":  # It needs master gradients.
        model = fleet.distributed_model(MixPrecisionLayer(model, "bfloat16"))
        optimizer = fleet.distributed_optimizer(MixPrecisionOptimizer(sgd(model)))
    else:
        optimizer, model = fleet.distributed_optimizer(sgd(model)), fleet.distributed_model(model)
    assert check(model, stepper(model, optimizer)) < 0.7 * 8


def test_auto_hands_back_to_paddles_reducer(backend, monkeypatch):
    leave_fleet()
    (takeover,) = [one for one in gc.get_objects() if type(one) is Takeover]
    monkeypatch.setattr(takeover, "_source", "auto")
    monkeypatch.setattr(tuner, "cheapest", lambda times: "none")
    model = paddle.DataParallel(Given(noise))
    step, weight = stepper(model, sgd(model)), model.parameters()[-1]
    for _ in range(9):
        step()
    for one in model.parameters():  # As a GAN freezes its critic, just after the choice.
        one.stop_gradient = True
    model(paddle.ones([1]), None)
    for one in model.parameters():
        one.stop_gradient = False
    before = as_numpy(weight)
    with traced() as calls:
        step()
    assert isinstance(model._reducer, paddle.base.core.EagerReducer)
    assert {call[:2] for call in calls if call[1] != "-"} == {("all_reduce", "float32")}
    mean = np.mean([noise(11, weight.shape, rank) for rank in range(WORLD)], axis=0)
    assert relative_error(before - as_numpy(weight), mean) < 1e-5
