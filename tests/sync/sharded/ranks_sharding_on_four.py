import functools
import time

import paddle
import pytest
from paddle.distributed import fleet
from sharded_checks import Given, check_against_stock, check_resume, mode, noise, run
from support import WITH_FEEDBACK, relative_error

from harness.jobs.fleets import halves, init_fleet, stages
from harness.jobs.training import TOKENS, llama
from harness.ranks import RANK, digest, gather
from paddle_qcomm.codecs.packers import FusedPacker
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.paddle_compat.tensors import nbytes_of

TWO = {"sharding_parallel_degree": 2}
PIPELINE = {**TWO, "pipeline_parallel_degree": 2, "make_model": stages}
TENSOR = {**TWO, "tensor_parallel_degree": 2, "make_model": halves}
numba = pytest.mark.parametrize("backend", ["numba"], indirect=True)
MODES = {
    "stage 2": mode(2),
    "stage 2 with overlap": mode(2, "enable_stage2_overlap"),
    "stage 1 x data": mode(1, **TWO),
    "split_param x data": mode(1, "split_param", **TWO),
    "stage 2 x data": mode(2, **TWO),
    "stage 3 x data": mode(3, **TWO),
    "stage 1 x pipeline": mode(1, **PIPELINE),
    "split_param x pipeline with overlap": mode(
        1, "split_param", pipeline_parallel_config="enable_sharding_comm_overlap", **PIPELINE
    ),
}


@numba
@pytest.mark.parametrize("name", MODES)
def test_a_quarter_of_the_gradient_bytes_for_the_same_training(name, backend):
    ours = check_against_stock(MODES[name])
    assert len(set(gather(ours.weights.tobytes()))) == 1 + ("pipeline" in name)


@pytest.mark.parametrize(
    ("name", "backend", "codec"),
    [
        ("stage 2 with overlap", "cuda", "adaptive"),
        ("split_param x data", "portable", WITH_FEEDBACK),
    ],
    indirect=["backend"],
)
def test_resume_is_bit_identical(name, backend, codec):
    check_resume({**MODES[name], "gradient_accumulation_steps": 1}, codec)


@numba
@pytest.mark.parametrize(("stage", "sequence"), [(2, False), (1, True)])
def test_beside_tensor_parallel_only_the_sharding_group_carries_payloads(
    stage, sequence, backend, monkeypatch
):
    def noting(transport, outgoing, sizes):
        groups.add(tuple(transport.group.ranks))
        return exchange(transport, outgoing, sizes)

    exchange, groups = Transport.exchange, set()
    monkeypatch.setattr(Transport, "exchange", noting)
    options = mode(stage, **TENSOR, sequence_parallel=sequence)
    options["make_model"] = functools.partial(halves, sequence_parallel=sequence, seq_length=TOKENS)
    ours = check_against_stock(options)
    assert groups == {tuple(ours.sharding_group.ranks)}
    copies = [weight for weight in ours.model.parameters() if not weight.is_distributed]
    assert copies and len(set(gather(digest(*copies)))) == 1


@numba
@pytest.mark.parametrize(
    ("options", "layout"),
    [(MODES["stage 2 with overlap"], "aabb"), (mode(1, "split_param"), "abbb")],
)
def test_on_two_hosts(options, layout, backend, monkeypatch, capsys):
    flat = run("callback", "none", options, sgd=0.05)
    transport = Transport(fleet.get_hybrid_communicate_group().get_sharding_parallel_group())
    monkeypatch.setenv("QCOMM_HOST_ID", layout[RANK])
    monkeypatch.setattr(transport.agreed, "hosts", None)
    monkeypatch.setattr(transport.agreed, "ranks_by_host", [])
    ours = run("callback", {"error_feedback": True}, options, sgd=0.05)
    assert 1e-7 < relative_error(ours.weights, flat.weights) < 1e-3
    assert ours.watch.loss == pytest.approx(flat.watch.loss, rel=1e-4)
    said = capsys.readouterr().out
    assert RANK or ("to the owners between 2 hosts" in said and "4 ranks on 2 hosts" in said)


@numba
def test_experts_are_summed_over_the_sharding_group_only(backend):
    def with_an_expert():
        model = llama()
        weight = model.llama.layers[0].mlp.up_proj.weight
        weight.no_sync = True
        weight.set_value(paddle.full_like(weight, 0.01))
        return model

    options = mode(1, **TWO, make_model=with_an_expert, use_expert_parallel=True)
    ours = check_against_stock(options)
    experts = gather(digest(ours.model.llama.layers[0].mlp.up_proj.weight))
    peers = fleet.get_hybrid_communicate_group().get_sharding_parallel_group().ranks
    assert [rank for rank, one in enumerate(experts) if one == experts[RANK]] == peers


@numba
@pytest.mark.parametrize("name", ["split_param x data", "stage 2 x data"])
def test_auto_chooses_for_each_class_of_link(name, backend, monkeypatch):
    def slow_between_hosts(stock):
        def call(transport, tensor, *args):
            if {rank // 2 for rank in transport.group.ranks} == {0, 1}:
                time.sleep(nbytes_of(tensor) / 4e6)
            return stock(transport, tensor, *args)

        return call

    def slowly(*args, stock=FusedPacker.collect):  # Only the sums inside a host collect.
        time.sleep(0.02)
        stock(*args)

    init_fleet(**MODES[name])
    monkeypatch.setenv("QCOMM_HOST_ID", "aabb"[RANK])
    monkeypatch.setattr(Transport.of().agreed, "ranks_by_host", [])
    monkeypatch.setattr(FusedPacker, "collect", slowly)
    for method in ("all_reduce", "all_gather"):
        monkeypatch.setattr(Transport, method, slow_between_hosts(getattr(Transport, method)))
    stock_all_reduce = paddle.distributed.all_reduce

    def all_reduce(tensor, op=paddle.distributed.ReduceOp.SUM, group=None, sync_op=True):
        time.sleep(nbytes_of(tensor) / 4e6)
        return stock_all_reduce(tensor, op, group, sync_op)

    monkeypatch.setattr(paddle.distributed, "all_reduce", all_reduce)
    options = {**MODES[name], "make_model": lambda: Given(noise), "gradient_accumulation_steps": 1}
    options.update(max_steps=11, save_strategy="steps", save_steps=9)
    config = {"codec": "auto", "weights": "none"}
    unbroken = run("callback", config, options, sgd=1.0)
    stock = run("stock", None, options, sgd=1.0)
    assert 1e-4 < relative_error(unbroken.weights, stock.weights) < 0.01
    checkpoint = f"{unbroken.args.output_dir}/checkpoint-9"
    large = {
        call[:2] for call in run("mixin", config, options, checkpoint, 1.0).calls if call[2] > 9000
    }
    assert ("all_gather", "uint8") in large and ("all_to_all", "uint8") not in large
    assert ("all_reduce", "float32") not in large
