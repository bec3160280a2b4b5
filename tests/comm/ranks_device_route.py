"""What the test device's trace shows of our collectives."""

import os
import weakref

import paddle
import paddle.distributed as dist
import pytest
from ranks_collectives import mine, total
from ranks_grad_sync import Weights, of_rank
from support import WITH_FEEDBACK, as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.ranks import RANK, WORLD, gather, traced
from paddle_qcomm.codecs import backends
from paddle_qcomm.comm.tasks import Queued
from paddle_qcomm.comm.transport import Transport

dist.init_parallel_env()
LACKS = os.environ["TESTDEV_LACKS"].split()


def sent(calls):
    return sum(size for _, dtype, size in calls if dtype != "-")


def new_group():
    return dist.new_group(list(range(WORLD)))


def test_a_stock_bool_all_reduce_fails_and_ours_works():
    flag = paddle.to_tensor([RANK == 1, False])
    with pytest.raises((RuntimeError, OSError)):
        dist.all_reduce(flag)
    with traced() as calls:
        qcomm.all_reduce(flag)
        assert qcomm.any_rank(RANK == 1) and not qcomm.all_ranks(RANK == 1)
    assert flag.tolist() == [True, False] and {dtype for _, dtype, _ in calls} == {"int32", "-"}


def test_all_ranks_take_the_best_way_that_the_ccl_has(recwarn):
    transport = Transport.of(new_group())
    ways = transport.all_to_all_method(), transport.reduce_scatter_method()
    # Paddle itself stands in for a missing all-to-all, if there are send and recv.
    assert ways == (("all-gather", "all-to-all") if "send" in LACKS else ("native", "native"))
    assert any("times its usual bytes" in str(one.message) for one in recwarn) == ("send" in LACKS)
    with traced() as calls:
        shard = transport.reduce_scatter(mine((WORLD, 50)).flatten(), dist.ReduceOp.SUM)
    assert relative_error(as_numpy(shard), total((WORLD, 50))[RANK]) < 1e-6
    assert ("reduce_scatter" in {call for call, *_ in calls}) == ("reduce_scatter" not in LACKS)


@pytest.mark.skipif("send" in LACKS, reason="needs send and recv")
@pytest.mark.parametrize("ranks", range(3, WORLD + 1))
def test_a_way_that_fails_on_one_rank_is_dropped_by_all(ranks, monkeypatch):
    def garbling(incoming, *args, **kwargs):
        task = native(incoming, *args, **kwargs)
        if RANK == 1:
            task.wait()  # Or the call, which runs late, would write over the zeros.
            incoming.zero_()
        return task

    native, group = dist.stream.alltoall_single, dist.new_group(list(range(ranks)))
    monkeypatch.setattr(dist.stream, "alltoall_single", garbling)
    if ranks > RANK:
        tensor = mine(5000)
        qcomm.all_reduce(tensor, group=group)
        assert Transport.of(group).all_to_all_method() == "send and recv"
        assert relative_error(as_numpy(tensor), total(5000, ranks=range(ranks))) < 0.011


@pytest.mark.filterwarnings("ignore:.*usual bytes")
def test_payloads_are_bytes_and_a_quarter_of_stock(backend):
    tensor = mine(100_000)
    qcomm.all_reduce(mine(500), codec={"bucket_mb": 0.1})
    with traced() as stock:
        dist.all_reduce(mine(100_000))
    with traced() as calls:
        task = qcomm.all_reduce(tensor, sync_op=False, codec={"bucket_mb": 0.1})
    assert isinstance(task, Queued) and task.wait() and task.is_completed()
    task.synchronize()
    assert relative_error(as_numpy(tensor), total(100_000)) < 0.011
    # No copy to the host and no wait for the device, either.
    assert {dtype for _, dtype, _ in calls} == {"uint8"}
    assert 0.25 < sent(calls) / sent(stock) / ((WORLD + 1) / 2 if "send" in LACKS else 1) <= 0.28
    if WORLD > 2 and "all_to_all" not in LACKS:
        assert {call for call, *_ in calls} == {"all_to_all", "all_gather"}


def test_reduce_with_whatever_the_ccl_has():
    tensor = mine(5000)
    qcomm.reduce(tensor, 1)
    assert (
        relative_error(as_numpy(tensor), total(5000) if RANK == 1 else as_numpy(mine(5000))) < 0.008
    )


@pytest.mark.parametrize("codec", ["int8", "int4", "quantile8bit", "none"])
def test_a_steady_step_reads_only_its_flags(backend, codec, monkeypatch):
    def synchronize(stream, stock=paddle.device.Stream.synchronize):
        stream_waits.append(("stream", 0))
        stock(stream)

    model, stream_waits = Weights(), []
    monkeypatch.setattr(paddle.device.Stream, "synchronize", synchronize)
    rules = [{"match": "square", "codec": "fp32_max_grad"}]
    config = WITH_FEEDBACK if codec == "int4" else {"codec": codec}
    sync = qcomm.GradSync(model, {**config, "warmup_steps": 1, "rules": rules})
    for step in range(7):
        model.clear_gradients()
        model.backward(**of_rank(RANK))
        stream_waits.clear()
        with traced() as calls:
            sync.wait()
        waits = [(call, size) for call, dtype, size in calls if dtype == "-"] + stream_waits
        if step < 2:  # The first compares the ranks' states, and the next is measured.
            assert len(waits) > 1
        elif step in (2, 4) and codec in ("int8", "int4"):  # Ranks compare their memory.
            assert waits == [("to_host", 256)] * 2
        else:
            assert waits == [("to_host", 256)]  # The device's smallest allocation.


def test_with_views_turned_off():
    tensor, flag = mine(5000), "FLAGS_use_stride_kernel"
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: False})
    try:
        qcomm.all_reduce(tensor)
        assert not paddle.get_flags(flag)[flag]
    finally:
        paddle.set_flags(before)
    assert relative_error(as_numpy(tensor), total(5000)) < 0.011


@pytest.mark.skipif("send" in LACKS, reason="needs native calls")
def test_buffers_outlive_their_collectives(backend, monkeypatch):
    class Watched:
        def __init__(self, collective, *buffers, **options):
            self.task = collective(*buffers, **options)
            self.buffers = [weakref.ref(buffer) for buffer in buffers]
            pending.append(self)

        def wait(self):
            assert all(buffer() is not None for buffer in self.buffers)
            pending.remove(self)
            waited.append(self.task.wait())

    pending, waited = [], []
    for name in ("all_gather", "alltoall_single"):
        real = getattr(dist.stream, name)
        monkeypatch.setattr(
            dist.stream, name, lambda *args, real=real, **kwargs: Watched(real, *args, **kwargs)
        )
    qcomm.all_reduce(mine(20_000), codec={"bucket_mb": 0.01})
    assert not pending and len(waited) > 5


def test_ranks_with_different_kernels_are_named(backend, monkeypatch):
    if backend == "portable":
        monkeypatch.setattr(backends, "cuda_device", lambda tensor: 0)
    if RANK == 1 or backend == "portable":
        monkeypatch.setattr(backends, "_load_cuda", lambda device: (None, "no NVRTC"))
    if backend == "portable":
        line = str(qcomm.GradSync(Weights(), group=new_group()))
        assert (
            "xccl with Paddle ops (no CUDA kernels: no NVRTC)" in line
            and len(set(gather(line))) == 1
        )
    else:
        with pytest.raises(RuntimeError, match=r"CUDA kernels; rank 1: Paddle ops \(no NVRTC\)"):
            qcomm.GradSync(Weights(), group=new_group())
