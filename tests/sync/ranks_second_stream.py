"""A device's second stream gives the results of the first, or is not used."""

import time

import paddle
import paddle.distributed as dist
import pytest
from ranks_diloco import Job, diloco
from ranks_overlap import EACH_LAYER_A_BUCKET, Chain
from support import WITH_FEEDBACK, as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.as_gpu import as_xpu, device_library
from harness.ranks import OLD_PADDLE, RANK
from paddle_qcomm.collectives import background
from paddle_qcomm.paddle_compat import stopwatch

dist.init_parallel_env()
CASES = pytest.mark.parametrize(
    ("backend", "codec", "reason"),
    [
        ("gpu ops", "int8", "int8 runs on Paddle ops"),
        ("portable", "int4", "int4 runs on Paddle ops"),
        ("cuda", "uniform8bit", "uniform8bit runs on Paddle ops"),
        ("cuda", "int4", "Paddle 2.6 reuses memory" if OLD_PADDLE else ""),
    ],
    indirect=["backend"],
)


def assert_close(got, expected):
    for one, other in zip(got, expected):
        assert relative_error(as_numpy(one), as_numpy(other)) < 1e-3


def timed_steps(codec, overlap, in_backward=lambda: None):
    """The last gradients, and the line at the start."""
    model = Chain()
    config = {**EACH_LAYER_A_BUCKET, "codec": codec, "overlap": overlap}
    config.update(WITH_FEEDBACK if codec == "int4" else {})
    sync = qcomm.GradSync(model, config)
    for seed in range(3):
        model.clear()
        sync._strategy.channel.meter.is_requested = True
        model.backward(RANK, seed, action=in_backward)
        sync.wait()
    sync.close()
    assert sync.stats.timed_steps == 3
    return model.gradients(), str(sync)


@CASES
def test_overlap(backend, codec, reason):
    (got, line), (expected, _) = timed_steps(codec, True), timed_steps(codec, False)
    assert_close(got, expected)
    assert (f"no overlap ({reason}" if reason else ", overlap") in line


@pytest.mark.skipif(OLD_PADDLE, reason="it never has a pool for each stream")
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("flag", "value", "ranks"),
    [
        ("FLAGS_allocator_strategy", "naive_best_fit", [0, 1]),
        ("FLAGS_use_stream_safe_cuda_allocator", False, [0, 1]),
        ("FLAGS_use_system_allocator", True, [0, 1]),
        ("FLAGS_allocator_strategy", "thread_local", [1]),
    ],
)
def test_an_allocator_with_one_pool_for_all_streams_gets_no_overlap(
    flag, value, ranks, backend, monkeypatch
):
    def allocate():  # As the backward pass does, while a bucket is still on its way.
        bystanders.extend(paddle.ones([count]) for count in [264, 528] * 8)

    def under_the_flag(ask=background.why_streams_share_memory):
        usual = paddle.get_flags(flag)
        paddle.set_flags({flag: value})
        try:
            return ask()
        finally:
            paddle.set_flags(usual)

    (expected, _), bystanders = timed_steps("int8", False), []
    # Paddle chose its allocator at the start, and must not see another flag while it allocates.
    if RANK in ranks:
        monkeypatch.setattr(background, "why_streams_share_memory", under_the_flag)
        device_library().testdev_use_a_pool_for_each_stream(False)
    got, line = timed_steps("int8", True, allocate)
    assert all((tensor.numpy() == 1).all() for tensor in bystanders)
    assert_close(got, expected)
    assert f"no overlap ({'rank 1: ' if ranks == [1] else ''}{flag}" in line


def test_an_xpu_is_asked_for_no_stream_and_no_event():
    expected, _ = timed_steps("int8", False)
    with as_xpu():
        got, line = timed_steps("int8", True)
        job = Job(diloco("int8", fragments=2, delay=1)).run(5).end()
        values = paddle.ones([1000])
        task = qcomm.all_reduce(values, sync_op=False)
        task.synchronize()
    assert_close(got, expected)
    assert relative_error(as_numpy(values), [2] * 1000) < 0.01
    assert "no overlap (an XPU's" in line and "wait for each, as an XPU's" in str(job.sync)
    assert task.is_completed()


@CASES
def test_streaming_diloco(backend, codec, reason, monkeypatch):
    config = diloco(codec, fragments=2, delay=1)
    job = Job(config).run(9).end()
    monkeypatch.setattr(
        "paddle_qcomm.sync.diloco.outer_loop.why_no_background", lambda *args: "a test says"
    )
    assert_close(job.model.parameters(), Job(config).run(9).end().model.parameters())
    assert reason in str(job.sync) and ("wait for each" in str(job.sync)) == bool(reason)


class TimedEvent:
    """A real event of the test device, with the host's clock, as the device has none."""

    def __init__(self):
        self.event = paddle.device.current_stream().record_event()
        self.clock = time.perf_counter()

    def synchronize(self):
        self.event.synchronize()

    def elapsed_time(self, end):
        assert self.event.query() and end.event.query()
        return (end.clock - self.clock) * 1e3


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("has_events", [True, False])
def test_with_events_a_timed_step_waits_for_nothing(has_events, backend, monkeypatch):
    def noting(stock):
        return lambda *args: (waits.append(stock), stock(*args))

    model, waits, start = Chain(), [], time.perf_counter()
    sync = qcomm.GradSync(model, EACH_LAYER_A_BUCKET)
    monkeypatch.setattr(stopwatch, "has_timed_events", lambda: has_events)
    monkeypatch.setattr(stopwatch, "timed_event", TimedEvent)
    for owner in (paddle.device, paddle.device.Stream, paddle.device.Event):
        monkeypatch.setattr(owner, "synchronize", noting(owner.synchronize))
    for step in range(1, 4):
        model.clear()
        waits.clear()
        sync._strategy.channel.meter.is_requested = True
        model.backward(RANK, step)
        sync.wait()
        assert bool(waits) != has_events
        assert sync.stats.timed_steps == step and 0.001 < sync.stats.error < 0.01
    assert 0 < sync.stats.seconds < time.perf_counter() - start
    sync.close()
