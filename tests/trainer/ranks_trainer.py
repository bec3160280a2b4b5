import functools
import shutil

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddlenlp.trainer import Trainer, TrainerCallback
from support import with_head_in

from harness.jobs.training import SAMPLES, HalfModel, build, llama, settings, train, weights
from harness.ranks import RANK, digest, gather
from paddle_qcomm.paddlenlp import QCommCallback, QCommTrainer, QCommTrainingArguments

dist.init_parallel_env()
DOORS = ["callback", "mixin"]


def create_sgd(trainer, lr_scheduler=None):
    trainer.optimizer = paddle.optimizer.SGD(1.0, parameters=trainer.model.parameters())


MODES = {
    "plain": {},
    "accumulation": {"gradient_accumulation_steps": 3},
    "recompute": {"recompute": True},
    "recompute and accumulation": {"recompute": True, "gradient_accumulation_steps": 2},
    "lora": {"make_model": functools.partial(llama, lora=True)},
    "master gradients": {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True},
    "expert parallel": {"use_expert_parallel": True},
}


@functools.cache
def stock(mode):
    return train("stock", **MODES[mode])


@pytest.mark.parametrize(
    ("mode", "door"),
    [*((mode, door) for mode in MODES for door in DOORS), ("recompute", "add_callback")],
)
def test_a_quarter_of_the_bytes_for_the_same_loss(mode, door):
    trainer, reference = train(door, **MODES[mode]), stock(mode)
    ratio = trainer.watch.bytes_per_step / reference.watch.bytes_per_step
    assert 0.25 < ratio <= 0.28
    assert trainer.watch.loss == pytest.approx(reference.watch.loss, rel=0.01)
    assert weights(trainer) != weights(reference)
    # A callback that was listed before ours still sees averaged gradients.
    assert len(set(map(tuple, gather(trainer.watch.gradients)))) == 1


def test_half_of_the_bytes_of_bf16_gradients(monkeypatch):
    monkeypatch.setattr(Trainer, "create_optimizer", create_sgd)
    reference, *ours = (train(door, with_head_in("int8"), HalfModel) for door in ["stock", *DOORS])
    for trainer in ours:
        ratio = trainer.watch.bytes_per_step / reference.watch.bytes_per_step
        assert 0.5 < ratio <= 0.55
        assert trainer.watch.loss == pytest.approx(reference.watch.loss, rel=0.01)
        assert trainer.watch.logs[-1]["qcomm/ratio"] == pytest.approx(1.94, abs=0.01)
    assert weights(ours[0]) == weights(ours[1])


def test_none_matches_stock_and_off_is_stock():
    exact, off = train("callback", "none"), train("mixin", "off")
    for ours, theirs in zip(exact.model.parameters(), stock("plain").model.parameters()):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)
    assert weights(off) == weights(stock("plain"))
    assert "train" not in vars(off) and "qcomm/ratio" not in off.watch.logs[-1]


def test_logs_and_messages(capsys):
    warming, compressed = train("mixin", {"warmup_steps": 4}).watch.logs
    assert (warming["qcomm/ratio"], warming["qcomm/error"]) == (1, 0)
    assert compressed["qcomm/ratio"] == pytest.approx(3.88, abs=0.01)
    assert 0.003 < compressed["qcomm/error"] < 0.008 and compressed["qcomm/sync_ms"] > 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[qcomm]")]
    if RANK == 0:
        start, end, gain = lines
        assert "codec int8 after 4 exact steps, route all-gather" in start
        assert "gloo with Numba kernels, 2 ranks" in start and "fewer bytes" in end
        assert "of it in sync" in gain and "stock's would take about" in gain
    else:
        assert not lines


def test_each_log_has_an_error_of_its_own():
    assert len({log["qcomm/error"] for log in train("mixin", logging_steps=2).watch.logs}) == 4


def test_a_stock_trainer_says_that_it_ignores_the_argument():
    args = QCommTrainingArguments(**settings(max_steps=1), qcomm="int8")
    with pytest.warns(UserWarning, match="qcomm is off: Trainer ignores `--qcomm int8`"):
        Trainer(llama(), args=args, train_dataset=SAMPLES).train()


@pytest.mark.parametrize("own", ["int8", "off", {"codec": "int4"}], ids=str)
def test_a_callback_that_overrides_the_argument_says_so(own, recwarn):
    args = QCommTrainingArguments(**settings(max_steps=1), qcomm="int4")
    Trainer(llama(), args=args, train_dataset=SAMPLES, callbacks=[QCommCallback(own)]).train()
    said = any("`--qcomm int4` has no effect" in str(one.message) for one in recwarn)
    assert said == isinstance(own, str)


SAVING = {"config": {"warmup_steps": 5}, "save_strategy": "steps", "save_steps": 4}


@pytest.mark.parametrize("door", [*DOORS, "add_callback"])
def test_resume_is_bit_identical(door):
    unbroken = train(door, **SAVING)
    checkpoint = f"{unbroken.args.output_dir}/checkpoint-4"
    assert weights(train(door, resume=checkpoint, **SAVING)) == weights(unbroken)


