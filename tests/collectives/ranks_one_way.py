import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from codec_limits import ERROR_LIMITS, EVERY_CODEC
from paddle.distributed import ReduceOp
from ranks_collectives import mine, total
from support import (
    as_numpy,
    assert_same_on_all_ranks,
    bytes_for,
    gloo_subgroup,
    needs_peers,
    recorded_calls,
    relative_error,
)

import paddle_qcomm as qcomm
from harness.ranks import ON_DEVICE, RANK, WORLD, digest, draws
from paddle_qcomm.collectives import gather
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.paddle_compat import tensors

dist.init_parallel_env()
LAST = WORLD - 1


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("codec", "dtype"),
    [*((codec, "float32") for codec in EVERY_CODEC), ("int8", "bfloat16"), ("none", "float16")],
)
def test_the_error_is_that_of_one_quantization(codec, dtype):
    config, shape = {"codec": codec, "bucket_mb": 0.03}, (WORLD, 7, 601)
    limit = ERROR_LIMITS[codec] + (1e-6 if dtype == "float32" else 0.003)
    whole, expected = mine(shape, dtype), total(shape, dtype)
    shard, gathered, reduced = paddle.zeros(shape[1:], dtype), [], whole.clone()
    qcomm.reduce_scatter(shard, list(whole), ReduceOp.AVG, codec=config)
    assert relative_error(as_numpy(shard), expected[RANK] / WORLD) < limit
    assert qcomm.reduce(reduced, LAST, sync_op=False, codec=config).wait()
    assert (
        relative_error(as_numpy(reduced), expected) < limit
        if RANK == LAST
        else digest(reduced) == digest(whole)
    )
    qcomm.all_gather(gathered, whole, codec=config)
    assert [tuple(part.shape) for part in gathered] == [shape] * WORLD
    for rank, part in enumerate(gathered):
        assert relative_error(as_numpy(part), draws(rank, shape)) < limit
    assert_same_on_all_ranks(*gathered)
    assert digest(whole) == digest(mine(shape, dtype))


@needs_peers
def test_a_quarter_of_the_bytes():
    count = 200_000
    whole, shard = mine(WORLD * count), mine(count)
    for call, stock_values in [
        (lambda: qcomm.reduce(shard, 0), LAST * count),
        (lambda: qcomm.reduce_scatter(shard, whole), WORLD * LAST * count),
        (lambda: qcomm.all_gather(whole, shard), WORLD * LAST * count),
    ]:
        assert 0.25 < bytes_for(call) / (4 * stock_values) < 0.28


@pytest.mark.parametrize("codec", ["int8", "none"])
def test_one_tensor_in_place_of_a_list_and_views(codec):
    whole = mine(WORLD * 1000)
    own = whole[RANK * 1000 : (RANK + 1) * 1000]
    qcomm.reduce_scatter(own, whole, codec=codec)  # As Paddle's sharding calls it.
    qcomm.all_gather(whole, own, codec=codec)
    assert relative_error(as_numpy(whole), total(WORLD * 1000)) < 0.011
    base = mine((30, 40))
    qcomm.reduce(base.T, 0, codec=codec)
    assert (
        relative_error(as_numpy(base), draws(RANK, (30, 40)) if RANK else total((30, 40))) < 0.008
    )
    columns = paddle.zeros([50, WORLD])
    qcomm.all_gather([columns[:, rank] for rank in range(WORLD)], mine(50), codec=codec)
    assert (
        relative_error(as_numpy(columns).T, np.stack([draws(rank, 50) for rank in range(WORLD)]))
        < 0.008
    )


