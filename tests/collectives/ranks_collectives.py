import threading
import tracemalloc
from contextlib import closing

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import ReduceOp
from support import (
    as_numpy,
    assert_same_on_all_ranks,
    bytes_for,
    cpu_only,
    gloo_subgroup,
    needs_peers,
    recorded_calls,
    relative_error,
)

import paddle_qcomm as qcomm
from harness.ranks import ON_DEVICE, RANK, WORLD, digest, draws
from paddle_qcomm.codecs.packers import FusedPacker
from paddle_qcomm.comm.timing import note_sum
from paddle_qcomm.comm.transport import Transport

dist.init_parallel_env()
MANY_CHUNKS = {"bucket_mb": 0.01}


def mine(shape, dtype="float32"):
    return paddle.to_tensor(draws(RANK, shape)).astype(dtype)


def total(shape, dtype="float32", ranks=range(WORLD)):
    return sum(as_numpy(paddle.to_tensor(draws(rank, shape)).astype(dtype)) for rank in ranks)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(), (1,), (127,), (128,), (129,), (3, 5, 67), (20_011,)])
def test_sum(backend, shape, dtype):
    tensor = mine(shape, dtype)
    address = tensor.data_ptr()
    qcomm.all_reduce(tensor, codec=MANY_CHUNKS)
    assert relative_error(as_numpy(tensor), total(shape, dtype)) < 0.012
    assert (tensor.data_ptr(), tuple(tensor.shape)) == (address, shape)
    assert_same_on_all_ranks(tensor)


@needs_peers
@cpu_only
def test_large_average_is_quantized_and_repeatable(backend):
    first, second = mine(1_500_000), mine(1_500_000)
    qcomm.all_reduce(first, ReduceOp.AVG)
    task = qcomm.all_reduce(second, op=ReduceOp.AVG, sync_op=False, codec={"bucket_mb": 1})
    assert task.wait() and task.is_completed()
    assert 0.003 < relative_error(as_numpy(first), total(1_500_000) / WORLD) < 0.011
    assert relative_error(as_numpy(first), as_numpy(second)) < 1e-3
    third = mine(1_500_000)
    qcomm.all_reduce(third, ReduceOp.AVG)
    assert digest(first) == digest(third)


@needs_peers
@cpu_only
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 0.27), ("bfloat16", 0.53)])
def test_bytes_on_the_interface(dtype, limit):
    tensor = mine(2_000_000, dtype)
    stock = bytes_for(lambda: dist.all_reduce(tensor))
    assert 0.25 < bytes_for(lambda: qcomm.all_reduce(tensor)) / stock < limit


@pytest.mark.parametrize("codec", ["int8", "none"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[3:], lambda x: x[:, 5:50], lambda x: x[::2, ::3]],
    ids=["transposed", "offset", "columns", "strided"],
)
def test_views_are_reduced_in_their_base(backend, view, codec):
    base, expected = mine((40, 70)), draws(RANK, (40, 70))
    view(expected)[...] = view(total((40, 70)))
    tensor = view(base)
    qcomm.all_reduce(tensor, codec=codec)
    assert relative_error(as_numpy(base), expected) < 0.011
    assert relative_error(as_numpy(tensor), view(expected)) < 0.011
    untouched = expected == draws(RANK, (40, 70))
    assert (base.numpy() == expected)[untouched].all()


def test_empty_tensor_and_leaf_with_gradient():
    qcomm.all_reduce(paddle.zeros([0, 3]))
    leaf = mine(500)
    leaf.stop_gradient = False
    qcomm.all_reduce(leaf)
    assert relative_error(as_numpy(leaf), total(500)) < 0.011 and not leaf.stop_gradient


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_none_sums_16_bit_tensors_in_fp32(backend, dtype):
    tensor = mine(3000, dtype)
    qcomm.all_reduce(tensor, codec="none")
    rounded_once = paddle.to_tensor(total(3000, dtype).astype(np.float32)).astype(dtype)
    assert digest(tensor) == digest(rounded_once)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "float64", "float16"])
@pytest.mark.parametrize(
    ("op", "expected"),
    [(ReduceOp.MAX, np.max), (ReduceOp.MIN, np.min), (ReduceOp.PROD, np.prod)],
)
def test_other_ops_are_exact(dtype, op, expected):
    rows = np.random.default_rng(0).integers(1, 4, (WORLD, 700))
    tensor = paddle.to_tensor(rows[RANK]).astype(dtype)
    qcomm.all_reduce(tensor, op)
    assert as_numpy(tensor).tolist() == expected(rows, axis=0).tolist()


