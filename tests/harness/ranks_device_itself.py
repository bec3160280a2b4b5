"""The test device must go wrong where a GPU does, or the other tests would show nothing."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.device import Stream, current_stream, stream_guard

from harness.ranks import OLD_PADDLE, RANK, WORLD

dist.init_parallel_env()


def test_fresh_memory_holds_nan_and_freed_memory_is_reused_at_once():
    address = paddle.ones([5000]).data_ptr()
    fresh = paddle.empty([5000])
    assert fresh.data_ptr() == address and np.isnan(fresh.numpy()).all()


def test_work_on_a_second_stream_runs_only_when_it_is_waited_for():
    values, second = paddle.ones([500]), Stream()
    with stream_guard(second):
        values.scale_(3)
    assert set(values.tolist()) == {1} and not second.query()
    current_stream().wait_stream(second)
    assert set(values.tolist()) == {3}


def test_a_collective_runs_only_when_it_is_waited_for():
    values = paddle.full([500], RANK + 1.0)
    task = dist.all_reduce(values, sync_op=False)
    assert set(values.tolist()) == {RANK + 1}
    task.wait()
    assert set(values.tolist()) == {WORLD * (WORLD + 1) / 2}


@pytest.mark.parametrize("op", [paddle.matmul, paddle.maximum])
def test_an_op_that_may_ignore_the_stream_fails_off_the_default_one(op):
    values = paddle.ones([4, 4])
    with stream_guard(Stream()), pytest.raises(RuntimeError, match="ran off the default stream"):
        op(values, values)


def test_queued_work_keeps_no_memory_alive():
    values, second = paddle.ones([5000]), Stream()
    with stream_guard(second):
        values.scale_(7)
    del values
    bystander = paddle.ones([5000])
    second.synchronize()
    assert set(bystander.tolist()) == {7}


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_paddle_2_6_reuses_a_second_streams_memory_on_the_first(backend):
    second = Stream()
    with stream_guard(second):
        paddle.full([5000], 7.0)
    bystander = paddle.ones([5000])
    second.synchronize()
    assert set(bystander.tolist()) == {7 if OLD_PADDLE else 1}
