"""Each training step of `qcomm check` fails on a fault of its kind."""

from contextlib import nullcontext

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_qcomm as qcomm
from harness.as_gpu import as_gpu
from harness.ranks import ON_DEVICE, RANK, WORLD
from paddle_qcomm.cli.check import steps
from paddle_qcomm.cli.weight_updates import weights_trial
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.compression.parameters import Parameter
from paddle_qcomm.hooks.backward.in_flight_gradients import InFlightGradient
from paddle_qcomm.hooks.sharding import gradient_adapters as sharding_adapters
from paddle_qcomm.sync.data_parallel.overlap import Overlap
from paddle_qcomm.sync.sharded.strategy import ShardedStrategy
from paddle_qcomm.sync.sharded.weight_transfer import WeightTransfer

dist.init_parallel_env()
EXACT = qcomm.get_codec("none")


@pytest.fixture(autouse=True)
def small_model(monkeypatch):
    monkeypatch.setattr(steps, "_WIDTH", 16)


def data_parallel(has_kernels=True, **changes):
    config = qcomm.Config(bucket_mb=16 * 16 * 4 / 2**20, **changes)
    run = steps.DataParallelSteps(EXACT, config, Transport.of())
    with as_gpu() if ON_DEVICE and has_kernels else nullcontext():
        trials = list(run.run())
    return run, trials, [qcomm.any_rank(bool(trial.problem)) for trial in trials]


def sharded():
    return steps.sharded_step(EXACT, qcomm.Config(), Transport.of())


def test_without_a_fault_all_pass_and_fleet_is_as_before():
    before = dict(vars(fleet.fleet))
    run, trials, failed = data_parallel()
    assert not any(failed) and not sharded().problem and vars(fleet.fleet) == before
    assert run.overlap.startswith("ran: ") and "an overlapped step" in trials[1].name


def test_a_step_without_overlap_is_not_called_overlapped():
    run, trials, failed = data_parallel(has_kernels=False, overlap=ON_DEVICE)
    reason = "none runs on Paddle ops" if ON_DEVICE else "the config has `overlap: false`"
    assert run.overlap.startswith(f"off: {reason}")
    assert "without overlap" in trials[1].name and not any(failed)


def test_a_gradient_that_is_spoiled_on_its_way(monkeypatch):
    def end(detached, stock=InFlightGradient.end):
        detached.gradient.scale_(1.01)
        stock(detached)

    monkeypatch.setattr(InFlightGradient, "end", end)
    assert data_parallel()[2][:2] == [False, True]


def test_an_overlap_that_never_starts(monkeypatch):
    monkeypatch.setattr(Overlap, "_next_is_ready", lambda overlap: False)
    assert data_parallel()[2] == [False, True, False]


def test_a_skipped_gradient_that_does_not_count_as_zero(monkeypatch):
    def dense_gradient(parameter, stock=Parameter.dense_gradient):
        was_skipped = parameter.gradient is None
        return stock(parameter).fill_(1) if was_skipped else stock(parameter)

    monkeypatch.setattr(Parameter, "dense_gradient", dense_gradient)
    assert data_parallel()[2] == [False, False, True]


def test_a_sharded_sum_that_reaches_the_wrong_owner(monkeypatch):
    def reduce(sync, gradients, *args, stock=ShardedStrategy.reduce):
        return stock(sync, [(one, (owner + 1) % WORLD) for one, owner in gradients], *args)

    monkeypatch.setattr(ShardedStrategy, "reduce", reduce)
    assert "is the most to expect" in sharded().problem


def test_a_sharded_sum_that_qcomm_never_sees(monkeypatch):
    idle = sharding_adapters.Adapter("", "", lambda *args: None)
    monkeypatch.setitem(sharding_adapters._ADAPTERS, "DygraphShardingOptimizer", idle)
    assert "past qcomm" in sharded().problem


def test_ranks_that_differ_within_the_codecs_error(monkeypatch):
    def wait(sync, stock=qcomm.GradSync.wait):
        stock(sync)
        with paddle.no_grad():
            sync._island.parameters[0].gradient.scale_(1 + 1e-6 * RANK)

    monkeypatch.setattr(qcomm.GradSync, "wait", wait)
    assert {trial.problem for trial in data_parallel()[1]} == {"ranks differ"}


@pytest.mark.parametrize("way", ["lossless", "int4"])
def test_weights_that_drift_unnoticed(way, backend, monkeypatch):
    config = qcomm.Config(weights=way)
    assert not weights_trial(config, Transport.of()).problem
    agree = WeightTransfer.agree_on_checksums

    def blind(transfer, checksums, *others):
        return agree(transfer, 0 * checksums, *others)

    monkeypatch.setattr(WeightTransfer, "agree_on_checksums", blind)
    assert weights_trial(config, Transport.of()).problem
