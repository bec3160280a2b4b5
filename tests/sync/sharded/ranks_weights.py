"""Updated weights under sharding. `WEIGHT_STEPS` makes the runs longer."""

from unittest.mock import patch

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import (
    dygraph_sharding_optimizer as sharding_optimizers,
)
from paddlenlp.trainer import TrainerCallback
from sharded_checks import Given, mode, noise, run
from support import as_numpy, relative_error, with_head_in
from weight_jobs import STEPS, Events, Small, all_bytes, bits, check_lossless, job, of, train

from harness.jobs.training import Watch
from harness.ranks import RANK, WORLD, digest, gather
from paddle_qcomm.paddle_compat import tensors
from paddle_qcomm.paddle_compat.frames import calling_trainer
from paddle_qcomm.sync.sharded.weight_overlap import WeightOverlap

numba = pytest.mark.parametrize("backend", ["numba"], indirect=True)
portable = pytest.mark.parametrize("backend", ["portable"], indirect=True)
STOCK_JOB = job(1, "split_param")
FP32 = {"make_model": of(Small, dtype="float32"), "bf16": False, "amp_master_grad": False}
FP32["fp16_opt_level"] = "O1"
UNFROZEN = {"make_model": of(Small, freezes=False)}  # Paddle's overlap fails on a frozen weight.
PLAIN = {"stage 1": job(1), "split_param": STOCK_JOB, "stage 2": job(2)}
MODES = {
    **PLAIN,
    "stage 1 with overlap": job(1, "enable_stage1_broadcast_overlap"),
    "split_param with overlap": job(
        1, "split_param", "enable_stage1_allgather_overlap", **UNFROZEN
    ),
    "stage 2 with overlap": job(2, "enable_stage2_overlap"),
    "tensor fusion in fp32": job(1, "enable_stage1_tensor_fusion", **FP32),
}
FINITE = {"make_model": of(Small, odd=())}
INT4 = {"codec": "int4", "weights": "int4"}


def masters_of(trainer):
    optimizer = getattr(trainer.optimizer, "_optim", trainer.optimizer)
    return {name: master.numpy() for name, master in optimizer._master_weights.items()}


class EachStep(TrainerCallback):
    def __init__(self):
        self.digests, self.weights, self.kept = [], [], []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.digests.append(digest(*model.parameters()))
        self.weights.append(np.concatenate([as_numpy(one).ravel() for one in model.parameters()]))
        strategy = calling_trainer(self)[0].callback_handler.callbacks[0]._session._strategy
        self.kept.append(sum(map(tensors.nbytes_of, strategy.weights._transfer.copies.values())))


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "cuda" if "overlap" in name else "numba") for name in MODES],
    indirect=["backend"],
)
def test_lossless_gives_the_bits_of_stocks_transfer_across_every_event(name, backend):
    check_lossless(MODES[name])


@numba
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_fp32_weights(stage, backend):
    options = job(stage, **{**FP32, "make_model": of(Small, dtype="float32", odd=())})
    if stage < 3:
        check_lossless(options)
    exact, rounded = (train({"weights": way}, options) for way in ("none", "int8"))
    assert 0 < relative_error(rounded.weights, exact.weights) < 1e-3
    assert all_bytes(rounded) < 0.7 * all_bytes(exact)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_lossless_on_a_gpu(backend):
    check_lossless({**STOCK_JOB, "max_steps": 4}, lambda: [])


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", [name for name in MODES if "overlap" in name])
def test_with_overlap_the_weights_travel_during_the_forward_pass(name, backend, monkeypatch):
    def noting(self, slices, transport, arrivals):
        send(self, slices, transport, arrivals)
        steps.append(arrivals)

    def look(layer, inputs):
        if steps:
            in_flight.append([not arrival.is_completed() for arrival in steps[-1]])

    def make_model():
        model = MODES[name]["make_model"]()
        model.layers.register_forward_pre_hook(look)
        return model

    send, steps, in_flight = WeightOverlap.send, [], []
    monkeypatch.setattr(WeightOverlap, "send", noting)
    assign_by_size = sharding_optimizers.assign_group_by_size
    monkeypatch.setattr(
        sharding_optimizers,
        "assign_group_by_size",
        lambda weights, *_: assign_by_size(weights, 50_000),
    )
    options = {**MODES[name], "make_model": make_model, "max_steps": 6, "logging_steps": 6}
    quiet = {"on_step_end": lambda *_, **__: None}  # It would wait for the device.
    with patch.multiple(Watch, **quiet):
        check_lossless(options, lambda: [])
    # One transfer in each step. The first layer's weights have arrived, and the last one's not.
    assert len(steps) == 6 and len(in_flight) >= 5
    assert any(not row[0] and row[-1] for row in in_flight)


