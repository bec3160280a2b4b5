"""A device's second stream gives the results of the first, or is not used."""

import time

import paddle
import paddle.distributed as dist
import pytest
from ranks_diloco import Job, diloco
from ranks_overlap import EACH_LAYER_A_BUCKET, Chain
from support import OLD_PADDLE, RANK, as_numpy, relative_error

import paddle_qcomm as qcomm
from paddle_qcomm.paddle_compat import stopwatch

dist.init_parallel_env()
CASES = pytest.mark.parametrize(
    ("backend", "codec", "reason"),
    [
        ("gpu ops", "int8", "int8 runs on Paddle ops"),
        ("portable", "int4", "int4 runs on Paddle ops"),
        ("cuda", "uniform8bit", "uniform8bit runs on Paddle ops"),
        ("cuda", "int4", "Paddle 2.6 reuses memory" * OLD_PADDLE),
    ],
    indirect=["backend"],
)


def assert_close(got, expected):
    for one, other in zip(got, expected):
        assert relative_error(as_numpy(one), as_numpy(other)) < 1e-3


@CASES
def test_overlap(backend, codec, reason):
    def run(overlap):
        model = Chain()
        config = {**EACH_LAYER_A_BUCKET, "codec": codec, "overlap": overlap}
        sync = qcomm.GradSync(model, config)
        for seed in range(3):
            model.clear()
            sync._strategy.channel.meter.is_requested = True
            model.backward(RANK, seed)
            sync.wait()
        sync.close()
        return model.gradients(), str(sync)

    (got, line), (expected, _) = run(True), run(False)
    assert_close(got, expected)
    assert (f"no overlap ({reason}" if reason else ", overlap") in line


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
