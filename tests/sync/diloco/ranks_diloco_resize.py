"""Islands come and go between runs of a plain loop, on three ranks."""

import functools

import numpy as np
import paddle.distributed as dist
import pytest
from ranks_diloco import Job, diloco
from support import as_numpy, assert_same_on_all_ranks, gloo_subgroup, silence

import paddle_qcomm as qcomm
from harness.ranks import RANK, digest, draws, gather

dist.init_parallel_env()
SHAPES = {"first": (500,), "second": (20, 25)}
# After 6 steps, both weights have momentum and have moved again, and `first` is on its way.
CONFIG, STOP = diloco("int4", fragments=2, delay=1), 6


@functools.cache
def two_ranks():
    return gloo_subgroup([0, 1])


def job_on(ranks, config=CONFIG, adam=True):
    return Job(config, SHAPES, adam, group=two_ranks() if ranks == 2 else None)


def states_of(ranks, **options):
    """By rank, on all three."""
    two_ranks()
    state = None
    if ranks > RANK:
        job = job_on(ranks, **options).run(STOP)
        state = qcomm.unpack(qcomm.pack(job.sync.state_dict(), "none"), "numpy")
        job.sync.finish()
        job.sync.close()
    return gather(state)


def outer_state(job):
    return qcomm.unpack(qcomm.pack(job.sync.state_dict()["diloco"], "none"), "numpy")


def assert_same_anchor_and_momentum(job, saved):
    state = outer_state(job)
    assert len(saved["momenta"]) == 2 and list(saved["averages"]) == ["first"]
    for key in ("anchors", "momenta", "averages", "steps", "due"):
        np.testing.assert_equal(state[key], saved[key])
    return state


@pytest.mark.parametrize("has_a_copy", [True, False])
def test_two_islands_go_on_as_three(has_a_copy):
    states, job = states_of(2), job_on(3)
    saved = states[RANK % 2]["diloco"]
    if has_a_copy or RANK < 2:
        job.sync.set_state_dict(states[RANK % 2])
    with (
        silence()
        if has_a_copy
        else pytest.warns(UserWarning, match="starts rank 2 from the anchor")
    ):
        job.sync.wait()
    state = assert_same_anchor_and_momentum(job, saved)
    weights = saved["anchors"] if RANK == 2 else saved["replica"]["weights"]
    np.testing.assert_equal(state["replica"]["weights"], weights)
    np.testing.assert_equal(state["replica"]["optimizer"], saved["replica"]["optimizer"])
    assert bool(job.sync.state_dict()["error_feedback"]) == (RANK < 2)
    job.run(4).end()


def test_three_islands_go_on_as_two():
    states = states_of(3)
    if RANK < 2:
        job = job_on(2)
        job.sync.set_state_dict(states[RANK])
        with silence():
            job.sync.wait()
        state = assert_same_anchor_and_momentum(job, states[2]["diloco"])
        np.testing.assert_equal(state["replica"], states[RANK]["diloco"]["replica"])
        job.run(4).sync.finish()
        job.sync.close()
    ends = gather(digest(*job.model.parameters()) if RANK < 2 else None)
    assert ends[0] == ends[1]


def test_the_next_outer_step_averages_all_three_with_the_old_momentum():
    states, job = states_of(2, config=diloco(), adam=False), job_on(3, diloco(), adam=False)
    saved = states[0]["diloco"]
    if RANK < 2:
        job.sync.set_state_dict(states[RANK])
    job.steps = STOP
    with pytest.warns(UserWarning, match="starts rank 2 from the anchor"):
        job.run(2)
    anchor = saved["anchors"]["first"]
    local = np.stack(
        [*(state["diloco"]["replica"]["weights"]["first"] for state in states[:2]), anchor]
    )
    for step in (STOP, STOP + 1):
        gradients = local - [draws(rank, SHAPES["first"], step) for rank in range(3)]
        gradients[2] *= step > STOP  # Its first was of the weights that it had before.
        local = local - 0.1 * gradients
    move = anchor - local.mean(axis=0)
    expected = anchor - 0.7 * (move + 0.9 * (0.9 * saved["momenta"]["first"] + move))
    np.testing.assert_allclose(as_numpy(job.end().model.first), expected, atol=2e-6)


def test_a_new_island_joins_the_warm_up():
    config = {**diloco(), "warmup_steps": STOP + 2}
    states, job = states_of(2, config=config), job_on(3, config)
    job.sync.set_state_dict(states[RANK % 2])
    with silence():
        assert_same_on_all_ranks(*job.run(2).model.parameters())
        assert len(set(gather(digest(*job.run(1).model.parameters())))) == 3
    job.end()


def test_states_of_different_steps_start_anew():
    states, job = states_of(3), job_on(3)
    states[1]["diloco"]["steps"] += 1
    job.sync.set_state_dict(states[RANK])
    with pytest.warns(UserWarning, match="starts anew, from the first rank's weights"):
        job.sync.wait()
    np.testing.assert_equal(outer_state(job)["anchors"], states[0]["diloco"]["replica"]["weights"])
    job.end()