def test_resume_after_skipped_steps():
    options = {**SAVING, "skip_data_intervals": [[2, 3]]}
    unbroken = train("mixin", **options)
    checkpoint = f"{unbroken.args.output_dir}/checkpoint-4"
    assert weights(train("mixin", resume=checkpoint, **options)) == weights(unbroken)


def test_resume_when_only_one_rank_has_a_checkpoint():
    unbroken = train("mixin", **SAVING)
    if RANK == 0:
        shutil.copytree(f"{unbroken.args.output_dir}/checkpoint-4", "only-here")
    dist.barrier()
    # Ranks of one machine share its disk, so they are told apart as hosts are.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDLE_RANK_IN_NODE", "0")
        resumed = build("callback", **SAVING)
        resumed.args.output_dir += f"-host{RANK}"
        with paddle.utils.unique_name.guard():
            resumed.train("only-here" if RANK == 0 else None)
    assert weights(resumed) == weights(unbroken)


def test_a_second_train_call_resumes_on_every_rank():
    trainer = train("callback", **SAVING)
    unbroken = weights(trainer)
    with paddle.utils.unique_name.guard():
        trainer.train(f"{trainer.args.output_dir}/checkpoint-4")
    assert weights(trainer) == unbroken


@pytest.mark.parametrize("door", DOORS)
def test_flags_and_bool_buffers_travel_as_int32(door, monkeypatch):
    def with_mask():
        model = llama()
        model.register_buffer("mask", paddle.to_tensor([RANK == 0]))
        return model

    stock_train, seen, dtypes = Trainer.train, [], set()

    def noting(collective):
        def call(tensor, *args, **kwargs):
            dtypes.add(tensor.dtype)
            return collective(tensor, *args, **kwargs)

        return call

    def train_with_bool_flag(self, **kwargs):
        flag = paddle.to_tensor([RANK == 0])
        paddle.distributed.all_reduce(flag)
        seen.append(flag.item())
        return stock_train(self, **kwargs)

    monkeypatch.setattr(Trainer, "train", train_with_bool_flag)
    monkeypatch.setattr(dist.stream, "all_reduce", noting(dist.stream.all_reduce))
    monkeypatch.setattr(dist.stream, "broadcast", noting(dist.stream.broadcast))
    trainer = train(door, make_model=with_mask, max_steps=1)
    assert seen == [True] and trainer.model.mask.item()
    assert dtypes == {paddle.int32, paddle.float32}


class Explode(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        raise ZeroDivisionError


def patchable():
    return (
        dist.all_reduce,
        dist.broadcast,
        hybrid_parallel_util.fused_allreduce_gradients_with_group,
    )


STOCK_FUNCTIONS = patchable()


@pytest.mark.parametrize("door", [*DOORS, "add_callback"])
def test_nothing_stays_patched(door):
    trainer = train(door, max_steps=1)
    assert patchable() == STOCK_FUNCTIONS and trainer.model_wrapped.grad_need_sync
    trainer = build(door)
    trainer.add_callback(Explode())
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    if door != "add_callback":
        assert patchable() == STOCK_FUNCTIONS
    batch = {key: paddle.to_tensor(value[None]) for key, value in SAMPLES[RANK].items()}
    trainer.model_wrapped(**batch)[0].backward()
    assert patchable() == STOCK_FUNCTIONS
    assert len(set(gather(digest(*(one.grad for one in trainer.model.parameters()))))) == 1


def test_evaluation_during_training_leaves_the_sync_alone():
    trainer = train("mixin", evaluation_strategy="steps", eval_steps=4)
    assert weights(trainer) == weights(train("mixin"))


@pytest.mark.parametrize("door", DOORS)
def test_ranks_that_differ_are_named_before_the_broadcast(door):
    def uneven():
        return nn.Linear(4, 4 + RANK)

    with pytest.raises(ValueError, match=r"rank 1: weight \(float32, \[4, 5\]\)"):
        train(door, make_model=uneven)
    with pytest.raises(ValueError, match=r"rank 1: lost\.yaml: no such file"):
        train(door, "lost.yaml" if RANK else "int8")


def test_argument_and_callback_together():
    def both(codec):
        args = QCommTrainingArguments(**settings(), qcomm="int8")
        return QCommTrainer(llama(), args=args, callbacks=[QCommCallback(codec)])

    callbacks = both({"codec": "int8"}).callback_handler.callbacks
    assert sum(isinstance(callback, QCommCallback) for callback in callbacks) == 1
    with pytest.raises(ValueError, match="turned on twice"):
        both("none")


def test_a_train_method_that_calls_no_callback_gets_a_warning(monkeypatch):
    monkeypatch.setattr(Trainer, "train", lambda self: None)
    with pytest.warns(UserWarning, match="compressed nothing: Trainer.train never called"):
        build("callback").train()


def test_a_loop_that_skips_our_hook_is_stopped():
    trainer = build("mixin")
    trainer.callback_handler.on_optimizer_begin = lambda *args, **kwargs: None
    with pytest.raises(RuntimeError, match="without calling on_optimizer_begin"):
        trainer.train()
