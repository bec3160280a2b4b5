import functools

import paddle
import pytest
from fleets import init_fleet, stages
from hybrid import Checks
from support import gather
from training import build, train

import paddle_qcomm as qcomm

PARALLEL = {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2, "max_steps": 4}


@pytest.fixture(autouse=True)
def topology():
    init_fleet(**PARALLEL)


class TestPipeline(Checks):
    def setup_method(self):
        self.options = {**PARALLEL, "make_model": stages}
        self.tied = {"make_model": functools.partial(stages, tie_word_embeddings=True)}

    def is_copy(self, weight, model):
        return any(weight is one for one in model.shared_layers.parameters())


def test_paddles_own_overlap_is_refused():
    with pytest.raises(NotImplementedError, match="enable_dp_comm_overlap"):
        build(
            "mixin",
            make_model=stages,
            pipeline_parallel_config="enable_dp_comm_overlap",
            amp_master_grad=True,
            bf16=True,
            fp16_opt_level="O2",
            **PARALLEL,
        )


def test_grad_sync_will_not_average_different_stages():
    with pytest.raises(ValueError, match="pass the data-parallel `group`"):
        qcomm.GradSync(paddle.nn.Linear(4, 4))


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_auto_chooses_one_codec_for_all_stages(backend):
    options = {**PARALLEL, "max_steps": 10, "logging_steps": 1, "per_device_train_batch_size": 1}
    trainer = train("mixin", "auto", stages, **options)
    assert len(set(gather(round(trainer.watch.logs[-1]["qcomm/ratio"])))) == 1