def test_integer_and_double_sums_are_exact():
    sums, means = (paddle.full([700], 2**40 + 2 * RANK, "int64") for _ in range(2))
    doubles = paddle.full([700], 1e200, "float64")
    qcomm.all_reduce(sums)
    qcomm.all_reduce(means, ReduceOp.AVG)
    qcomm.all_reduce(doubles)
    assert set(sums.tolist()) == {WORLD * (2**40 + WORLD - 1)}
    assert set(means.tolist()) == {2**40 + WORLD - 1}
    np.testing.assert_allclose(doubles.numpy(), WORLD * 1e200, rtol=1e-15)


@needs_peers
def test_bool_never_reaches_the_ccl():
    either, both = (paddle.to_tensor([RANK == 1, True, False]) for _ in range(2))
    with recorded_calls() as calls:
        qcomm.all_reduce(either)
        qcomm.all_reduce(both, ReduceOp.MIN)
        agreed = [qcomm.any_rank(RANK == 1), qcomm.all_ranks(RANK == 1)]
        qcomm.all_reduce(mine(5000))
    assert (either.tolist(), both.tolist()) == ([True, True, False], [False, True, False])
    assert either.dtype == paddle.bool and agreed == [True, False]
    assert {dtype for _, dtype in calls} == {"int32", "uint8"}


def test_flags_on_which_all_agree():
    assert qcomm.any_rank(False) is False and qcomm.any_rank(True) is True
    assert qcomm.all_ranks(False) is False and qcomm.all_ranks(True) is True


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_non_finite_reaches_every_rank_and_stays_in_its_block(backend, bad, dtype):
    values = draws(RANK, 1000)
    if RANK == WORLD - 1:
        values[300] = bad
    tensor = paddle.to_tensor(values).astype(dtype)
    qcomm.all_reduce(tensor)
    finite = np.isfinite(as_numpy(tensor))
    assert not finite[300] and finite[:256].all() and finite[384:].all()
    assert_same_on_all_ranks(tensor)


def test_blocks_of_any_magnitude_survive(backend):
    sizes = np.array([1e-30, 1e-12, 0, 1, 1e20, 3.3e38 / WORLD])[:, None]
    ramp = np.linspace(0.5, 1, 128)
    tensor = paddle.to_tensor((sizes * ramp).astype(np.float32))
    qcomm.all_reduce(tensor)
    for got, size in zip(as_numpy(tensor), sizes[:, 0]):
        if size:
            assert relative_error(got / size, WORLD * ramp) < 0.011
        else:
            assert not got.any()


def test_fp16_partial_sums_may_pass_the_fp16_range(backend):
    tensor = paddle.full([512], 60000.0, "float16")
    qcomm.all_reduce(tensor, ReduceOp.AVG)
    np.testing.assert_allclose(as_numpy(tensor), 60000, rtol=1e-3)


@pytest.mark.skipif(WORLD != 4, reason="subgroups of four ranks")
@pytest.mark.parametrize("members", [[1, 3], [0, 2, 3]])
def test_subgroup(members):
    group, tensor = (dist.new_group if ON_DEVICE else gloo_subgroup)(members), mine(5000)
    if RANK in members:
        qcomm.all_reduce(tensor, group=group, codec=MANY_CHUNKS)
        assert 0 < relative_error(as_numpy(tensor), total(5000, ranks=members)) < 0.011
        assert not qcomm.any_rank(RANK not in members, group)
    else:
        with pytest.warns(UserWarning, match="not in the group"):
            qcomm.all_reduce(tensor, group=group)
        assert digest(tensor) == digest(mine(5000))
    dist.barrier()


def test_one_rank_does_nothing():
    tensor = mine(5000)
    alone = None if WORLD == 1 else [dist.new_group([rank]) for rank in range(WORLD)][RANK]
    qcomm.all_reduce(tensor, group=alone)
    assert digest(tensor) == digest(mine(5000))


