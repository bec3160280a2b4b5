"""The protection of small gradients and updates, in a Trainer, in each way to shard."""

import functools
import re

import numpy as np
import pytest
from sharded_checks import Given, mode, noise, run

from harness.jobs.training import TrainerCallback
from harness.ranks import RANK, WORLD, gather

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
MODES = {
    "stage 1": (1,),
    "split_param": (1, "split_param"),
    "stage 2": (2,),
    "stage 3": (3,),
}
B = slice(-300 * 200, None)
SIZES = np.where(np.arange(200) % 12, 1, 1e4).astype(np.float32)


def options_for(name, start=1, **changes):
    """From the step `start` on, the parameter `b` has large columns."""

    def gradient(call, shape):
        return noise(call, shape) * (SIZES if shape == [300, 200] and call >= start else 1)

    given = {"make_model": functools.partial(Given, gradient), "gradient_accumulation_steps": 1}
    # On four ranks, two sharding groups sum their shards once more.
    return mode(*MODES[name], **given, sharding_parallel_degree=2, max_grad_norm=0.0, **changes)


def error_in_b(ours, stock):
    ours, stock = (one[B].reshape(300, 200) / SIZES for one in (ours, stock))
    return np.linalg.norm(ours - stock) / np.linalg.norm(stock)


class Weights(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        self.b = [*getattr(self, "b", []), model.b.numpy().ravel()]


@pytest.mark.parametrize("name", MODES)
def test_small_gradients_arrive_and_the_logs_tell(name, backend, capsys):
    options = options_for(name)
    stock, ours = (run("mixin", config, options, sgd=1.0) for config in ("off", "int8"))
    assert error_in_b(ours.weights, stock.weights) < 0.005
    assert len(set(logged := gather(ours.watch.logs[-1]["qcomm/worst_error"]))) <= WORLD // 2
    assert 0.004 < max(logged) < 0.02
    printed = capsys.readouterr().out
    if RANK == 0:
        assert re.search(r"protected the gradients of 1 parameter .*: b \(\S+, now bf16\)", printed)
        assert re.search(r"sent .*; the largest per-weight error is \S+, in (a|kept)\n", printed)


@pytest.mark.parametrize("name", MODES)
def test_a_resume_gives_the_same_bits_during_an_alarm(name, backend):
    class FromTheCheckpoint(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.calls = state.global_step

    options = options_for(name, start=2, max_steps=13)
    saving = {**options, "save_strategy": "steps", "save_steps": 2}
    unbroken = run("mixin", "int4", saving, sgd=1.0)
    checkpoint = f"{unbroken.args.output_dir}/checkpoint-2"
    resumed = run("mixin", "int4", options, checkpoint, 1.0, [FromTheCheckpoint()])
    assert np.array_equal(resumed.weights, unbroken.weights)


@pytest.mark.parametrize("name", ["stage 1", "split_param", "stage 2"])
def test_small_updates_of_quantized_weights_arrive(name, backend, capsys):
    def second_update(weights):
        config = {"codec": "none", "weights": weights}
        run("mixin", config, options_for(name), sgd=1.0, callbacks=[seen := Weights()])
        return seen.b[1] - seen.b[0]

    assert 0 < error_in_b(second_update("int8"), second_update("none")) < 0.005
    assert RANK or "protected the updates of 1 parameter" in capsys.readouterr().out
