"""In a loop without a Trainer, a rank is given the state of another."""

from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest
from ranks_diloco import Job, diloco
from support import WITH_FEEDBACK, silence

import paddle_qcomm as qcomm
from harness.ranks import RANK, digest, draws, gather

dist.init_parallel_env()
GOLDEN = Path(__file__).parents[1] / "golden" / "grad_sync_v1_of_rank_1.safetensors"


def saved_states(config):
    """By rank, after three steps, and the weights' digest after two more."""
    job = Job(config).run(3)
    states = [qcomm.unpack(data) for data in gather(qcomm.pack(job.sync.state_dict(), "none"))]
    weights = {name: weight.clone() for name, weight in job.model.state_dict().items()}
    return states, weights, digest(*job.run(2).end().model.parameters())


@pytest.mark.parametrize("first_step", [0, 2], ids=["at the start", "in mid-run"])
@pytest.mark.parametrize(
    ("config", "harm"),
    [(WITH_FEEDBACK, "its error feedback"), (diloco(), "the weights of its island")],
    ids=["error feedback", "diloco"],
)
def test_all_ranks_raise_until_each_has_its_own(config, harm, first_step):
    (states, weights, expected), job = saved_states(config), Job(config).run(first_step)
    job.sync.set_state_dict(states[0])
    for _ in range(2):
        with pytest.raises(ValueError, match=f"rank 1: the state is rank 0's, and holds {harm}"):
            job.run(1)
        job.optimizer.clear_grad()
    job.model.set_state_dict(weights)
    job.sync.set_state_dict(states[RANK])
    job.steps = 3
    assert digest(*job.run(2).end().model.parameters()) == expected


def test_a_state_without_error_feedback_suits_every_rank():
    config = {"codec": "int8", "warmup_steps": 4}
    (states, weights, expected), job = saved_states(config), Job(config)
    job.model.set_state_dict(weights)
    job.sync.set_state_dict(states[0])
    job.steps = 3
    with silence():
        assert digest(*job.run(2).end().model.parameters()) == expected


def test_ranks_that_load_nothing_hear_of_it_too():
    states, job = saved_states(WITH_FEEDBACK)[0], Job(WITH_FEEDBACK)
    if RANK == 0:
        job.sync.set_state_dict(states[1])
    with pytest.raises(ValueError, match="rank 0: the state is rank 1's"):
        job.run(1)
    job.sync.close()


def test_the_wrapper():
    def step(model):
        model(paddle.to_tensor(draws(RANK, [4, 200]))).sum().backward()

    first, second = (
        qcomm.DataParallel(paddle.nn.Linear(200, 200), qcomm=WITH_FEEDBACK) for _ in range(2)
    )
    step(first)
    states = gather(qcomm.pack(first.qcomm_state_dict(), "none"))
    second.set_qcomm_state_dict(qcomm.unpack(states[1 - RANK]))
    with pytest.raises(ValueError, match=r"rank 0: the state is rank 1's.*rank 1: the state is"):
        step(second)


def test_the_golden_state_of_rank_1():
    job, state = Job(WITH_FEEDBACK, {"odd": (131,)}), qcomm.unpack(GOLDEN.read_bytes(), "numpy")
    job.sync.set_state_dict(state)
    if RANK == 1:
        kept = {key: value for key, value in job.sync.state_dict().items() if key in state}
        assert qcomm.pack(kept, "none") == GOLDEN.read_bytes()
    with pytest.raises(ValueError, match=r"resume\. rank 0: the state is rank 1's[^;]*$"):
        job.run(1)
    job.sync.close()