@needs_peers
def test_patch_quantizes_large_tensors_only():
    large, small, stock_small = mine(5000), mine(500), mine(500)
    flag = paddle.to_tensor([RANK == 0])
    dist.all_reduce(stock_small)
    with qcomm.patch("int8"), recorded_calls() as calls:
        for tensor in (large, small, flag):
            paddle.distributed.all_reduce(tensor)
    assert 0.003 < relative_error(as_numpy(large), total(5000)) < 0.011
    assert digest(small) == digest(stock_small) and flag.item()
    assert "bool" not in {dtype for _, dtype in calls}


def test_patch_is_undone_on_any_exit():
    stock = dist.all_reduce
    with pytest.raises(KeyboardInterrupt), qcomm.patch("int8"):
        outer = dist.all_reduce
        with qcomm.patch("none"):
            assert dist.all_reduce not in (stock, outer)
        assert dist.all_reduce is outer
        raise KeyboardInterrupt
    assert dist.all_reduce is stock


def test_bad_arguments():
    with pytest.raises(ValueError, match="Did you mean 'int8'"):
        qcomm.all_reduce(mine(10), codec="itn8")
    with pytest.raises(TypeError, match="Paddle tensor"):
        qcomm.all_reduce(np.ones(3))
    with pytest.warns(UserWarning, match="warmup_steps has no effect"):
        qcomm.all_reduce(mine(10), codec={"warmup_steps": 5})


@needs_peers
@cpu_only
def test_kernels_run_beside_the_wire_and_their_errors_reach_the_caller(monkeypatch):
    threads, before = [], threading.active_count()

    def failing(*args):
        threads.append(threading.current_thread())
        raise MemoryError("no room for the payload")

    for name in ("encode", "encode_into"):
        monkeypatch.setattr(FusedPacker, name, failing)
    with pytest.raises(MemoryError, match="no room"):
        qcomm.all_reduce(mine(50_000), codec=MANY_CHUNKS)
    assert threads[0] is not threading.current_thread()
    assert threading.active_count() == before


@needs_peers
@cpu_only
def test_a_steady_sum_allocates_no_payload():
    tensor, peaks = mine(2_000_000), []
    for _ in range(4):
        tracemalloc.start()
        qcomm.all_reduce(tensor)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 100_000


@pytest.fixture
def untimed(monkeypatch):
    """The job's transport, as if it had timed no sum yet."""
    transport = Transport.of()
    monkeypatch.setattr(transport.agreed, "timed_sums", 0)
    monkeypatch.setattr(transport.agreed, "fastest_gbit", 0)
    return transport


@needs_peers
@cpu_only
def test_a_group_takes_the_slowest_ranks_speed_in_its_fastest_early_sum(untimed):
    def speed_after(gbit, nbytes=10**8):
        note_sum(untimed, nbytes, 8e-9 * nbytes / (gbit if RANK == 1 else 50))
        return untimed.agreed.fastest_gbit

    assert speed_after(40, nbytes=10**6) == 0  # A link's burst allowance could hold that.
    assert [speed_after(gbit) for gbit in (0.95, 2.5, 1.5)] == [0, 2, 2]
    qcomm.all_reduce(mine(5_000_000))
    assert untimed.agreed.timed_sums == 4
    for _ in range(4):
        settled = speed_after(0.5)
    with recorded_calls() as calls:
        assert speed_after(45) == settled
    assert not calls


@needs_peers
@cpu_only
@pytest.mark.parametrize(
    ("codec", "error_feedback", "grows"),
    [("int8", False, True), ("int8", True, False), ("uniform8bit", False, False)],
)
def test_a_fast_link_takes_fewer_calls_and_changes_no_bit(untimed, codec, error_feedback, grows):
    config = {"codec": codec, "error_feedback": error_feedback, "overlap": False}
    shape = 850 * WORLD, 1100  # Two chunks of a slow link.
    results, counts, gradient = set(), [], mine(shape)
    for gbit in (1, 10):
        untimed.agreed.timed_sums, untimed.agreed.fastest_gbit = 100, gbit
        model = paddle.nn.Linear(*shape, bias_attr=False)
        with closing(qcomm.GradSync(model, config)) as sync:
            for _ in range(2):
                model.weight.grad = gradient.clone()
                with recorded_calls() as calls:
                    sync.wait()
        results.add(digest(model.weight.grad))
        counts.append(len(calls))
    assert len(results) == 1
    assert counts[1] < counts[0] if grows else counts[1] == counts[0]
