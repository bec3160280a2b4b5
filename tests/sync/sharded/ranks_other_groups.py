"""Experts, sep parallel, and sharding without a Trainer, on four ranks of the test device."""

import functools
import math

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet, sharding
from sharded_checks import SHORT, Given, mode, noise, run
from support import WITH_FEEDBACK, as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.jobs.fleets import init_fleet, leave_fleet
from harness.ranks import RANK, gather

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


@functools.cache
def expert_group():
    return [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][RANK % 2]


def with_experts():
    """Ranks 0 and 2 hold one expert, and ranks 1 and 3 another, under another name."""
    model = Given(lambda call, shape: noise(0, shape))
    expert = model.create_parameter(
        [500, 200], default_initializer=paddle.nn.initializer.Constant(0)
    )
    expert.color, expert.no_sync = {"color": "moe_expert", "group": expert_group()}, True
    model.add_parameter(f"expert{RANK % 2}", expert)
    return model


def compare(options, most):
    stock, ours = (run(door, "int8", options, sgd=1.0) for door in ("stock", "callback"))
    assert 1e-4 < relative_error(ours.weights, stock.weights) < 0.01
    assert ours.watch.bytes_per_step < most * stock.watch.bytes_per_step
    return ours


def test_experts_are_compressed_over_their_own_group(backend):
    options = mode(1, "split_param", make_model=with_experts)
    ours = compare(options, 0.65)
    everyone = gather(ours.weights.tobytes())
    assert everyone[:2] == everyone[2:] and everyone[0] != everyone[1]
    sizes = {size for call, dtype, size in ours.calls if dtype == "float32"}
    assert max(sizes, default=0) < 1000  # Neither the expert's gradient nor its weights.


@pytest.mark.parametrize(
    "options",
    [
        SHORT,
        mode(1, sharding_parallel_degree=2),
        mode(1, "split_param", sharding_parallel_degree=2),
    ],
    ids=["x data", "x stage 1", "x split_param"],
)
@pytest.mark.parametrize("kind", ["sep", "context"])
def test_ranks_that_share_a_sequence_add_their_gradients(kind, options, backend):
    options = {**options, f"{kind}_parallel_degree": 2, "split_inputs_sequence_dim": False}
    init_fleet(**options)
    ours = compare({**options, "make_model": functools.partial(Given, noise)}, 0.5)
    assert len(set(gather(ours.weights.tobytes()))) == 1


@pytest.mark.parametrize("level", ["fleet", "os_g", "p_g_os"])
def test_grad_sync_under_sharding_survives_a_step_that_the_loop_skips(level, backend):
    def gradient(call, shape):
        return noise(call, shape) + (math.inf if (call, RANK) == (2, 0) else 0)

    leave_fleet()
    model = Given(gradient)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters())
    if level == "fleet":
        init_fleet(sharding="stage1")
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    else:
        model, optimizer, _ = sharding.group_sharded_parallel(model, optimizer, level)
    sync = qcomm.GradSync(model, WITH_FEEDBACK, optimizer=optimizer)
    with pytest.raises(ValueError, match="turned on twice"):
        qcomm.GradSync(model, WITH_FEEDBACK, optimizer=optimizer)
    for call in range(1, 5):
        model(paddle.ones([1]), None).backward()
        sync.wait()
        if call != 2:
            optimizer.step()
        elif level == "p_g_os":
            optimizer.update_slice()  # As its loss scaler does.
        optimizer.clear_grad()
    sync.close()
    if level == "p_g_os":
        model.get_all_parameters()
    weight = model.parameters()[-1]
    every = [noise(call, weight.shape, rank) for call in (1, 3, 4) for rank in range(4)]
    assert 1e-3 < relative_error(-as_numpy(weight), np.sum(every, axis=0) / 4) < 0.1
    assert sync.stats.steps == 3 and sync.stats.ratio > 7
