"""Sharded loops without a Trainer that do the unusual, on the test device."""

import gc
import math
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from random_loops import STAGE_1, WIDTH, Job, Loop, Step, run_loop
from support import WITH_FEEDBACK, as_numpy, relative_error

from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet, leave_fleet
from harness.ranks import RANK, WORLD, draws, gather, traced
from paddle_qcomm.sync.sharded.weights import _IDLE_STEPS

dist.init_parallel_env()
pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["cuda"], indirect=True),
]
USUAL = Step(1, False, None, "one", (None,) * WORLD, (), "", True, False)
SHARDED = [*STAGE_1, "stage 2", "stage 3"]


def loop_of(mode, config, *steps, models=1):
    return Loop(mode, config, False, models, mode == "split_param", steps)


def check(loop, limit):
    stock, _ = run_loop(loop, None)
    shared, exact = run_loop(loop, loop.config)
    assert len(set(gather(shared.tobytes()))) == len(set(gather(exact.tobytes()))) == 1
    assert 0 < relative_error(exact, stock) < limit


@contextmanager
def job_for(mode, config):
    if mode in STAGE_1:
        is_split = mode == "split_param"
        options = {"sharding_parallel_config": mode, **MASTER_GRADIENTS} if is_split else {}
        init_fleet(sharding="stage1", **options)
    with ExitStack() as stack:
        stack.callback(leave_fleet)
        job = Job(loop_of(mode, config, USUAL), 0, config)
        if job.sync:
            stack.callback(job.sync.close)
        yield job


def step(job, values):
    sum(output.square().mean() for output in job.model(values)).backward()
    job.wait()
    job.optimizer.step()
    job.optimizer.clear_grad()


def batch(seed):
    return paddle.to_tensor(draws(RANK, (8, WIDTH), seed))


@pytest.mark.parametrize("mode", STAGE_1)
@pytest.mark.parametrize("change", [{"extra_on": 1}, {"before": "other backward"}], ids=str)
def test_one_rank_runs_another_backward_pass(mode, change):
    check(loop_of(mode, WITH_FEEDBACK, USUAL, replace(USUAL, **change), USUAL), 0.2)


@pytest.mark.parametrize("mode", ["stage 2", "stage 3"])
def test_an_overflow_that_no_optimizer_sees_leaves_no_residual(mode):
    def moves_after(factor):
        with job_for(mode, WITH_FEEDBACK) as job:
            actor, critic = job.model(batch(0))
            (factor * actor.square().mean() + critic.square().mean() * math.inf).backward()
            job.optimizer.clear_grad()
            step(job, batch(1))
            return job.moves()

    assert np.array_equal(moves_after(1e6), moves_after(1.0))


@pytest.mark.parametrize("mode", STAGE_1)
@pytest.mark.parametrize("thaws", [False, True])
def test_quantized_weights_that_are_frozen_in_mid_run(mode, thaws):
    steps = [USUAL] * 3 + [replace(USUAL, frozen=(0, 1, 2))] * 2 + [USUAL] * thaws
    check(loop_of(mode, {"codec": "none", "weights": "int4"}, *steps), 0.1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda values: values * (np.arange(values.size) > 0).reshape(values.shape),
        lambda v: v * 0.99,
    ],
    ids=["one value", "all values"],
)
def test_edits_of_quantized_weights_do_not_add_up_errors(edit):
    def errors(config):
        with job_for("stage 2", config) as job:
            for seed in range(40):
                # The gradients do not depend on the weights, so only the transfer adds error.
                job.model(batch(0))
                weights = job.net.parameters()
                noises = [paddle.to_tensor(draws(RANK, one.shape, seed)) for one in weights]
                sum((one * noise).sum() for one, noise in zip(weights, noises)).backward()
                job.optimizer.step()
                job.optimizer.clear_grad()
                for weight in (job.net.actor.weight, job.net.critic.weight):
                    weight.set_value(edit(weight.numpy()).astype("float32"))
                yield job.moves()

    stock, ours = list(errors(None)), list(errors({"codec": "none", "weights": "int4"}))
    early, late = (np.linalg.norm(ours[at] - stock[at]) for at in (4, -1))
    assert 0 < late < 1.3 * early


def test_two_forward_passes_in_stage_3():
    check(
        loop_of("stage 3", {"codec": "int8"}, *[replace(USUAL, passes="forward twice")] * 3), 0.03
    )


@pytest.mark.parametrize("mode", ["stage 2", "stage 3"])
def test_two_models_in_one_loop(mode):
    config = {"codec": "int8", "weights": "int8"}
    check(loop_of(mode, config, USUAL, USUAL, USUAL, models=2), 0.05)


@pytest.mark.parametrize("mode", ["stage 2", "stage 3"])
def test_a_model_keeps_its_own_sync_while_others_open_and_close(mode):
    def floats_sent(job):
        with traced() as calls:
            step(job, batch(0))
        return sum(size for _, dtype, size in calls if dtype.startswith("float"))

    config = {"codec": "int8", "weights": "int8"}
    stock, first, second = (Job(loop_of(mode, config), 0, one) for one in (None, config, config))
    plain = floats_sent(stock)
    assert max(floats_sent(first), floats_sent(second)) < 0.1 * plain
    first.sync = first.sync.close()
    assert floats_sent(second) < 0.1 * plain < floats_sent(first)
    second.sync = second.sync.close()
    assert floats_sent(second) > 0.5 * plain


@pytest.mark.parametrize("mode", ["GradSync", *SHARDED])
def test_a_step_leaves_no_more_objects_behind_than_stocks(mode):
    def growth(config):
        with job_for(mode, config) as job:
            job.wait = job.wait if config else lambda: None
            values, counts = batch(0), []
            for _ in range(2):
                for _ in range(15):
                    step(job, values)
                gc.collect()
                counts.append(sum(type(found) is list for found in gc.get_objects()))
        return counts[1] - counts[0]

    assert growth(WITH_FEEDBACK) <= growth(None) + 5


def test_the_plans_for_weights_that_no_longer_travel_are_dropped():
    with job_for("stage 1", {"codec": "int8"}) as job:
        weights, values = job.net.trunk.parameters(), batch(0)
        for pattern in range(4 * _IDLE_STEPS):
            for bit, weight in enumerate(weights):
                weight.trainable = not pattern >> bit & 1
            step(job, values)
        assert len(job.sync._strategy.weights._slices) <= _IDLE_STEPS
        assert len(set(gather(b"".join(as_numpy(one).tobytes() for one in weights)))) == 1


def test_one_rank_loads_a_state_and_the_others_none():
    config = {"codec": "int8", "weights": "none"}
    with job_for("stage 2", config) as job:
        for seed in range(3):
            step(job, batch(seed))
        state = job.sync.state_dict()
    with job_for("stage 2", config) as job:
        if RANK == 0:
            job.sync.set_state_dict(state)
        for seed in range(11):
            step(job, batch(seed))
        assert gather(job.sync.stats.steps) == [14, *[11] * (WORLD - 1)]


def test_the_step_after_a_skipped_first_one_is_measured():
    with job_for("stage 2", "int8") as job:
        sum(output.sum() for output in job.model(batch(0) * math.inf)).backward()
        job.optimizer.clear_grad()
        assert "actor.weight" not in job.sync.per_weight_errors()
        step(job, batch(1))
        assert "actor.weight" in job.sync.per_weight_errors()
