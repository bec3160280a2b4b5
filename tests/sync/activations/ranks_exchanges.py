"""Each exchange of activations in a plain loop, on the test device, with any number of ranks."""

import json
import time
from contextlib import closing

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_layers, mp_ops
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, ReduceScatterOp
from paddlenlp.transformers.moe_layer import _AllToAll
from paddlenlp.transformers.ring_flash_attention import RingCommunicator
from support import as_numpy, relative_error

import paddle_qcomm as qcomm
from harness import ROOT
from harness.jobs.exchanges import Experts, SequenceToHeads, TokensToExperts
from harness.jobs.fleets import init_fleet, leave_fleet
from harness.ranks import RANK, WORLD, draws, gather, traced
from paddle_qcomm.cli.check.trials import activation_trials
from paddle_qcomm.codecs.tokens import TokenCodec
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression import activation_channel

numba = pytest.mark.parametrize("backend", ["numba"], indirect=True)
TOKENS = 48


def groups():
    return fleet.get_hybrid_communicate_group()


@pytest.fixture(autouse=True)
def topology():
    init_fleet(tensor_parallel_degree=WORLD)
    yield
    leave_fleet()


def uneven(tokens, group):
    """No token goes to the first rank, and the last rank sends none."""
    counts = [
        [7 * (to + source) if to and source < WORLD - 1 else 0 for to in range(WORLD)]
        for source in range(WORLD)
    ]
    counts = np.minimum(counts, TOKENS // WORLD)
    sent = counts[RANK].tolist()
    return TokensToExperts.apply(tokens[: sum(sent)], sent, counts[:, RANK].tolist(), group)


def ring(tokens, group):
    keys = tokens.detach().reshape([1, TOKENS, 4, -1])
    passing = RingCommunicator(group, keys, keys)
    passing.send_recv()
    passing.wait()
    return passing.get_buffers()[1]


def in_heads(tokens, group):
    wide = (
        paddle.concat([tokens.astype("float32")] * WORLD, axis=1).astype(tokens.dtype).unsqueeze(0)
    )
    return SequenceToHeads.apply(wide, group)


EXCHANGES = {
    "even all-to-all": ("experts", _AllToAll.apply),
    "uneven all-to-all": ("tensor", uneven),  # Unknown code takes its kind from its group.
    "all-reduce": ("tensor", lambda x, group: mp_ops._mp_allreduce(x.clone(), group=group)),
    "all-reduce of gradients": ("tensor", lambda x, group: mp_ops._c_identity(x, group=group)),
    "all-gather": ("tensor", lambda x, group: AllGatherOp.apply(x)),
    "reduce-scatter": ("tensor", lambda x, group: ReduceScatterOp.apply(x)),
    "all-to-all of lists": ("tensor", in_heads),
    "ring": ("context", ring),
}
each_exchange = pytest.mark.parametrize("name", EXCHANGES)


class Sends(nn.Linear):
    def __init__(self, exchange):
        super().__init__(2, 2)
        self.exchange = exchange

    def forward(self, tokens):
        return self.exchange(tokens, groups().get_model_parallel_group())


def synced(model, activations="int8", **config):
    config = {"codec": "none", "activations": activations, **config}
    return closing(qcomm.GradSync(model, config, group=groups().get_data_parallel_group()))


def both_passes(model, width=256, dtype="float32", values=None):
    """The output, the input's gradient, and the calls that they took."""
    values = draws(RANK, (TOKENS, width)) if values is None else values
    tokens = paddle.to_tensor(values).astype(dtype).detach()
    tokens.stop_gradient = False
    with traced() as calls:
        output = model(tokens)
        result = as_numpy(output)
        if not output.stop_gradient:
            output.backward(paddle.to_tensor(draws(RANK, output.shape, 1)).astype(dtype))
        gradient = np.zeros(0) if tokens.grad is None else as_numpy(tokens.grad)
    return np.concatenate([result.ravel(), gradient.ravel()]), [
        one for one in calls if one[1] != "-"
    ]


def bytes_in(calls):
    return sum(gather(sum(size for *_, size in calls)))


@each_exchange
@pytest.mark.parametrize(
    ("width", "dtype", "most"),
    [(256, "bfloat16", 0.52), (128, "float32", 0.26), (200, "float32", 0.33)],
)
def test_it_sends_a_byte_for_each_value(name, width, dtype, most, backend):
    kind, exchange = EXCHANGES[name]
    stock, stock_calls = both_passes(model := Sends(exchange), width, dtype)
    with synced(model, {kind: "int8"}) as sync:
        both_passes(model, width, dtype)
        before = sync.activation_stats[kind].bytes_sent
        ours, calls = both_passes(model, width, dtype)
        counted = sync.activation_stats[kind].bytes_sent - before
    assert (
        1e-3 < relative_error(np.concatenate(gather(ours)), np.concatenate(gather(stock))) < 0.012
    )
    assert sum(gather(counted)) == bytes_in(calls) <= most * bytes_in(stock_calls)
    assert len(calls) == len(stock_calls) * (2 if "all-reduce" in name and WORLD > 2 else 1)


@each_exchange
def test_one_token_changes_no_other_and_an_inf_arrives(name, backend):
    def rows_of(values):
        with paddle.no_grad():
            return np.concatenate(
                gather(as_numpy(model(paddle.to_tensor(values))).reshape(-1, 200))
            )

    model, values = Sends(EXCHANGES[name][1]), draws(RANK, (TOKENS, 200))
    changed, broken = values.copy(), values.copy()
    if RANK == 0:
        changed[3], broken[3, 150] = 1000 * values[3], np.inf
    reached = (rows_of(changed) != rows_of(values)).any(axis=1)
    with synced(model):
        before = rows_of(values)
        assert reached.any() and np.array_equal((rows_of(changed) != before).any(axis=1), reached)
        assert np.array_equal(~np.isfinite(rows_of(broken)).all(axis=1), reached)


@pytest.mark.parametrize("tokens", [TOKENS, 37])
def test_all_ranks_of_a_sum_hold_the_same_bits(tokens, backend):
    with synced(model := Sends(EXCHANGES["all-reduce"][1])):
        total = as_numpy(model(paddle.to_tensor(draws(RANK, (tokens, 128)))))
    exact = sum(draws(rank, (tokens, 128)) for rank in range(WORLD))
    assert len(set(gather(total.tobytes()))) == 1 and 1e-3 < relative_error(total, exact) < 0.012


@numba
@pytest.mark.parametrize(("codec", "bits"), [("fp8", 8.25), ("bf16", 16), ("int4", 4.25)])
def test_the_other_codecs(codec, bits, backend):
    stock, _ = both_passes(model := Sends(_AllToAll.apply))
    with synced(model, {"experts": codec}) as sync:
        assert 0 < relative_error(both_passes(model)[0], stock) < 2 ** (1 - bits / 1.6)
        sync.wait()
        stats = sync.activation_stats["experts"]
    assert stats.ratio == pytest.approx(32 / bits) and 0 < stats.error < 2 ** (1 - bits / 1.6)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_started_sum_is_decoded_only_when_it_is_waited_for(backend, monkeypatch):
    def noting(name, stock):
        return lambda *args, **kwargs: (order.append(name), stock(*args, **kwargs))[1]

    def overlapped(tokens, group):
        return mp_layers.InnerOverlapLinear.apply(
            tokens, weight, None, False, True, True, False, group
        )

    weight, order = paddle.to_tensor(draws(RANK, (256, 8), 2), stop_gradient=False), []
    stock, _ = both_passes(model := Sends(overlapped))
    with synced(model):
        both_passes(model)
        for owner, name in [(TokenCodec, "encode"), (TokenCodec, "decode"), (paddle, "matmul")]:
            monkeypatch.setattr(owner, name, noting(name, getattr(owner, name)))
        ours, _ = both_passes(model)
    assert order == ["matmul", "encode", "matmul", "decode"]
    assert 1e-3 < relative_error(ours, stock) < 0.012


@numba
def test_recompute_gives_the_same_bits(backend):
    def gradients(call):
        tokens = paddle.to_tensor(draws(RANK, (TOKENS, 128)), stop_gradient=False)
        model.clear_gradients()
        call(tokens).square().sum().backward()
        return np.concatenate([as_numpy(one.grad).ravel() for one in (tokens, *model.parameters())])

    paddle.seed(0)
    model = Experts(128, groups().get_model_parallel_group())
    stock = gradients(model)
    with synced(model):
        ours = gradients(model)
        assert np.array_equal(
            gradients(lambda x: recompute(model, x, preserve_rng_state=False)), ours
        )
    assert 1e-3 < relative_error(ours, stock) < 0.02


class TopKGate(Sends):
    pass


class Generates(Sends):
    def generate(self, tokens):
        return self(tokens)


def in_evaluation(model):
    model.eval()
    return model


@numba
@pytest.mark.parametrize(
    ("make", "call", "shape", "config"),
    [
        (lambda exchange: in_evaluation(Sends(exchange)), None, (TOKENS, 256), {}),
        (Generates, lambda model: model.generate, (TOKENS, 256), {}),
        (TopKGate, None, (TOKENS, 256), {}),
        (Sends, None, (4, 128), {}),
        (Sends, None, (4 * TOKENS, 32), {}),
        (Sends, None, (TOKENS * 256,), {}),
        (Sends, None, (TOKENS, 256), {"warmup_steps": 1}),
        (Sends, None, (TOKENS, 256), {"activations": {"experts": "int8"}}),
    ],
    ids=["evaluation", "generation", "router", "small", "narrow", "flat", "warm-up", "other kind"],
)
def test_what_stays_exact_in_both_passes(make, call, shape, config, backend):
    model, values = make(EXCHANGES["all-gather"][1]), draws(RANK, shape)
    values = values[: len(values) // WORLD or 1] if shape[0] == 4 else values
    run = call(model) if call else model
    stock, stock_calls = both_passes(run, values=values)
    with synced(model, **config):
        ours, calls = both_passes(run, values=values)
    assert np.array_equal(ours, stock) and calls == stock_calls


@numba
def test_a_sum_outside_the_known_layers_and_the_counts_of_tokens_stay_exact(backend):
    class Total(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, losses, group):
            dist.all_reduce(total := losses.clone(), group=group)
            return total

        @staticmethod
        def backward(context, gradient):
            return gradient

    counts = paddle.arange(TOKENS * 128).reshape([TOKENS, 128])
    stock, _ = both_passes(model := Sends(Total.apply))
    with synced(model):
        assert np.array_equal(both_passes(model)[0], stock)
        arrived = Sends(_AllToAll.apply)(counts).numpy()
    assert np.array_equal(arrived, np.tile(np.split(counts.numpy(), WORLD)[RANK], (WORLD, 1)))


@numba
def test_ranks_whose_settings_differ_all_raise(backend):
    with pytest.raises(ValueError, match=r"same `activations` on all ranks. rank 0: .*int8.*int4"):
        synced(Sends(None), {"pipeline": "int4" if RANK else "int8"})
    with pytest.raises(ValueError, match=r"rank 0: .*int8.*none"):
        synced(Sends(None), "none" if RANK else "int8")
    with pytest.raises(ValueError, match="after 5 warmup_steps"):
        synced(Sends(None), warmup_steps=5 if RANK else 0)


@numba
def test_a_list_of_several_widths_is_refused(backend):
    class Ragged(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, tokens, group):
            parts = [tokens[:, : 200 + to].contiguous() for to in range(WORLD)]
            dist.stream.alltoall([paddle.empty_like(parts[RANK]) for _ in parts], parts, group)

    with synced(model := Sends(Ragged.apply)), pytest.raises(ValueError, match="last axes differ"):
        model(paddle.ones([TOKENS, 256]))


@numba
def test_an_exact_call_does_not_make_recompute_exact(backend):
    def a2a_fn(scales):
        return _AllToAll.apply(scales, group)

    def block(tokens):
        return (a2a_fn(tokens) + _AllToAll.apply(tokens, group)).square()

    group = groups().get_model_parallel_group()
    with synced(Sends(None)):
        plain, calls = both_passes(block)
        repeated, _ = both_passes(lambda x: recompute(block, x, preserve_rng_state=False))
    assert np.array_equal(repeated, plain)
    assert {"float32", "uint8"} <= {dtype for _, dtype, size in calls if size > 4000}


@numba
@pytest.mark.parametrize("slow_part", ["link", "codec"])
def test_auto_compresses_where_that_is_faster_and_a_resume_keeps_its_choice(
    slow_part, backend, monkeypatch
):
    def delayed(owner, name, seconds_for):
        stock = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args: (time.sleep(seconds_for(*args)), stock(*args))[1]
        )

    def ratio_with(state):
        with synced(model, "auto") as sync:
            if state and RANK:
                sync.set_state_dict(state)
            both_passes(model)
            return bytes_in(both_passes(model)[1]) / stock, sync.state_dict()

    stock = bytes_in(both_passes(model := Sends(_AllToAll.apply))[1])
    if slow_part == "link":
        delayed(Transport, "all_to_all", lambda _, payload: len(payload) / 1e6)
    else:
        delayed(TokenCodec, "encode", lambda *_: 0.05)
    ratio, state = ratio_with(None)
    assert ratio == pytest.approx(8.25 / 32 if slow_part == "link" else 1)
    monkeypatch.setattr(activation_channel, "time_exchange", None)
    assert ratio_with(qcomm.unpack(qcomm.pack(state, "none")))[0] == ratio


@numba
def test_a_state_of_version_1_loads(backend):
    saved = json.loads((ROOT / "tests/golden/activations_v1.json").read_text())
    with synced(Sends(None), {"experts": "auto"}) as sync:
        sync.set_state_dict({**sync.state_dict(), "activations": saved})
        assert sync.state_dict()["activations"] == saved
        with pytest.raises(ValueError, match="version 1 of the activations"):
            sync.set_state_dict({**sync.state_dict(), "activations": {**saved, "version": 2}})


@numba
def test_the_first_line_names_deepep_and_nothing_stays_patched(backend):
    class DeepEPMoECommunication:
        pass

    model, before = Sends(None), dict(vars(paddle.base.core.ProcessGroup))
    model.communication = DeepEPMoECommunication()
    with synced(model, {"experts": "int8", "tensor": "auto"}) as sync:
        assert (
            "activations (int8 for experts; auto for tensor), but not those that pass DeepEP"
            in str(sync)
        )
    assert [
        name
        for name, one in vars(paddle.base.core.ProcessGroup).items()
        if hasattr(one, "__wrapped__") != hasattr(before[name], "__wrapped__")
    ] == []


def test_qcomm_check_tries_each_exchange_and_finds_a_fault(backend, monkeypatch):
    assert [trial.problem for trial in activation_trials("int8", Transport.of())] == [""] * 4
    monkeypatch.setattr(
        TokenCodec, "encode", lambda _, parts, nbytes: paddle.zeros([nbytes], "uint8")
    )
    assert all("error" in trial.problem for trial in activation_trials("int8", Transport.of()))
