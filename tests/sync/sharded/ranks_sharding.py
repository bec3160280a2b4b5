import functools
import math

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage2
from paddle.distributed.fleet.utils.tensor_fusion_helper import FusedCommBuffer
from paddlenlp.trainer import Trainer
from sharded_checks import (
    GRADIENTS_ONLY,
    Given,
    check_against_stock,
    check_resume,
    gradient_bytes,
    mode,
    noise,
    run,
)
from support import WITH_FEEDBACK, relative_error, with_head_in

from harness.jobs.training import HalfModel, finish
from harness.ranks import OLD_PADDLE, RANK, gather
from paddle_qcomm.collectives.pipeline import InFlight
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression.channel import Channel

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
STAGES = {
    "stage 1": mode(1),
    "split_param": mode(1, "split_param"),
    "stage 2": mode(2),
    "stage 3": mode(3),
}
OVERLAPS = {
    "stage 1": mode(1, "enable_stage1_overlap"),
    "split_param": mode(1, "split_param", "enable_stage1_overlap", "enable_release_grads"),
    "stage 2": mode(2, "enable_stage2_overlap"),
}
OTHERS = {
    "stage 1 with parameter overlap": mode(1, "enable_stage1_broadcast_overlap"),
    "split_param with parameter overlap": mode(1, "split_param", "enable_stage1_allgather_overlap"),
    "tensor fusion": mode(1, "enable_stage1_tensor_fusion"),
    "stage 2 with recompute": mode(
        2, recompute=True, amp_master_grad=True, bf16=True, fp16_opt_level="O2"
    ),
    "stage 3 with offload": mode(3, sharding="stage3 offload"),
}


@pytest.mark.parametrize("name", [*STAGES, *OTHERS])
def test_a_quarter_of_the_gradient_bytes_for_the_same_training(name, backend):
    check_against_stock({**STAGES, **OTHERS}[name])


@pytest.mark.parametrize("name", ["stage 1", "split_param"])
def test_paddle_asks_for_an_average_where_nccl_has_one(name, backend, monkeypatch):
    def reduce_to_owners(self, parts, transport, op, *args):
        ops.add(op)
        stock(self, parts, transport, op, *args)

    stock, ops = Channel.reduce_to_owners, set()
    summed = summed_gradients(STAGES[name], "off")
    monkeypatch.setattr(Channel, "reduce_to_owners", reduce_to_owners)
    monkeypatch.setattr(
        dygraph_sharding_optimizer, "is_avg_reduce_op_supported", lambda: True, False
    )
    assert 0 < relative_error(summed_gradients(STAGES[name], "int8"), summed) < 0.006
    assert ops == {dist.ReduceOp.SUM if OLD_PADDLE else dist.ReduceOp.AVG}


@pytest.mark.parametrize("name", OVERLAPS)
def test_overlapped_sums_stay_on_the_wire_during_the_backward_pass(name, backend, monkeypatch):
    def start(self, jobs):
        stock(self, jobs)
        pending.append(not self.is_completed())

    stock, pending = InFlight.start, []
    monkeypatch.setattr(InFlight, "start", start)
    check_against_stock(OVERLAPS[name])
    assert pending and all(pending)


@pytest.mark.skipif(OLD_PADDLE, reason="its Trainer cannot set the size of a buffer")
def test_split_param_starts_all_buffers_before_it_waits_for_one(backend, monkeypatch):
    def noting(name):
        def call(self, *args):
            calls.append(name if name == "start" or not self.is_completed() else "")
            return stock(self, *args)

        stock = getattr(InFlight, name)
        monkeypatch.setattr(InFlight, name, call)

    calls = []
    noting("start"), noting("wait")
    options = mode(1, "split_param", sharding_comm_buffer_size_MB=1, max_steps=1)
    run("callback", GRADIENTS_ONLY, options, sgd=0.05)
    *starts, last = list(filter(None, calls))
    assert len(starts) > 1 and set(starts) == {"start"} and last == "wait"


@pytest.mark.parametrize("name", STAGES)
def test_resume_is_bit_identical(name, backend):
    check_resume(STAGES[name], "adaptive" if name == "split_param" else WITH_FEEDBACK)


def test_resume_from_a_unified_checkpoint(backend):
    check_resume(mode(2, unified_checkpoint=True))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_half_of_the_bytes_of_bf16_gradients(stage, backend):
    options = mode(stage, make_model=HalfModel)
    config = with_head_in(**GRADIENTS_ONLY)
    stock, ours = (run(door, config, options, sgd=1.0) for door in ("stock", "mixin"))
    assert 0.25 < gradient_bytes(ours) / gradient_bytes(stock) <= 0.55
    assert ours.watch.loss == pytest.approx(stock.watch.loss, rel=0.01)


def summed_gradients(options, config, gradient=noise, **changes):
    options = {**options, "make_model": functools.partial(Given, gradient), **changes}
    return -run("callback", config, options, sgd=1.0).weights


