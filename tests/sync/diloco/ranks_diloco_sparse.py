"""Sparse outer steps in a plain loop."""

from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from ranks_diloco import SHAPES, Job, assert_resumes, diloco, on_four
from support import RANK, WORLD, as_numpy, cpu_only, draws, relative_error, wire_bytes

import paddle_qcomm as qcomm

dist.init_parallel_env()
GOLDEN = Path(__file__).parents[2] / "golden" / "diloco_state_v2.safetensors"
SPARSE = {"density": 0.1, "outer_lr": 0.9, "outer_momentum": 0, "error_decay": 0.8}


def largest_in_two_bits(values):
    kept = np.argsort(-np.abs(values))[: round(SPARSE["density"] * len(values))]
    sizes, sent = np.abs(values[kept]), np.zeros_like(values)
    is_large = sizes > sizes.mean()
    sent[kept] = np.where(is_large, sizes[is_large].mean(), sizes[~is_large].mean())
    return sent * np.sign(values)


@pytest.mark.parametrize("island", [1, pytest.param(2, marks=on_four)])
def test_the_outer_steps_send_the_largest_of_what_is_owed(island):
    shape, islands = (1000,), np.arange(WORLD).reshape(-1, island)
    anchor, owed = np.ones(shape), np.zeros((len(islands), *shape))
    for first in (0, 4, 8):
        local = anchor
        for step in range(first, first + 4):
            targets = np.array([draws(rank, shape, step) for rank in range(WORLD)])
            local = local - 0.1 * (local - targets[islands].mean(axis=1))
        owed = 0.8 * owed + anchor - local
        sent = np.array(list(map(largest_in_two_bits, owed)))
        anchor, owed = anchor - 0.9 * sent.mean(axis=0), owed - sent
    job = Job(diloco(island=island, **SPARSE), {"first": shape}).run(12).end()
    np.testing.assert_allclose(as_numpy(job.model.first), anchor, atol=1e-5)
    assert "the largest 10% of the changes" in str(job.sync)


def test_a_weight_that_a_rule_matches_travels_whole():
    config = {**diloco(**SPARSE), "rules": [{"match": "odd", "codec": "none"}]}
    sparse, dense = (
        Job(one).run(4).end().model for one in (config, diloco(outer_lr=0.9, outer_momentum=0))
    )
    np.testing.assert_array_equal(as_numpy(sparse.odd), as_numpy(dense.odd))
    assert np.mean(as_numpy(sparse.big) != 1) <= 0.1 * WORLD


@pytest.mark.parametrize(("fragments", "stop"), [(1, 5), (2, 6)])
def test_a_resume_is_bit_identical(fragments, stop):
    assert_resumes(diloco("int8", fragments=fragments, **SPARSE), stop)


def test_a_dense_run_says_that_it_drops_what_is_owed():
    saved, job = Job(diloco(**SPARSE)).run(4), Job(diloco())
    with pytest.warns(UserWarning, match=f"not yet sent of {len(SHAPES)} weights"):
        job.sync.set_state_dict(saved.sync.state_dict())
    assert not job.sync.state_dict()["diloco"]["errors"]


def test_non_finite_weights_are_not_sent():
    job = Job(diloco(**SPARSE)).run(5)
    if RANK == 0:
        with pytest.warns(UserWarning, match="has non-finite weights"):
            job.run(3, spoil=np.nan)
    else:
        job.run(3)
    assert np.isfinite(as_numpy(job.run(4).end().model.big)).all()


def test_the_golden_state_of_version_2():
    config = {**diloco("int8", fragments=2, **SPARSE), "warmup_steps": 1}
    shapes = {"first": (200,), "second": (200,)}
    state, job = qcomm.unpack(GOLDEN.read_bytes(), "numpy"), Job(config, shapes, adam=True)
    job.sync.set_state_dict(state)
    loaded = job.sync.state_dict()["diloco"]
    saved = {**state["diloco"], "ranks": WORLD, "island_number": RANK}
    np.testing.assert_equal(qcomm.unpack(qcomm.pack(loaded, "none"), "numpy"), saved)
    assert (saved["started_at"], saved["in_flight"], len(saved["errors"])) == (1, ["first"], 2)
    job.run(1).sync.close()
    expected = saved["anchors"]["first"] - 0.9 * saved["averages"]["first"]
    anchor = job.sync._strategy.outer._anchors["first"]
    assert relative_error(as_numpy(anchor), expected) < 1e-6


@cpu_only
def test_a_thousandth_of_the_bytes():
    job = Job(diloco("int8", local_steps=30, density=0.03), {"first": (400_000,)}).run(1)
    start = wire_bytes()
    for _ in range(90):
        job.sync.step()
    ours, start = wire_bytes() - start, wire_bytes()
    dist.all_reduce(paddle.zeros([400_000]))
    assert 1000 < 90 * (wire_bytes() - start) / ours < job.sync.stats.ratio * 1.1
    job.end()
