"""One layer, trained with Adam, whose inputs or outputs differ greatly in size.

With EVERY_SCALE set, it runs all cases. Each prints its held-out loss over stock's.
"""

import functools
import os
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

import paddle_qcomm as qcomm
from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet, leave_fleet
from harness.ranks import ON_DEVICE, RANK

dist.init_parallel_env()
pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
STEPS, BATCH, RATE = 300, 64, 2e-3


class Case(NamedTuple):
    inputs: int
    outputs: int
    side: str
    """Which of those differ: every twelfth is `factor` times as large."""
    factor: float
    start: int = 0
    """The step from which on they differ."""


SHAPES = [(384, 12, "inputs"), (192, 256, "outputs"), (200, 40, "inputs"), (48, 300, "outputs")]
CASES = [Case(*SHAPES[1], 1e3), Case(*SHAPES[0], 1e5, 113)]
if "EVERY_SCALE" in os.environ:
    CASES = [Case(*shape, factor) for shape in SHAPES for factor in (1, 10, 1e3, 1e5)]
    CASES += [Case(*shape, factor, 113) for shape in SHAPES[:2] for factor in (10, 1e2, 1e3, 1e5)]


def wrapped(layer, optimizer, mode, config, stack):
    if mode == "data parallel":
        model = qcomm.DataParallel(layer, qcomm=config) if config else paddle.DataParallel(layer)
        return model, optimizer
    init_fleet(sharding="stage1", sharding_parallel_config="split_param", **MASTER_GRADIENTS)
    stack.callback(leave_fleet)
    MixPrecisionLayer(layer, "bfloat16")
    model = fleet.distributed_model(layer)
    optimizer = fleet.distributed_optimizer(MixPrecisionOptimizer(optimizer))
    if config:
        stack.callback(qcomm.GradSync(model, config, optimizer=optimizer).close)
    return model, optimizer


@functools.cache
def held_out_loss(case, mode, config):
    """The layer works in units in which all its weights are alike, so each counts as much.

    Its gradient has the sizes that it would have in the original units.
    """
    truth = np.random.default_rng(0).standard_normal(case[:2]) / np.sqrt(case.inputs)
    paddle.seed(0)
    layer, steps = nn.Linear(case.inputs, case.outputs), iter(range(STEPS))
    sizes = np.where(np.arange(getattr(case, case.side)) % 12, 1, case.factor).astype(np.float32)
    sizes = paddle.to_tensor(sizes[:, None] if case.side == "inputs" else sizes)

    @layer.weight.register_hook
    @paddle.no_grad()
    def in_original_units(gradient):
        if next(steps) >= case.start:
            gradient.multiply_(sizes)

    def loss_of(model, random, count):
        inputs = random.standard_normal((count, case.inputs))
        given, wanted = (paddle.to_tensor(one, "float32") for one in (inputs, inputs @ truth))
        return (model(given) - wanted).square().mean()

    schedule = paddle.optimizer.lr.PolynomialDecay(RATE, STEPS, end_lr=0)
    optimizer = paddle.optimizer.Adam(schedule, parameters=layer.parameters())
    with ExitStack() as stack:
        model, optimizer = wrapped(layer, optimizer, mode, config, stack)
        random = np.random.default_rng(1 + RANK)
        for _ in range(STEPS):
            loss_of(model, random, BATCH).backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
    return float(loss_of(layer, np.random.default_rng(99), 4096))


@pytest.mark.parametrize(("codec", "most"), [("int8", 1.03), ("int4", 1.1)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(map(str, case)))
def test_the_loss_stays_near_stocks(case, codec, most, backend):
    mode = "split_param" if ON_DEVICE else "data parallel"
    ratio = held_out_loss(case, mode, codec) / held_out_loss(case, mode, None)
    print(f"RES {mode}, {case}, {codec}: {ratio:.3f}")
    assert ratio < most
