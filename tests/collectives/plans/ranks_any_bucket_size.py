"""On four ranks of the test device, a sum gives the same bits within any memory budget."""

import paddle
import paddle.distributed as dist
import pytest

import paddle_qcomm as qcomm
from harness.jobs.memory_jobs import MIB, Memory, on_hosts
from harness.ranks import RANK, digest, draws, gather, traced
from paddle_qcomm.codecs.packers import RESIDUAL, packer_for
from paddle_qcomm.codecs.pieces import Matrix
from paddle_qcomm.collectives.hierarchy import hosts_of, sum_to_all, sum_to_owners
from paddle_qcomm.collectives.pipeline import InFlight
from paddle_qcomm.collectives.plans import bucket_size
from paddle_qcomm.collectives.plans.memory_budget import Budget
from paddle_qcomm.comm.transport import Transport

dist.init_parallel_env()
# An embedding and a head whose tokens are padded, and flat values.
MATRICES = [Matrix(101, 200), Matrix(1, 30_001), Matrix(61, 300, transposed=True), Matrix(1, 9_000)]
LAYOUTS = ["aaaa", "aabb", "abbb", "abca"]
OWNERS = {"all": None, "each owner": [0, 1, 2, 3], "mostly one owner": [1, 1, 1, 3]}


def two_sums(codec, dtype, owners, budget, in_flight):
    """The bits of the results and of the residuals, and the number of calls."""
    has_feedback, results = codec == "int4", []
    residuals = [paddle.zeros([RESIDUAL.nbytes(one.tiles * 128)], "uint8") for one in MATRICES]
    with traced() as calls:
        for step in range(1 + has_feedback):
            values = [
                paddle.to_tensor(draws(RANK, one.rows * one.width, step)).astype(dtype)
                for one in MATRICES
            ]
            packer = packer_for(qcomm.get_codec(codec), values, residuals if has_feedback else ())
            tasks = InFlight() if in_flight else None
            how = Transport.of(), 1 / 4, qcomm.Config(), None, tasks, budget
            if owners is None:
                sum_to_all(packer, MATRICES, *how)
            else:
                sum_to_owners(packer, MATRICES, owners, *how)
            if tasks:
                tasks.wait()
            results += [one for at, one in enumerate(values) if not owners or owners[at] == RANK]
    return digest(*results, *residuals), len([call for call in calls if call[1] != "-"])


@pytest.mark.parametrize(
    ("backend", "codec", "dtype", "in_flight"),
    [
        ("numba", "int4", "float32", False),
        ("numba", "int8", "bfloat16", True),
        ("portable", "int4", "float32", True),
    ],
    indirect=["backend"],
)
@pytest.mark.parametrize("wanted_on", OWNERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_budget_changes_no_bit(
    layout, wanted_on, backend, codec, dtype, in_flight, monkeypatch
):
    monkeypatch.setattr(bucket_size, "_SMALLEST_MB", 1 / 16)
    with on_hosts(layout):
        problem = codec, dtype, OWNERS[wanted_on]
        qcomm.reduce(paddle.ones([1000]), 0)  # A group's first sum makes further calls.
        (expected, few), (got, many) = (
            two_sums(*problem, Budget(nbytes), in_flight) for nbytes in (None, 0)
        )
    assert got == expected
    assert many > few or wanted_on != "all"


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("codec", ["adaptive", "blockwise8bit"])
def test_a_codec_that_depends_on_the_size_keeps_its_size(codec, backend, monkeypatch):
    monkeypatch.setattr(bucket_size, "_SMALLEST_MB", 1 / 16)
    with on_hosts("aabb"):
        got, expected = (two_sums(codec, "float32", None, Budget(n), False) for n in (0, None))
    assert got[0] == expected[0]


@pytest.mark.parametrize(
    ("backend", "codec", "dtype", "in_flight"),
    [
        ("numba", "int4", "float32", True),
        ("numba", "none", "float32", False),
        ("portable", "int4", "bfloat16", False),
    ],
    indirect=["backend"],
)
@pytest.mark.parametrize("wanted_on", OWNERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sum_holds_no_more_buckets_than_its_budget_counts(
    layout, wanted_on, backend, codec, dtype, in_flight
):
    config, count, owners = qcomm.Config(bucket_mb=1 / 8), 1 << 16, OWNERS[wanted_on]
    matrices = [Matrix(1, count)] * 4
    values = [paddle.ones([count]).astype(dtype) for _ in matrices]
    residuals = [paddle.zeros([RESIDUAL.nbytes(count)], "uint8") for _ in values]
    packer = packer_for(qcomm.get_codec(codec), values, residuals if codec == "int4" else ())
    with on_hosts(layout):
        qcomm.reduce(paddle.ones([1000]), 0, codec=codec)  # This makes Paddle ops' constants.
        transport, tasks = Transport.of(), InFlight()
        how = transport, 1 / 4, config, None, tasks if in_flight else None
        with Memory() as memory:
            for _ in range(2):  # The first may still be in flight when the second starts.
                if owners is None:
                    sum_to_all(packer, matrices, *how)
                else:
                    sum_to_owners(packer, matrices, owners, *how)
            tasks.wait()
            held = max(gather(memory.peak)) / MIB / config.bucket_mb
        shares = hosts.group_count if (hosts := hosts_of(transport, config)) else 0
    how = in_flight and owners is not None, packer.codec.has_kernels(packer.values[0])
    counted = bucket_size.buckets_held(shares, packer.codec, *how)
    assert counted / 6 < held <= counted
