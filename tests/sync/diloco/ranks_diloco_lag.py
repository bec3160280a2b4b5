"""A rank that falls behind. With LAG_SECONDS above 30, it outlasts Gloo's own timeout."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress

import paddle.distributed as dist
import psutil
import pytest
from ranks_diloco import SHAPES, Job, diloco, on_four

from harness.ranks import RANK, WORLD, digest, gather

dist.init_parallel_env()
LAG = float(os.environ.get("LAG_SECONDS", "0.3"))
LAST = WORLD - 1
CONFIGS = [
    pytest.param(diloco("int8"), id="plain"),
    pytest.param(diloco("int8", fragments=2, delay=1), id="streaming"),
    pytest.param({**diloco("int8"), "warmup_steps": 3}, id="warm-up"),
    pytest.param({**diloco("int8", island=2), "bucket_mb": 0.05}, id="islands", marks=on_four),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_lag_delays_the_others_and_changes_nothing(config):
    expected = Job(config).run(6).end()
    job = Job(config).run(2)
    dist.barrier()
    start = time.monotonic()
    time.sleep(LAG * (RANK == LAST))
    job.run(4).end()
    print(f"RES the run took {time.monotonic() - start:.1f} s")
    assert digest(*job.model.parameters()) == digest(*expected.model.parameters())


@pytest.mark.parametrize(("settings", "steps"), [({}, 4), ({"fragments": 2, "delay": 1}, 2)])
def test_every_rank_learns_whom_the_outer_step_waited_for(settings, steps):
    late = sorted({1, LAST})
    job = Job(diloco(**settings), {"first": SHAPES["big"], "second": SHAPES["big"]}).run(1)
    for roll_call in filter(
        None, [(outer := job.sync._strategy.outer).roll_call, outer._thread_roll_call]
    ):
        roll_call.seconds = 0.2  # Only now, since ranks may start further apart than that.
    dist.barrier()
    with pytest.raises(TimeoutError) as caught:
        if RANK in late:
            dist.barrier()  # They go on only once the others have given up.
        job.run(3)
    if RANK not in late:
        dist.barrier()
    names = "rank 1" if WORLD == 2 else f"ranks 1, {LAST}"
    expected = f"qcomm waited 0.2 s for {names} at DiLoCo's outer step after {steps} steps."
    assert all(text.startswith(expected) for text in gather(str(caught.value)))


@pytest.mark.parametrize("settings", [{}, {"fragments": 2, "delay": 1}])
def test_the_timeout_holds_when_rank_0_is_frozen(settings):
    job = Job(diloco(**settings), {"first": SHAPES["big"], "second": SHAPES["big"]}).run(1)
    job.sync._strategy.outer.islands.set_timeout(0.2)
    with frozen_rank_0() as has_thawed:
        if RANK:
            with pytest.raises(TimeoutError, match=r"waited 0\.2 s for rank 0 at DiLoCo's outer"):
                job.run(3)
            assert not has_thawed()


def test_a_rank_0_that_is_frozen_for_less_than_the_timeout_changes_nothing():
    expected, job = Job(diloco()).run(4).end(), Job(diloco()).run(3)
    with frozen_rank_0(seconds=2.5):  # Longer than any one request may take after the timeout.
        job.run(1)
    assert digest(*job.end().model.parameters()) == digest(*expected.model.parameters())


@contextmanager
def frozen_rank_0(seconds=20):
    """For the other ranks' block, or for that long. Its own block comes afterwards."""
    process = psutil.Process(gather(os.getpid())[0])
    if RANK == 0:
        os.kill(process.pid, signal.SIGSTOP)
    while RANK and process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    timer = threading.Timer(seconds, process.resume)
    timer.start()
    try:
        yield timer.finished.is_set
    finally:
        timer.cancel()
        time.sleep(0.5 * (WORLD > 2))  # The other ranks' blocks end too.
        process.resume()
    dist.barrier()


def test_requests_to_the_jobs_store_are_not_held_back():
    Job(diloco()).end()
    port, options = int(os.environ["PADDLE_MASTER"].rpartition(":")[2]), []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with (
            suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own,
        ):
            if own.getpeername()[1:2] == (port,):
                options.append(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
    assert options and set(options) == {1}
