"""A weight whose gradient is zero on all ranks must end with the bits that stock gives it."""

import functools
import os

import numpy as np
import paddle
import pytest
from paddle import nn
from sharded_checks import SHORT, mode, run
from support import WITH_FEEDBACK, as_numpy, relative_error

from harness.jobs.fleets import leave_fleet
from harness.ranks import RANK, draws

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
# Adam moves a weight by a full step for any noise, so a few steps show a fault.
STEPS = int(os.environ.get("ZERO_STEPS", 3))
MODES = {
    "data parallel": SHORT,
    "stage 1": mode(1),
    "split_param": mode(1, "split_param"),
    "stage 2": mode(2),
    "stage 3": mode(3),
    "diloco": SHORT,
}


def mask(kind, width):
    shape = (110 if width > 1 else 700, width)
    rows, columns = np.indices(shape)
    kept = {"rows": rows % 11 < 9, "columns": columns % 3 > 0, "scattered": draws(7, shape) > 0}
    return kept[kind].astype(np.float32)


MASKS = [
    mask(kind, width) for width in (1, 96, 100, 200) for kind in ("rows", "columns", "scattered")
]
IS_KEPT = np.concatenate([one.ravel() for one in MASKS]) > 0


class Pruned(nn.Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0
        for number, one in enumerate(MASKS):
            start = nn.initializer.Assign(draws(3, one.shape))
            setattr(self, f"w{number}", self.create_parameter(one.shape, default_initializer=start))

    def forward(self, input_ids, labels):
        self.calls += 1
        gradients = (
            (draws(RANK, one.shape, self.calls) + draws(9, one.shape)) * one for one in MASKS
        )
        return sum(
            (weight.astype("float32") * paddle.to_tensor(gradient)).sum()
            for weight, gradient in zip(self.parameters(), gradients)
        )


@functools.cache
def weights(name, codec):
    options = {**MODES[name], "make_model": Pruned, "max_steps": STEPS, "weight_decay": 0.1}
    options.update(gradient_accumulation_steps=1, learning_rate=0.01)
    if "sharding" not in options:
        leave_fleet()
    config = {**WITH_FEEDBACK} if codec == "int4" else {"codec": codec or "none"}
    if name == "diloco":
        # Weight decay moves masked weights too, and that move travels like any other.
        config["diloco"], options["weight_decay"] = {"local_steps": 2}, 0.0
    return run("mixin" if codec or name == "diloco" else "stock", config, options).weights


@pytest.mark.parametrize("codec", ["int8", "int4", "adaptive"])
@pytest.mark.parametrize("name", MODES)
def test_weights_without_a_gradient(name, codec, backend):
    stock, ours = weights(name, None), weights(name, codec)
    start = np.concatenate([as_numpy(one).ravel() for one in Pruned().parameters()])
    assert np.array_equal(ours[~IS_KEPT], stock[~IS_KEPT])
    assert 0 < relative_error((ours - start)[IS_KEPT], (stock - start)[IS_KEPT]) < 0.5
