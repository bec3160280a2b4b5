"""On four ranks of the test device, a job fits where stock just fits, and gives the same bits."""

import functools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import WITH_FEEDBACK, as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.as_gpu import device_library
from harness.jobs.memory_jobs import MIB, Memory, allocated, on_hosts, train
from harness.ranks import RANK, WORLD, gather
from paddle_qcomm.comm import exact
from paddle_qcomm.compression.protection import weight_error

dist.init_parallel_env()
SLACK = 2 * MIB
"""Beside stock's tensors, for the allocator's gaps. The gradients take 8 MiB. Between hosts, even
the smallest buckets take as much again."""
NO_OVERLAP = {"overlap": False}  # The CPU's kernels, which are quick, ignore the device's streams.
with_kernels = pytest.mark.parametrize("backend", ["numba"], indirect=True)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """Measuring a per-weight error takes about 2 MB at any size, and tensors here are small."""
    monkeypatch.setattr(weight_error, "_BAND_VALUES", 1 << 13)


@functools.cache
def peak_of_stock(mode):
    peak = train(mode, None, steps=2).peak
    assert train(mode, None, [peak + SLACK]).peak == pytest.approx(peak, abs=MIB / 8)
    return peak


def just_enough(mode, layout="aaaa"):
    return peak_of_stock(mode) + SLACK * (1 if layout == "aaaa" else 2)


def sizes(outcome, dtype="uint8", step=-1):
    """Of one step's calls. Payloads are bytes."""
    return [size for _, its_dtype, size in outcome.calls[step] if its_dtype == dtype]


def test_the_device_enforces_its_limit():
    with Memory() as memory:
        memory.limit(10 * MIB)
        paddle.empty([9 * MIB], "uint8")
        with pytest.raises(MemoryError):
            paddle.empty([11 * MIB], "uint8")


@pytest.mark.parametrize(
    ("mode", "layout", "backend"),
    [
        ("data parallel", "aaaa", "numba"),
        ("data parallel", "aabb", "numba"),
        ("data parallel", "aaaa", "portable"),
        ("split_param", "aabb", "numba"),
        ("stage 1", "aaab", "numba"),
        ("stage 2", "aaaa", "numba"),
    ],
    indirect=["backend"],
)
def test_a_job_fits_where_stock_just_fits_and_gives_the_same_bits(mode, layout, backend, capsys):
    with on_hosts(layout):
        tight = train(mode, NO_OVERLAP, [just_enough(mode, layout)])
        log = capsys.readouterr().out
        plenty = train(mode, NO_OVERLAP)
    assert tight.weights == plenty.weights and len(set(gather(tight.weights))) == 1
    assert len(sizes(tight)) > len(sizes(plenty))
    assert ("in smaller buckets" in log) == (RANK == 0)
    if layout == "aaaa":  # With more slack, the copy may just fit.
        assert ("weights travel as in stock" in log) == (mode == "stage 2" and RANK == 0)
    assert "memory" not in capsys.readouterr().out


@with_kernels
@pytest.mark.parametrize(
    ("mode", "layout", "config"),
    [
        ("data parallel", "aaaa", {**WITH_FEEDBACK}),
        ("split_param", "aabb", {**WITH_FEEDBACK, "weights": "lossless"}),
    ],
)
def test_limits_may_differ_by_rank_and_across_a_resume(mode, layout, config, backend):
    config, enough = {**config, **NO_OVERLAP}, just_enough(mode, layout)
    limits = [enough if RANK == 1 else None, enough + 10 * MIB if RANK == 2 else None]
    with on_hosts(layout):
        expected = train(mode, config, layers=12, steps=6)
        got = train(mode, config, limits, layers=12)
    assert got.weights == expected.weights
    counts = [len(sizes(got, step=step)) for step in (0, 2, 5)]
    assert min(counts) > len(sizes(expected)) and len(set(counts)) > 1


@pytest.mark.parametrize("backend", ["portable"], indirect=True)
def test_lossless_weights_as_paddle_ops_keep_to_the_budget(backend):
    limit = just_enough("split_param") + 2 * MIB  # The copy takes half of that.
    tight, plenty, whole = (
        train("split_param", {**NO_OVERLAP, "weights": way}, [one])
        for way, one in [("lossless", limit), ("lossless", None), ("none", None)]
    )
    assert tight.weights == plenty.weights == whole.weights and plenty.peak > limit