@needs_peers
@pytest.mark.parametrize(
    ("dtype", "op", "combine"),
    [
        ("int64", ReduceOp.SUM, np.sum),
        ("int32", ReduceOp.AVG, lambda rows, axis: rows.sum(axis) // WORLD),
        ("float16", ReduceOp.MAX, np.max),
        ("float64", ReduceOp.PROD, np.prod),
        ("bool", ReduceOp.SUM, np.any),
        ("bool", ReduceOp.MIN, np.all),
    ],
)
def test_everything_else_is_exact_and_never_bool(dtype, op, combine):
    rows = np.random.default_rng(0).integers(0, 4, (WORLD, WORLD, 200)).astype(dtype)
    whole, shard, gathered = paddle.to_tensor(rows[RANK]), paddle.to_tensor(rows[0, 0]), []
    with recorded_calls() as calls:
        qcomm.all_gather(gathered, whole, codec="none")
        qcomm.reduce_scatter(shard, whole, op)
        qcomm.reduce(whole, LAST, op)
    assert [part.tolist() for part in gathered] == rows.tolist()
    assert shard.tolist() == combine(rows, axis=0)[RANK].tolist()
    assert whole.tolist() == (combine(rows, axis=0) if RANK == LAST else rows[RANK]).tolist()
    assert "bool" not in {sent for _, sent in calls}


def test_an_inf_arrives():
    whole, shard, gathered = mine((WORLD, 500)), mine(500), []
    if RANK == LAST:
        whole[:, 9] = float("inf")
    qcomm.reduce_scatter(shard, whole)
    qcomm.all_gather(gathered, whole)
    qcomm.reduce(whole, 0)
    for result in [shard, gathered[LAST][0], *([] if RANK else [whole[0]])]:
        assert not np.isfinite(result.numpy()[9])


def test_scalars_and_empty_tensors():
    scalars, empties = [], []
    qcomm.all_gather(scalars, paddle.to_tensor(RANK + 0.5))
    qcomm.all_gather(empties, paddle.zeros([0, 3]))
    qcomm.reduce_scatter(paddle.zeros([0, 3]), empties)
    qcomm.reduce(empties[0], 0)
    assert [one.tolist() for one in scalars] == [rank + 0.5 for rank in range(WORLD)]
    assert [one.shape for one in empties] == [[0, 3]] * WORLD


@pytest.mark.skipif(WORLD != 4, reason="a subgroup of four ranks")
def test_dst_is_a_global_rank():
    group, tensor = (dist.new_group if ON_DEVICE else gloo_subgroup)([1, 3]), mine(5000)
    if RANK in (1, 3):
        qcomm.reduce(tensor, 3, group=group)
        assert relative_error(as_numpy(tensor), total(5000, ranks={RANK, 1})) < 0.008
    dist.barrier()


def test_bad_arguments():
    with pytest.raises(ValueError, match="dst is a global rank"):
        qcomm.reduce(mine(500), WORLD)
    with pytest.raises(ValueError, match=f"must have {WORLD} tensors, each with 500 values"):
        qcomm.reduce_scatter(mine(500), [mine(499)] * WORLD)
    with pytest.raises(ValueError, match=f"must hold {WORLD} x 500 values"):
        qcomm.all_gather(mine(7), mine(500))
    with pytest.raises(TypeError, match="list of Paddle tensors"):
        qcomm.all_gather(None, mine(500))


@needs_peers
def test_in_a_large_group_owners_of_uneven_payloads_send_one_after_another(monkeypatch):
    owners = [owner for owner in range(WORLD) for _ in range(12)]
    sizes = [20_004 + 9_000 * owner + 4 * number for number, owner in enumerate(owners)]
    sent = [
        draws(owner, size // 4, at).view("u1")
        for at, (owner, size) in enumerate(zip(owners, sizes))
    ]
    broadcast, broadcasts = Transport.broadcast, []

    def counted(transport, tensor, root):
        broadcasts[-1] += 1
        broadcast(transport, tensor, root)

    def encode(numbers, payloads):
        for number, payload in zip(numbers, payloads):
            tensors.copy_into(payload, paddle.to_tensor(sent[number]))

    def decode(numbers, payloads):
        arrived.update((number, payload.numpy()) for number, payload in zip(numbers, payloads))

    def by_owner(*args):
        monkeypatch.setattr(gather, "_PADDING_BYTES", 10**6)  # As cheap as in a large group.
        return rounds_by_owner(*args)

    rounds_by_owner = gather._rounds_by_owner
    monkeypatch.setattr(gather, "_rounds_by_owner", by_owner)
    monkeypatch.setattr(Transport, "broadcast", counted)
    for most in (WORLD, WORLD - 1):
        monkeypatch.setattr(gather, "_MOST_BROADCASTS_IN_A_ROUND", most)
        broadcasts.append(0)
        arrived, how = {}, (paddle.zeros([1]), 100_000, 10**9)
        total = gather.gather_payloads(
            gather.Payloads(owners, sizes, encode, decode, *how), Transport.of()
        )
        assert sorted(arrived) == [at for at, owner in enumerate(owners) if owner != RANK]
        assert all(np.array_equal(payload, sent[at]) for at, payload in arrived.items())
        assert sum(sizes) <= total < 1.001 * sum(sizes)
    # An owner takes a further broadcast only where a round ends within its payloads.
    assert WORLD <= broadcasts[1] <= WORLD + sum(sizes) // (WORLD * 80_000)
    assert broadcasts[1] < broadcasts[0] or WORLD == 2