@numba
def test_error_feedback_adds_no_wait_and_forgets_an_overflow(backend):
    def flag_calls(config):
        return sum(call[:2] == ("all_reduce", "int32") for call in train(config, options).calls)

    options = {**STOCK_JOB, **FINITE, "max_steps": 3}
    assert flag_calls({"error_feedback": True}) == flag_calls("int8")

    def gradient(call, shape):
        return np.full(shape, np.inf, np.float32) if call == 2 else noise(call, shape)

    class Looks(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            strategy = calling_trainer(self)[0].callback_handler.callbacks[0]._session._strategy
            has_residuals.append(bool(strategy.channel.feedback))

    has_residuals, options = (
        [],
        mode(1, make_model=lambda: Given(gradient), gradient_accumulation_steps=1),
    )
    with patch("paddlenlp.trainer.Trainer._check_loss_valid"):
        run("callback", {"error_feedback": True}, options, None, 1.0, [Looks()])
    assert has_residuals == [True, False, True]


@portable
@pytest.mark.parametrize(
    "name", ["stage 1", "split_param", "stage 2 with overlap", "tensor fusion in fp32"]
)
def test_paddle_ops_give_the_bits_of_stocks_transfer_across_every_event(name, backend):
    check_lossless(MODES[name])


@numba
def test_lossless_across_a_skipped_fp16_step(backend, monkeypatch):
    monkeypatch.setattr("paddlenlp.trainer.Trainer._check_loss_valid", lambda *args: None)
    model = of(Small, dtype="float16", odd=(), overflow_at=3)
    options = job(1, make_model=model, bf16=False, fp16=True, scale_loss=128.0)
    check_lossless(options, lambda: [])
    train("int8", options, None, [seen := EachStep()])
    assert seen.digests[1] == seen.digests[2] != seen.digests[3]


@numba
@pytest.mark.parametrize("config", ["int8", INT4], ids=["lossless", "int4"])
@pytest.mark.parametrize("name", PLAIN)
def test_resume_is_bit_identical(name, config, backend):
    options = {**PLAIN[name], "learning_rate": 3e-4, "save_strategy": "steps", "save_steps": 4}
    unbroken = train(config, options)
    resumed = train(config, options, f"{unbroken.args.output_dir}/checkpoint-4")
    assert resumed.losses == unbroken.losses[4:] and bits(resumed) == bits(unbroken)


@pytest.mark.parametrize(
    ("backend", "rate", "most_bits"),
    [
        *(("numba", *case) for case in [(1e-6, 0.5), (1e-5, 1.5), (3e-4, 5), (10, 16.16)]),
        *(("portable", *case) for case in [(1e-5, 3), (3e-4, 8)]),
    ],
    indirect=["backend"],
)
def test_bits_for_each_weight(rate, most_bits, backend):
    options = {**STOCK_JOB, "learning_rate": rate, "max_steps": max(STEPS, 24)}
    whole, ours = (train({"weights": way}, options) for way in ("none", "lossless"))
    stock = sum(gather(sum(size for _, dtype, size in whole.calls if dtype == "bfloat16")))
    found = 16 * (all_bytes(ours) - all_bytes(whole) + stock) / stock
    print(f"RES {found:.2f} bits for each weight at {rate} on {WORLD} ranks")
    assert 0.2 < found <= most_bits


@pytest.mark.parametrize(
    ("backend", "config", "rate", "most"),
    [
        ("numba", {"codec": "int8"}, 1e-5, 0.21),
        ("portable", {"codec": "int8"}, 1e-5, 0.25),
        ("numba", {"codec": "int4"}, 1e-5, 0.13),
        ("numba", INT4, 1e-5, 0.19),
        ("numba", INT4, 1e-2, 0.19),
    ],
    indirect=["backend"],
)
def test_all_bytes_of_the_stock_job_and_their_log(config, rate, most, backend, capsys):
    options = {**STOCK_JOB, **FINITE, "learning_rate": rate, "max_steps": max(STEPS, 12)}
    stock, ours = train(None, options, door="stock"), train(with_head_in(**config), options)
    share = ours.watch.bytes_per_step / stock.watch.bytes_per_step
    assert share <= most
    logged = np.median([log["qcomm/total_ratio"] for log in ours.watch.logs])
    assert np.mean(gather(1 / logged)) == pytest.approx(share, rel=0.05)
    assert RANK or "; with the weights, " in capsys.readouterr().out
    print(f"RES {share:.3f} of stock's bytes with {config} at {rate}")


@numba
@pytest.mark.parametrize("name", PLAIN)
def test_int4_shares_rounded_weights_and_ends_with_the_exact_ones(name, backend):
    options = {**PLAIN[name], "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 5}
    ours = train({"codec": "none", "weights": "int4"}, options, None, [seen := EachStep()])
    stock = train("none", options, None, [exact := EachStep()])
    assert gather(seen.digests) == [seen.digests] * WORLD
    is_finite = np.isfinite(exact.weights[0])
    assert np.array_equal(np.isfinite(seen.weights[-2]), is_finite)
    first, second, third = (exact.weights[step][is_finite] for step in range(3))
    assert 0.01 < relative_error(seen.weights[1][is_finite] - first, second - first) < 0.15
    # Each step makes up for the one before, so the distance from the exact run does not grow.
    distances = [np.linalg.norm((a - b)[is_finite]) for a, b in zip(seen.weights, exact.weights)]
    assert distances[3] < 0.2 * np.linalg.norm(third - second)
    assert ours.watch.loss == pytest.approx(stock.watch.loss, rel=0.01)
    # Every master, rounded, is in every rank's final model.
    final = ours.weights.astype(np.float32).tobytes()
    for master in masters_of(ours).values():
        rounded = paddle.to_tensor(master.ravel()[:64]).astype("bfloat16").astype("float32")
        assert not rounded.any() or rounded.numpy().tobytes()[:128] in final
    assert len(set(gather(final))) == 1
    if RANK == 0:
        saved = paddle.load(f"{ours.args.output_dir}/checkpoint-5/model_state.pdparams")
    stopped = train({"codec": "none", "weights": "int4"}, {**options, "max_steps": 5})
    assert RANK or digest(*saved.values()) == bits(stopped) != seen.digests[4]


@numba
@pytest.mark.parametrize("name", ["split_param", "tensor fusion in fp32", "stage 2 with overlap"])
def test_int4_keeps_ranks_equal_and_edits_across_every_event(name, backend):
    options = {**MODES[name], "learning_rate": 1e-4}
    ours = train(
        {"codec": "none", "weights": "int4"}, options, None, [seen := EachStep(), Events()]
    )
    stock = train("none", options, None, [Events()])
    assert gather(seen.digests) == [seen.digests] * WORLD
    is_finite = np.isfinite(stock.weights)
    assert relative_error(ours.weights[is_finite], stock.weights[is_finite]) < 1e-3


@numba
def test_a_rule_keeps_a_weight_exact_inside_a_buffer(backend):
    config = {"codec": "none", "weights": "int4", "rules": [{"match": "head.*", "codec": "none"}]}
    options = {**STOCK_JOB, **FINITE, "learning_rate": 1e-3, "max_steps": 3}
    runs = [train(one, options, None, [seen := EachStep()]) and seen for one in (config, "none")]
    is_same, head = runs[0].weights[1] == runs[1].weights[1], 101 * 256
    assert is_same[-head:].all() and is_same[:-head].mean() < 0.9


@numba
@pytest.mark.parametrize("config", ["int8", INT4], ids=["lossless", "int4"])
def test_a_rank_keeps_one_16_bit_copy_of_its_own_shard(config, backend):
    ours = train(config, {**STOCK_JOB, "max_steps": 3}, None, [seen := EachStep()])
    buffers = [buffer.param_storage for buffer in ours.optimizer._comm_buffer_list]
    assert max(seen.kept) == sum(map(tensors.nbytes_of, buffers)) // WORLD


class FreesExperts(TrainerCallback):
    """As PaddleFormers' FP8 callback, but after the backward pass: this model has no FP8 copy."""

    def on_optimizer_begin(self, args, state, control, optimizer, **kwargs):
        optimizer.clear_param_storage("moe_expert")


def with_experts():
    model = Small(odd=())
    for weight in model.layers.parameters():
        weight.color = "moe_expert"
    return model


@numba
@pytest.mark.parametrize("way", [None, "int4"])
def test_weights_that_are_freed_between_steps_get_no_copy(way, backend):
    options = {**STOCK_JOB, "make_model": with_experts, "max_steps": 3}
    ours = train({"weights": way}, options, None, [FreesExperts(), seen := EachStep()])
    experts, others = (
        sum(tensors.nbytes_of(buffer.param_storage) for buffer in buffers) // WORLD
        for buffers in map(ours.optimizer._color_to_comm_buffer_list.get, ["moe_expert", -1])
    )
    assert experts and max(seen.kept) == others
    assert gather(seen.digests) == [seen.digests] * WORLD
    assert way or bits(ours) == bits(train({"weights": "none"}, options))


@numba
@pytest.mark.parametrize("masters", [True, False])
def test_stage_3_gathers_int8_and_keeps_its_slices_exact(masters, backend, capsys):
    options = job(3, **FINITE, learning_rate=1e-4, amp_master_grad=masters)
    stock = train(None, options, door="stock")
    ours = train(with_head_in("int8", weights="int8"), options)
    share = ours.watch.bytes_per_step / stock.watch.bytes_per_step
    assert ours.losses != stock.losses and ours.losses == pytest.approx(stock.losses, rel=1e-3)
    assert share <= 0.4
    still = {**options, "learning_rate": 0.0, "max_steps": 2}
    assert bits(train({"weights": "int8"}, still)) == bits(train(None, still, door="stock"))
    train("int8", still)
    assert RANK or "weights as in stock (stage 3 keeps no earlier" in capsys.readouterr().out
    print(f"RES stage 3 sends {share:.3f} of stock, with master gradients: {masters}")


@pytest.mark.parametrize(
    ("backend", "config", "told"),
    [
        ("numba", "int8", "weights lossless"),
        ("numba", "none", "weights as in stock\n"),
        ("portable", "int8", "weights lossless"),
        ("numba", {"codec": "none", "weights": "lossless"}, "weights lossless"),
    ],
    indirect=["backend"],
)
def test_the_default_and_the_line_at_the_start(backend, config, told, capsys):
    ours = train(config, {**STOCK_JOB, "max_steps": 2})
    assert RANK or told in capsys.readouterr().out
    assert any(dtype == "bfloat16" for _, dtype, _ in ours.calls) == ("stock" in told)


@numba
def test_auto_times_both_ways_and_keeps_to_one(backend, capsys):
    ours = train({"codec": "none", "weights": "auto"}, {**STOCK_JOB, "max_steps": 10})
    is_smaller = [log["qcomm/total_ratio"] > 1.2 for log in ours.watch.logs]
    assert is_smaller[:8] == [False] * 5 + [True] * 3
    assert gather(is_smaller[8]) == [is_smaller[9]] * WORLD
    chosen = "lossless" if is_smaller[9] else "none"
    assert RANK or f"auto chose `weights: {chosen}`" in capsys.readouterr().out
    assert bits(ours) == bits(train("none", {**STOCK_JOB, "max_steps": 10}))