@with_kernels
def test_buckets_grow_into_spare_memory_and_weights_start_to_travel_losslessly(backend):
    job = train("split_param", "int8", [just_enough("split_param") + 64 * MIB], steps=6)
    assert len(sizes(job, step=1)) > 4 * len(sizes(job))
    assert sum(sizes(job, "float32", step=1)) > 5 * MIB > 100 * sum(sizes(job, "float32"))
    # The fourth step checks the memory again. The others wait only for the weights' checksums.
    waits = [sum(call == "to_host" for call, *_ in job.calls[step]) for step in (3, 4, 5)]
    assert waits[0] - 1 == waits[1] == waits[2]


@with_kernels
def test_a_later_peak_makes_the_sync_give_memory_back(backend, capsys):
    def long_batch(step):
        held.append(allocated())
        if step == 3:
            activations = []
            with pytest.raises(MemoryError):
                while True:
                    activations.append(paddle.empty([MIB // 16], "uint8"))
            activations.clear()

    held, limit = [], just_enough("split_param") + 64 * MIB
    job = train("split_param", "int8", [limit], steps=5, before_step=long_batch)
    assert held[3] - held[4] > 0.95 * MIB  # The copy of a quarter of the weights, in 16 bits.
    assert len(sizes(job)) > 4 * len(sizes(job, step=2))
    assert ("weights travel as in stock" in capsys.readouterr().out) == (RANK == 0)


@with_kernels
def test_a_bucket_size_in_the_config_wins(backend):
    config, limit = {**NO_OVERLAP, "bucket_mb": 2}, just_enough("data parallel") + 4 * MIB
    tight, plenty = (train("data parallel", config, [one]) for one in (limit, None))
    assert sizes(tight) == sizes(plenty) and max(sizes(tight)) > MIB / 4


def test_one_device_that_does_not_tell_its_memory_keeps_all_small(capsys):
    device_library().testdev_tell_capacity(RANK != 3)
    try:
        unknown = train("data parallel", "int8", layers=20)
    finally:
        device_library().testdev_tell_capacity(True)
    assert len(sizes(unknown)) > len(sizes(train("data parallel", "int8", layers=20)))
    assert ("does not tell its memory" in capsys.readouterr().out) == (RANK == 0)


@with_kernels
@pytest.mark.parametrize(
    ("codec", "dtype", "layout"),
    [("int8", "float32", "aaaa"), ("int8", "float32", "aabb"), ("none", "int16", "aaaa")],
)
def test_the_public_collectives_take_little_memory(codec, dtype, layout, backend, monkeypatch):
    monkeypatch.setattr(exact, "_RUN_VALUES", 1 << 17)  # The tensors here are small too.
    ramp = np.arange(1 << 21) % 251
    total, count = ramp * sum(range(1, WORLD + 1)), len(ramp) // WORLD
    summed, reduced, whole = (paddle.to_tensor(ramp * (RANK + 1), dtype) for _ in range(3))
    shard = paddle.zeros([count], dtype)
    with on_hosts(layout), Memory() as memory:
        group = dist.new_group(list(range(WORLD)))
        memory.limit(3 * MIB)
        qcomm.all_reduce(summed, group=group, codec=codec)
        qcomm.reduce(reduced, 1, group=group, codec=codec)
        qcomm.reduce_scatter(shard, whole, group=group, codec=codec)
        qcomm.all_gather(whole, shard, group=group, codec=codec)
    for result in [summed, whole, *([reduced] if RANK == 1 else [])]:
        assert relative_error(as_numpy(result), total) < (0.015 if codec == "int8" else 1e-9)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_overlapped_buckets_travel_in_parts(backend):
    """It comes last, since a second stream's pool keeps memory that later limits would lack."""
    limit = train("data parallel", None, layers=3).peak + 3 * SLACK
    with on_hosts("aabb"):
        tight, plenty = (train("data parallel", "int8", [one], 3, 2) for one in (limit, None))
    assert tight.weights == plenty.weights and len(sizes(tight)) > len(sizes(plenty))
