import functools

import paddle
import pytest
from heads import check_rare_tokens
from hybrid import Checks, local_weights
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import paddle_qcomm as qcomm
from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet, stages
from harness.jobs.training import build, finish, train
from harness.ranks import gather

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


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_the_pipelines_own_overlapped_all_reduce_is_replaced(backend):
    def run(door):
        options = {**PARALLEL, "make_model": stages, **MASTER_GRADIENTS}
        trainer = build(door, **options)
        # After the arguments, since PaddleNLP's refuse it. PaddleFormers' take it.
        trainer.args.pipeline_parallel_config = "enable_dp_comm_overlap"
        return finish(trainer)

    settings = fleet.fleet._user_defined_strategy.hybrid_configs["pp_configs"]
    settings.dp_comm_overlap = True
    stock, ours = run("stock"), run("callback")
    assert ours.model_wrapped._chunk_2_comm_buffers
    assert ours.watch.loss == pytest.approx(stock.watch.loss, rel=1e-3)
    assert ours.watch.bytes_per_step < 0.35 * stock.watch.bytes_per_step
    local_weights(ours)


def own_stages():
    sizes = [
        (nn.Embedding, 300, 96),
        (nn.Linear, 96, 96),
        (nn.Linear, 96, 96),
        (nn.Linear, 96, 300),
    ]
    topology = fleet.get_hybrid_communicate_group().topology()
    return PipelineLayer([LayerDesc(*layer) for layer in sizes], topology=topology)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("make_model", [stages, own_stages])
def test_the_last_stages_head_keeps_its_rare_tokens(make_model, backend):
    groups, model = fleet.get_hybrid_communicate_group(), make_model()
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    weight, axis = (matrices[-1], 1) if groups.get_stage_id() else (matrices[0], 0)
    check_rare_tokens(model, weight, axis, groups.get_data_parallel_group())


def test_grad_sync_will_not_average_different_stages():
    with pytest.raises(ValueError, match="pass the data-parallel `group`"):
        qcomm.GradSync(paddle.nn.Linear(4, 4))


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_auto_chooses_one_codec_for_all_stages(backend):
    options = {**PARALLEL, "max_steps": 10, "logging_steps": 1, "per_device_train_batch_size": 1}
    trainer = train("mixin", "auto", stages, **options)
    assert len(set(gather(round(trainer.watch.logs[-1]["qcomm/ratio"])))) == 1
