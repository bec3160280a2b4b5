"""Checks that hold for every way to shard, on the test device."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.trainer import TrainerCallback
from support import WITH_FEEDBACK, as_numpy, relative_error

from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet
from harness.jobs.training import build, finish
from harness.ranks import RANK, draws, gather, trace

GRADIENTS_ONLY = {"codec": "int8", "weights": "none"}
SHORT = {
    "max_steps": 3,
    "logging_steps": 3,
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 1,
}


def mode(stage, *options, **changes):
    found = {**SHORT, "sharding": f"stage{stage}", "sharding_parallel_config": " ".join(options)}
    return {**found, **(MASTER_GRADIENTS if "split_param" in options else {}), **changes}


class Given(nn.Layer):
    """Its weights start at zero, and each call's gradients are `gradient(call, shape)`."""

    def __init__(self, gradient):
        super().__init__()
        zeros, self.gradient, self.calls = nn.initializer.Constant(0), gradient, 0
        for name, shape in [
            ("amax", [16]),
            ("kept", [40, 50]),
            ("a", [70, 900]),
            ("b", [300, 200]),
        ]:
            setattr(self, name, self.create_parameter(shape, default_initializer=zeros))

    def forward(self, input_ids, labels):
        self.calls += 1
        return sum(
            (weight * paddle.to_tensor(self.gradient(self.calls, weight.shape))).sum()
            for weight in self.parameters()
        )


def noise(call, shape, rank=RANK):
    return draws(rank, shape, call) + draws(9, shape)


class Start(TrainerCallback):
    """Notes the trace's length after the first step, which has set-up traffic."""

    def on_step_end(self, args, state, control, **kwargs):
        self.marks = [*getattr(self, "marks", []), len(trace())]


def run(door, config, options, resume=None, sgd=None, callbacks=(), prepare=None):
    """Plain SGD shows a wrong scale, which Adam and clipping would hide."""
    if "sharding" in options:
        init_fleet(**{key: value for key, value in options.items() if key != "make_model"})
    trainer = build(door, config, **options)
    if sgd:
        trainer.optimizer = paddle.optimizer.SGD(sgd, parameters=trainer.model.parameters())
    if prepare:
        prepare(trainer)
    for callback in [start := Start(), *callbacks]:
        trainer.add_callback(callback)
    finish(trainer, resume)
    trainer.calls = trace()[start.marks[0] : start.marks[-1]]
    if hasattr(trainer.model_wrapped, "get_all_parameters"):
        trainer.model_wrapped.get_all_parameters()
    trainer.weights = np.concatenate([as_numpy(one).ravel() for one in trainer.model.parameters()])
    return trainer


def gradient_bytes(trainer, reductions=("reduce", "reduce_scatter", "all_reduce")):
    """Over all ranks. Parameters travel by broadcast and all-gather, and activations by send."""
    mine = [size for call, dtype, size in trainer.calls if call in reductions or dtype == "uint8"]
    return sum(gather(sum(mine)))


def other_floats(trainer):
    moves = ("broadcast", "all_gather", "send")
    return sorted(call for call in trainer.calls if call[0] in moves and "float" in call[1])


def check_against_stock(options):
    start = run("stock", None, {**options, "max_steps": 1}, sgd=1e-30).weights
    stock = run("stock", None, options, sgd=0.05)
    exact, ours = (
        run("callback", "none", options, sgd=0.05),
        run("mixin", GRADIENTS_ONLY, options, sgd=0.05),
    )
    assert relative_error(exact.weights - start, stock.weights - start) < 1e-4
    assert 1e-3 < relative_error(ours.weights - start, stock.weights - start) < 0.02
    assert ours.watch.loss == pytest.approx(stock.watch.loss, rel=0.01)
    # Tensor parallel also reduces activations, which are all the floats that we reduce.
    others = (
        gradient_bytes(ours) - gradient_bytes(ours, ())
        if "tensor_parallel_degree" in options
        else 0
    )
    sums = (options["max_steps"] - 1) * (2 if options["sharding"] == "stage2" else 1)
    assert not others or gradient_bytes(stock) - others >= sums * sum(gather(4 * start.size)) / 2
    ratio = (gradient_bytes(ours) - others) / (gradient_bytes(stock) - others)
    total = ours.watch.bytes_per_step / stock.watch.bytes_per_step
    print(f"RES of stock's bytes: gradients {ratio:.3f}, in all {total:.3f}")
    # It can be under a quarter: stock also sends spare room, and slices that others own.
    assert 0.1 < ratio <= 0.28
    assert other_floats(ours) == other_floats(stock)
    return ours


def check_resume(options, config=WITH_FEEDBACK):
    options = {**options, "max_steps": 4}
    unbroken = run("mixin", config, {**options, "save_strategy": "steps", "save_steps": 2})
    resumed = run("callback", config, options, f"{unbroken.args.output_dir}/checkpoint-2")
    assert np.array_equal(resumed.weights, unbroken.weights)
    return unbroken
