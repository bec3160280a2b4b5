import functools

import paddle
import pytest
from paddle.distributed import fleet
from sharded_checks import check_against_stock, check_resume, mode, run
from support import WITH_FEEDBACK, relative_error

from harness.jobs.fleets import halves, stages
from harness.jobs.training import TOKENS, llama
from harness.ranks import RANK, digest, gather
from paddle_qcomm.comm.transport import Transport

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