def test_the_error_of_stage_2_does_not_grow_with_accumulation(backend):
    def error(steps):
        changes = {"max_steps": 1, "gradient_accumulation_steps": steps}
        return relative_error(
            *(summed_gradients(mode(2), one, **changes) for one in ("int8", "none"))
        )

    print("RES", error(16), error(1))
    assert 0 < error(16) <= error(1) < 0.006


@pytest.mark.parametrize("name", STAGES)
def test_rules_and_error_feedback(name, backend):
    def error(**config):
        got = summed_gradients(STAGES[name], {"rules": rules, **config}, max_steps=8)
        # Each micro-batch's loss is halved.
        steps = [
            [noise(2 * step + at, [16], rank) / 2 for at in (1, 2) for rank in (0, 1)]
            for step in range(8)
        ]
        np.testing.assert_allclose(got[:16], np.max(steps, axis=1).sum(axis=0), atol=1e-5)
        np.testing.assert_allclose(got[16:2016], exact[16:2016], atol=1e-5)
        return relative_error(got[2016:], exact[2016:])

    rules = [{"match": "amax", "codec": "fp32_max_grad"}, {"match": "kept", "codec": "none"}]
    exact = summed_gradients(STAGES[name], "off", max_steps=8)
    assert error(**WITH_FEEDBACK) < 0.5 * error(codec="int4")


@pytest.mark.parametrize("name", STAGES)
def test_an_inf_reaches_its_owner_and_leaves_no_trace(name, backend, monkeypatch):
    def gradient(call, shape):
        return noise(call, shape) + (math.inf if (call, RANK) == (3, 0) else 0)

    def skip_if_not_finite(optimizer, loss, startup_program, params_grads, **kwargs):
        finite.append(all(np.isfinite(one.numpy()).all() for _, one in params_grads))

    finite = []
    monkeypatch.setattr(paddle.optimizer.SGD, "_apply_optimize", skip_if_not_finite)
    monkeypatch.setattr(Trainer, "_check_loss_valid", lambda *args: None, raising=False)
    summed_gradients(STAGES[name], WITH_FEEDBACK, gradient)
    assert gather(finite) == [[True, False, True]] * 2


def test_stage_1_with_parameters_that_a_rank_does_not_use(backend):
    class Branching(Given):
        def forward(self, input_ids, labels):
            used = [self.a] if RANK else [self.a, self.b, self.kept]
            return sum((one * paddle.to_tensor(noise(0, one.shape))).sum() for one in used)

    options = mode(1, make_model=functools.partial(Branching, None), max_steps=1)
    model = run("callback", "none", options, sgd=1.0).model
    assert not model.amax.numpy().any()
    for weight in (model.b, model.kept):
        np.testing.assert_allclose(-weight.numpy(), noise(0, weight.shape, 0) / 2, atol=1e-6)


def test_auto_tries_each_codec_and_then_keeps_to_one(backend, capsys):
    ours = run("mixin", "auto", mode(2, max_steps=11, logging_steps=1))
    *tried, chosen, again = [round(log["qcomm/ratio"]) for log in ours.watch.logs]
    assert tried == [1, 2, 4] * 3 and gather(chosen) == [again] * 2
    assert RANK or "auto chose" in capsys.readouterr().out


def test_a_second_train_call_and_evaluation(backend):
    options = mode(3, evaluation_strategy="steps", eval_steps=2, prediction_loss_only=True)
    stock, ours = (finish(run(door, "int8", options)) for door in ("stock", "mixin"))
    assert ours.watch.loss == pytest.approx(stock.watch.loss, rel=0.01)
    assert ours.watch.logs[-1]["qcomm/ratio"] > 3.8


def test_nothing_stays_patched_after_an_error(backend):
    def failing(call, shape):
        if call == 3:
            raise KeyboardInterrupt
        return noise(call, shape)

    before = FusedCommBuffer._comm_grads, dist.reduce, dist.all_reduce, dist.reduce_scatter
    for options in STAGES.values():
        with pytest.raises(KeyboardInterrupt):
            summed_gradients(options, "int8", failing)
    assert before == (
        FusedCommBuffer._comm_grads,
        dist.reduce,
        dist.all_reduce,
        dist.reduce_scatter,
    )
    assert group_sharded_stage2.dist is dist


def test_an_error_in_a_backward_hook_keeps_its_cause(backend, monkeypatch):
    def full(*args, **kwargs):
        raise MemoryError("no room for a payload")

    monkeypatch.setattr(Transport, "exchange", full)
    with pytest.raises(MemoryError, match="no room for a payload"):
        summed_gradients(mode(2), "int8")


def test_what_cannot_work_is_refused_at_the_start(backend, monkeypatch):
    with pytest.raises(NotImplementedError, match="fp32_max_grad for a cannot go with stage 3"):
        summed_gradients(mode(3), {"rules": [{"match": "a", "codec": "fp32_max_grad"}]})
    monkeypatch.delattr(FusedCommBuffer, "_comm_grads")
    with pytest.raises(RuntimeError, match=r"needs FusedCommBuffer._comm_grads.*paddle \d"):
        summed_gradients(mode(1), "int8")
