import pytest
from hybrid import Checks
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddlenlp.trainer import TrainerCallback

from harness.jobs.fleets import halves, init_fleet
from harness.jobs.training import build

PARALLEL = {"tensor_parallel_degree": 2, "max_steps": 4}


@pytest.fixture(autouse=True)
def topology():
    init_fleet(**PARALLEL)


def test_a_sum_over_another_group_still_happens():
    class Summing(TrainerCallback):
        def on_optimizer_begin(self, args, state, control, model, **kwargs):
            weight, group = (
                model.llama.norm.weight,
                fleet.get_hybrid_communicate_group().get_model_parallel_group(),
            )
            before = weight.grad.numpy()
            hybrid_parallel_util.fused_allreduce_gradients_with_group([weight], group, scale=1.0)
            doubled.append(before.any() and (weight.grad.numpy() == 2 * before).all())

    doubled, trainer = [], build("mixin", "none", halves, **{**PARALLEL, "max_steps": 1})
    trainer.add_callback(Summing())
    trainer.train()
    assert doubled == [True]


class TestTensorParallel(Checks):
    def setup_method(self):
        self.options, self.tied = {**PARALLEL, "make_model": halves}, {}

    def is_copy(self, weight, model):
        return not weight.is_distributed
