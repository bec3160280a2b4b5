"""Four ranks whose QCOMM_HOST_ID puts them on several hosts."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from ranks_collectives import mine, total
from ranks_grad_sync import SHAPES, Weights, of_rank, worst_error
from ranks_overlap import EACH_LAYER_A_BUCKET, Chain
from support import (
    WITH_FEEDBACK,
    as_numpy,
    assert_same_on_all_ranks,
    gloo_subgroup,
    on_hosts,
    relative_error,
)

import paddle_qcomm as qcomm
from harness.ranks import OLD_PADDLE, ON_DEVICE, RANK, draws, gather, traced
from paddle_qcomm.codecs.catalog import get_codec
from paddle_qcomm.codecs.packers import packer_for
from paddle_qcomm.codecs.pieces import Matrix
from paddle_qcomm.collectives.hierarchy import sum_to_all, sum_to_owners
from paddle_qcomm.collectives.pipeline import InFlight
from paddle_qcomm.comm.transport import Transport

dist.init_parallel_env()
SMALL_BUCKETS = {"bucket_mb": 0.02}


@pytest.fixture(scope="module", params=["aabb", "abab", "abbb", "abca"])
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def group(layout):
    with on_hosts(layout) as group:
        yield group


@pytest.mark.parametrize(
    ("codec", "dtype", "count", "limit"),
    [
        ("int8", "float32", 20_001, 0.011),
        ("int8", "bfloat16", 100, 0.012),
        ("adaptive", "float16", 20_001, 0.22),
        ("blockwise8bit", "float32", 9000, 0.03),
    ],
)
def test_all_reduce(group, codec, dtype, count, limit):
    tensor = mine(count).astype(dtype)
    qcomm.all_reduce(tensor, dist.ReduceOp.AVG, group, codec={**SMALL_BUCKETS, "codec": codec})
    assert 0.002 < relative_error(as_numpy(tensor), total(count) / 4) < limit
    assert_same_on_all_ranks(tensor)


def test_a_hosts_sum_is_exact(group, layout):
    """Values that cancel inside a host would leave their noise if each rank quantized its own."""
    pair = [rank for rank in range(4) if layout.count(layout[rank]) > 1]
    pair = [rank for rank in pair if layout[rank] == layout[pair[0]]][:2]
    huge = {pair[0]: 1e3, pair[1]: -1e3}.get(RANK, 0) * draws(9, 5000)
    errors = []
    for hierarchy in (True, False):
        tensor = mine(5000) + paddle.to_tensor(huge)
        qcomm.all_reduce(tensor, group=group, codec={"hierarchy": hierarchy})
        errors.append(relative_error(as_numpy(tensor), total(5000)))
    assert errors[0] < 0.011 and errors[1] > 1


def test_reduce_and_reduce_scatter(group, layout):
    # Between three hosts, a sum for one owner is relayed, and so rounded twice.
    limit = 0.009 if len(set(layout)) > 2 else 0.007
    for owner in range(4):
        tensor = mine(12_000)
        qcomm.reduce(tensor, owner, group=group, codec=SMALL_BUCKETS)
        if owner == RANK:
            assert relative_error(as_numpy(tensor), total(12_000)) < limit
        else:
            assert (tensor == mine(12_000)).all()
    shard, whole = paddle.zeros([7001]), mine((4, 7001))
    qcomm.reduce_scatter(shard, whole, group=group, codec=SMALL_BUCKETS)
    assert relative_error(as_numpy(shard), total((4, 7001))[RANK]) < 0.007
    assert (whole == mine((4, 7001))).all()


@pytest.mark.skipif(not ON_DEVICE, reason="Gloo's calls block")
def test_sums_in_flight_keep_their_owners_values_exact(group, backend):
    values = [mine(3000) * (1e4 if owner == RANK else 1) for owner in range(4)]
    packer, in_flight = packer_for(get_codec("int8"), values), InFlight()
    arguments = [Matrix(1, 3000)] * 4, range(4), Transport(group), 1.0, qcomm.Config()
    sum_to_owners(packer, *arguments, in_flight=in_flight)
    assert not in_flight.is_completed() and in_flight.wait()
    got = as_numpy(values[RANK]) - (1e4 - 1) * draws(RANK, 3000).astype(float)
    assert relative_error(got, total(3000)) < 0.008


@pytest.mark.parametrize("hierarchy", [True, False])
def test_one_rank_alone_can_say_which_hosts_were_found(group, layout, hierarchy):
    found = {"abbb": "2 hosts (1 to 3", "abca": "3 hosts (1 to 2"}.get(layout, "2 hosts (2")
    sync = qcomm.GradSync(Weights(), {"hierarchy": hierarchy}, group=group)
    if RANK == 2:  # A collective call would now hang, or meet the wrong one.
        assert f", 4 ranks on {found} on each)" in str(sync)
        assert ("exact inside each" in str(sync)) == hierarchy
    sync.close()


def test_endpoints_do_not_tell_hosts_apart(monkeypatch):
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", f"127.0.0.{1 + RANK // 2}:6000")
    monkeypatch.delenv("QCOMM_HOST_ID", raising=False)
    group = (dist.new_group if ON_DEVICE else gloo_subgroup)(list(range(4)))
    sync = qcomm.GradSync(Weights(), {"overlap": False}, group=group)
    assert str(sync).endswith("4 ranks on 1 host") and "between" not in str(sync)
    sync.close()


def test_grad_sync_with_feedback_and_an_overflow(group, layout):
    model = Weights()
    sync = qcomm.GradSync(model, {**SMALL_BUCKETS, **WITH_FEEDBACK}, group=group)
    assert f"between {len(set(layout))} hosts, exact inside each" in str(sync)
    model.backward(big=draws(0, SHAPES["big"]) * (np.inf if RANK == 3 else 1))
    sync.wait()
    assert not np.isfinite(as_numpy(model.big.grad)).any()
    steps, arrived = 6, 0
    for _ in range(steps):
        model.clear_gradients()
        model.backward(**of_rank(RANK))
        sync.wait()
        arrived += as_numpy(model.big.grad) / steps
    assert worst_error(model) > 0.08
    assert relative_error(arrived, sum(of_rank(rank)["big"] for rank in range(4)) / 4) < 0.04
    assert_same_on_all_ranks(*model.gradients())
    sync.close()


@pytest.mark.skipif(not ON_DEVICE, reason="needs the trace")
def test_each_value_leaves_a_host_once(group, layout):
    def payloads_of_my_host(work):
        with traced() as calls:
            work()
        sent = gather(sum(size for _, dtype, size in calls if dtype == "uint8"))
        return sum(size for size, host in zip(sent, layout) if host == layout[RANK])

    count, hosts = 40_960, len(set(layout))
    once = get_codec("int8").nbytes(count)
    sent = payloads_of_my_host(lambda: qcomm.all_reduce(mine(count), group=group))
    assert sent == pytest.approx(once * 2 * (hosts - 1) / hosts, rel=0.02)
    shard = paddle.zeros([count // 4])
    sent = payloads_of_my_host(lambda: qcomm.reduce_scatter(shard, mine(count), group=group))
    assert sent == pytest.approx(once * (1 - layout.count(layout[RANK]) / 4), rel=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_values_are_summed_in_fp32(group, layout, dtype):
    """2,049 is no 16-bit value, so a host's sum in 16 bits would lose the 1."""
    crowded = max(layout, key=layout.count)
    first, second, *_ = (rank for rank in range(4) if layout[rank] == crowded)
    other = next(rank for rank in range(4) if layout[rank] != crowded)
    value = {first: 2048, second: 1, other: -2048}.get(RANK, 0)
    values = paddle.full([1000], value, "float32").astype(dtype)
    packer = packer_for(get_codec("none"), [values])
    sum_to_all(packer, [Matrix(1, 1000)], Transport(group), 1.0, qcomm.Config())
    assert set(as_numpy(values)) == {1}


