"""qcomm is on in only one rank's Trainer: PaddleFormers' if that is installed, else PaddleNLP's."""

import time
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from attendance_fixtures import fresh_attendance  # noqa: F401
from support import assert_same_on_all_ranks, recorded_calls

from harness.ranks import ON_DEVICE, RANK
from paddle_qcomm.comm import roll_call

PACKAGE = "paddleformers" if find_spec("paddleformers") else "paddlenlp"
stock, ours = import_module(f"{PACKAGE}.trainer"), import_module(f"paddle_qcomm.{PACKAGE}")
pytestmark = pytest.mark.usefixtures("fresh_attendance")
dist.init_parallel_env()
ROWS = np.random.default_rng(0).standard_normal((8, 16), np.float32)


class Model(paddle.nn.Linear):
    def forward(self, values, labels):
        return ((super().forward(values) - labels) ** 2).mean()


class SlowAtTheEnd(stock.TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        time.sleep(0.5 * RANK)


def build(door, config=None, callbacks=()):
    settings = {"output_dir": "on_some", "device": "testdev" if ON_DEVICE else "cpu"}
    settings.update(max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=1)
    settings.update(save_strategy="no", report_to=["none"], disable_tqdm=True)
    settings.update(sharding="", amp_master_grad=False)
    job = {"model": Model(16, 16), "train_dataset": [{"values": x, "labels": x} for x in ROWS]}
    if door == "argument":
        args = ours.QCommTrainingArguments(**settings, qcomm=config)
        return ours.QCommTrainer(args=args, callbacks=list(callbacks), **job)
    callbacks = [ours.QCommCallback(config)] if door == "callback" else []
    return stock.Trainer(args=stock.TrainingArguments(**settings), callbacks=callbacks, **job)


@pytest.mark.parametrize(
    ("door", "others_door", "off_rank"),
    [("argument", "argument", 1), ("callback", "callback", 0), ("argument", "stock", 1)],
)
def test_the_rank_without_qcomm_is_named(door, others_door, off_rank, monkeypatch):
    trainer, with_qcomm = build(others_door, "off"), build(door, "int8")
    expected = pytest.raises(RuntimeError, match=f"only some ranks, and off for rank {off_rank}")
    if others_door == "stock":  # It says nothing, so only the timeout tells.
        monkeypatch.setattr(roll_call, "GLOO_SECONDS", 0.1)
        monkeypatch.setenv("PADDLE_PG_TIMEOUT", "100")
        expected = pytest.raises(TimeoutError, match=f"for rank {off_rank} at its start")
    if off_rank != RANK:
        with recorded_calls() as calls, expected:
            with_qcomm.train()
        assert not calls
    trainer.train()  # The other rank is in this already.
    assert_same_on_all_ranks(*trainer.model.parameters())


def test_a_rank_that_is_slow_to_end_a_run_without_qcomm_is_no_error():
    without, trainer = build("argument", "off", [SlowAtTheEnd()]), build("argument", "int8")
    without.train()
    trainer.train()
    assert_same_on_all_ranks(*trainer.model.parameters())
