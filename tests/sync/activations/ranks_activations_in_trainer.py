"""`activations` in PaddleNLP's Trainer and in Paddle's pipeline, on two or four ranks."""

import logging
from contextlib import closing

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from sharded_checks import Start
from support import as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.jobs.fleets import halves, init_fleet, leave_fleet, stages
from harness.jobs.training import build, finish
from harness.ranks import RANK, WORLD, digest, draws, gather, trace, traced

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
ONLY_ACTIVATIONS = {"codec": "none", "activations": "int8"}
PIPELINE = {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2}
TENSOR = {"tensor_parallel_degree": 2}
# The test device makes a batch's calls in turn, so even stock would hang in a ring of them.
INTERLEAVED = {"chunks": 2, "use_batch_p2p_comm": False}
MODES = {"pipeline": (PIPELINE, stages), "tensor": (TENSOR, halves)}


@pytest.fixture(autouse=True)
def topology():
    yield
    leave_fleet()


def train(kind, door, config=None, resume=None, **changes):
    options, make_model = MODES[kind]
    options = {**options, "max_steps": 4, "logging_steps": 2}
    init_fleet(**options)
    trainer = build(door, config, make_model, **options, **changes)
    trainer.add_callback(start := Start())
    finish(trainer, resume)
    trainer.calls = trace()[start.marks[0] : start.marks[-1]]
    return trainer


@pytest.mark.parametrize("kind", MODES)
def test_it_trains_as_stock_does_and_resumes(kind, backend, monkeypatch, caplog):
    def sent(trainer):
        # Without the gradients, which are larger, and the logits that tensor parallel gathers.
        calls = (call for call in trainer.calls if call[:2] != ("all_gather", "float32"))
        sizes = (size for _, dtype, size in calls if dtype != "-" and 8000 < size <= 32768)
        return sum(gather(sum(sizes)))

    monkeypatch.setattr(logging.getLogger("paddle_qcomm"), "handlers", [caplog.handler])
    stock = train(kind, "stock")
    saving = {"save_strategy": "steps", "save_steps": 2}
    ours = train(kind, "mixin", ONLY_ACTIVATIONS, **saving)
    log = ours.watch.logs[-1]
    assert log["loss"] == pytest.approx(stock.watch.loss, rel=2e-3)
    assert digest(*ours.model.parameters()) != digest(*stock.model.parameters())
    assert 0.25 < sent(ours) / sent(stock) <= 0.26
    assert log[f"qcomm/{kind}_ratio"] == pytest.approx(32 / 8.25, abs=0.01)
    assert 1e-3 < log[f"qcomm/{kind}_error"] < 0.01 and log[f"qcomm/{kind}_bytes"] > 0
    assert "qcomm/experts_ratio" not in log
    assert RANK or f"; {kind} activations: " in caplog.text
    resumed = train(kind, "callback", ONLY_ACTIVATIONS, f"{ours.args.output_dir}/checkpoint-2")
    assert digest(*resumed.model.parameters()) == digest(*ours.model.parameters())
    copies = [one for one in ours.model.parameters() if kind == "tensor" and not one.is_distributed]
    assert len(set(gather(digest(*copies)))) == 1


class Block(nn.Layer):
    """Passes on hidden states and a residual, with a mask as wide and narrower router logits."""

    def __init__(self, number):
        super().__init__()
        start = nn.initializer.Assign(draws(number, (128, 128)) / 11)
        self.linear, self.masks = nn.Linear(128, 128, start), []

    def forward(self, given):
        if not isinstance(given, tuple):
            residual, logits = given * self.linear.bias.exp(), self.linear(given)[..., :64] * 1
            given = given, residual, given.detach(), logits
        hidden, residual, mask, logits = given
        self.masks.append(as_numpy(mask))
        return self.linear(hidden).tanh() + residual / 2, (residual + hidden) / 2, mask, logits * 1


def loss_of(given, labels):
    return (given[0] - labels).square().mean() + given[1].square().mean() + given[3].mean()


def pipeline_step(activations, chunks=1, lengths=(16,) * 4, evaluates=False, **settings):
    """The gradients of one step, or else the loss of an evaluation, and what that has sent."""
    if chunks > 1 and WORLD == 2:
        pytest.skip("Paddle interleaves only more than two stages")
    lengths *= chunks
    beside_tensor = WORLD == 4 and chunks == 1  # Its sends are partial ones.
    init_fleet(
        **{"pipeline_parallel_degree": WORLD, **(TENSOR | PIPELINE if beside_tensor else {})}
    )
    strategy, groups = fleet.DistributedStrategy(), fleet.get_hybrid_communicate_group()
    strategy.pipeline_configs = {"accumulate_steps": len(lengths), "micro_batch_size": 2}
    strategy.hybrid_configs = {"pp_configs": settings}
    layers = [LayerDesc(Block, number) for number in range(4 * chunks)]
    more = (
        {"num_virtual_pipeline_stages": chunks, "seg_method": "layer:Block"} if chunks > 1 else {}
    )
    model = PipelineLayer(layers, topology=groups.topology(), loss_fn=loss_of, **more)
    kinds = fleet.meta_parallel.PipelineParallel, fleet.meta_parallel.PipelineParallelWithInterleave
    wrapper = kinds[chunks > 1](model, groups, strategy)
    batches = [
        paddle.to_tensor(draws(at, (2, length, 128), 1)) for at, length in enumerate(lengths)
    ]
    config = {"codec": "none", "activations": activations}
    with (
        closing(qcomm.GradSync(model, config, group=groups.get_data_parallel_group())),
        traced() as calls,
    ):
        if evaluates:
            found = [wrapper.eval_batch([batches, batches], compute_loss=True)]
        else:
            wrapper.forward_backward_pipeline([batches, batches], None)
            found = [weight.grad for weight in model.parameters()]
    masks = [
        mask for block in model.sublayers() if isinstance(block, Block) for mask in block.masks
    ]
    assert all(any(np.array_equal(mask, as_numpy(one)) for one in batches) for mask in masks)
    sends = [(dtype, size) for call, dtype, size in calls if call == "send" and size > 1000]
    return np.concatenate([as_numpy(one).ravel() for one in found]), sends


@pytest.mark.parametrize(
    "options",
    [{}, INTERLEAVED, {"lengths": (16, 24, 9, 16), "enable_dynamic_shape": True}],
    ids=["tuples", "interleaved", "shapes that vary"],
)
def test_a_pipeline_encodes_only_its_hidden_states(options, backend):
    (stock, stock_sends), (ours, sends) = (
        pipeline_step(one, **options) for one in ("none", "int8")
    )
    assert 1e-4 < relative_error(ours, stock) < 0.02
    pairs = list(zip(sends, stock_sends))
    encoded = [size / whole for (dtype, size), (_, whole) in pairs if dtype == "int32"]
    assert 0.45 < len(encoded) / len(pairs) < 0.7 and set(encoded) == {8.25 / 32}


def test_sends_that_overlap_give_the_same_bits(backend):
    overlapped, _ = pipeline_step("int8", overlap_p2p_comm=True, **INTERLEAVED)
    assert np.array_equal(overlapped, pipeline_step("int8", **INTERLEAVED)[0])


def test_a_pipelines_evaluation_is_exact(backend):
    (stock, stock_sends), (ours, sends) = (
        pipeline_step(one, evaluates=True) for one in ("none", "int8")
    )
    assert np.array_equal(ours, stock) and sends == stock_sends