@pytest.mark.skipif(not ON_DEVICE, reason="Gloo has no all-to-all")
@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_bucket_takes_two_calls_inside_a_host_in_its_own_dtype(dtype, size, monkeypatch):
    def start(transport, collective, *args):
        if transport is Transport(group).agreed.hosts.inside:
            calls.append((collective.__name__, max(len(one) * one.element_size() for one in args)))
        return stock(transport, collective, *args)

    stock, calls, count = Transport._start, [], 1 << 12
    config = {"bucket_mb": 4 * count / 2 / 2**20}
    with on_hosts("aabb") as group:
        qcomm.all_reduce(mine(count).astype(dtype), group=group, codec=config)
        monkeypatch.setattr(Transport, "_start", start)
        qcomm.all_reduce(mine(3 * count).astype(dtype), group=group, codec=config)
    each = size * count
    # The next bucket's sum is queued before this bucket's gather.
    summing, gathering = ("alltoall_single", each), ("all_gather", each)
    assert calls == [summing, summing, gathering, summing, gathering, gathering]


@pytest.mark.parametrize("backend", ["cuda" if ON_DEVICE else "numba"], indirect=True)
def test_overlap_gives_the_same_average(group, backend):
    def run(overlap):
        model = Chain()
        sync = qcomm.GradSync(model, {**EACH_LAYER_A_BUCKET, "overlap": overlap}, group=group)
        for seed in range(3):
            model.clear()
            # In the last step one rank skips a layer, and has to catch up.
            model.backward(RANK, seed, (0, 1, 3) if (seed, RANK) == (2, 1) else (0, 1, 2, 3))
            sync.wait()
        sync.close()
        assert str(sync).endswith(", overlap") == (overlap and not (ON_DEVICE and OLD_PADDLE))
        assert_same_on_all_ranks(*model.gradients())
        return np.concatenate([as_numpy(gradient).ravel() for gradient in model.gradients()])

    assert relative_error(run(True), run(False)) < 1e-3


@pytest.mark.parametrize("size", [3, 40_000])
def test_a_rank_without_a_batch_joins_a_sum_of_master_gradients(size, group):
    model = Weights({"big": (size,)}, "bfloat16")
    sync = qcomm.GradSync(model, group=group)
    if RANK != 1:
        model.big.astype("float32").sum().backward()
        paddle.base.core.eager.set_master_grads([model.big])  # As Paddle's AMP does.
    sync.wait()
    sync.close()
    assert model.big.grad.dtype == paddle.float32
    np.testing.assert_allclose(as_numpy(model.big.grad), 0.75, rtol=0.03)
