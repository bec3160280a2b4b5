"""Sharded jobs with real 16-bit weights and fp32 masters, on the test device."""

import functools
import math
import os
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import paddle
from cpu_stand_ins import use_master_adamw, with_bf16_weights
from paddle import nn
from paddlenlp.trainer import TrainerCallback
from sharded_checks import mode, run

from harness.jobs.fleets import MASTER_GRADIENTS
from harness.ranks import RANK, WORLD, digest, draws, gather
from paddle_qcomm.sync.sharded import step_flags

STEPS = int(os.environ.get("WEIGHT_STEPS", "8"))
CONSTANT = {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


class Small(nn.Layer):
    """Its sizes need padding. No input reads the table's last rows, which hold odd values."""

    def __init__(
        self, dtype="bfloat16", odd=(math.nan, -0.0, math.inf), overflow_at=None, freezes=True
    ):
        super().__init__()
        self.table = nn.Embedding(259, 100)
        self.layers = nn.Sequential(nn.Linear(100, 301), nn.Tanh(), nn.Linear(301, 100))
        self.frozen = nn.Linear(100, 100, bias_attr=False)
        self.head = nn.Linear(100, 256)
        for number, weight in enumerate(self.parameters()):
            values = 0.02 * draws(0, weight.shape, number)
            if weight is self.table.weight and odd:
                values[256:] = np.float32(odd)[:, None]
            weight.set_value(values)
        self.frozen.weight.trainable = not freezes
        self.calls, self.overflow_at = 0, overflow_at
        if dtype != "float32":
            with_bf16_weights(self, dtype)

    @paddle.amp.auto_cast(enable=False)
    def forward(self, input_ids, labels):
        self.calls += 1
        hidden = 10 * self.table(input_ids)
        loss = nn.functional.cross_entropy(
            self.head(self.frozen(self.layers(hidden)) + hidden), labels
        )
        return loss * 1e9 if self.calls == self.overflow_at else loss


def job(stage, *options, **changes):
    usual = {"max_steps": STEPS, "gradient_accumulation_steps": 1, "make_model": Small}
    usual.update(CONSTANT, logging_steps=2 if "overlap" in "".join(options) else 1)
    return mode(stage, *options, **{**usual, **MASTER_GRADIENTS, **changes})


def of(model, **options):
    return functools.partial(model, **options)


class Events(TrainerCallback):
    """All that can leave ranks with other weights than their owners think, after steps 2 to 5."""

    def on_step_end(self, args, state, control, model, **kwargs):
        paddle.device.synchronize()  # As Paddle asks of those who overlap its transfers.
        weights, step = [one for one in model.parameters() if one.trainable], state.global_step
        if step == 1:
            self.best = [weight.numpy() for weight in weights]
        for weight, best in zip(weights, self.best):
            values = weight.astype("float32").numpy()
            if step == 2 and RANK == 1:  # One weight of each tensor, on one rank.
                values.flat[values.size // 3] += 0.01
            if step == 4:  # An average is swapped in on all ranks.
                values *= 0.99
            if step in (2, 4, 5):
                new = paddle.to_tensor(best if step == 5 else values).astype(weight.dtype)
                weight.copy_(new, True)


def prepare(trainer):
    trainer.set_optimizer_grouped_parameters([w for w in trainer.model.parameters() if w.trainable])
    use_master_adamw(trainer)


def train(config, options, resume=None, callbacks=(), door="callback"):
    trainer = run(door, config, options, resume, None, callbacks, prepare=prepare)
    trainer.losses = [log["loss"] for log in trainer.watch.logs]
    return trainer


def bits(trainer):
    """After a forward pass, which finishes an overlapped transfer."""
    if "allgather_overlap" in trainer.args.sharding_parallel_config:
        ids = paddle.zeros([1, 1], "int64")
        trainer.model(ids, ids)
    return digest(*trainer.model.parameters())


def all_bytes(trainer):
    """Of all ranks, after the first step, by the test device's own trace."""
    return sum(gather(sum(size for _, dtype, size in trainer.calls if dtype != "-")))


def check_lossless(options, callbacks=lambda: [Events()]):
    # Where all ranks shard, lossless weights carry the guards' alarms, which otherwise wait.
    all_ranks_shard = options.get("sharding_parallel_degree", WORLD) == WORLD
    with patch.object(step_flags, "_STEPS_BETWEEN_ALARMS", 1) if all_ranks_shard else nullcontext():
        whole = train({"weights": "none"}, options, None, callbacks())
    ours = train({"weights": "lossless"}, options, None, callbacks())
    assert ours.losses == whole.losses and bits(ours) == bits(whole)
    assert all_bytes(ours) < 0.9 * all_bytes(whole)
    return ours
