"""Marks, assertions and groups for the tests that run on ranks."""

import itertools
import warnings
from contextlib import contextmanager

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.communication.group import Group

from harness.ranks import ON_DEVICE, RANK, WORLD, digest, gather, wire_bytes

needs_peers = pytest.mark.skipif(WORLD == 1, reason="needs more than one rank")
cpu_only = pytest.mark.skipif(ON_DEVICE, reason="is about Gloo or the CPU kernels")

WITH_FEEDBACK = {"codec": "int4", "error_feedback": True}


def with_head_in(codec, **config):
    """For a small model whose head is not known as one, so that a finer codec would stand in."""
    return {"codec": codec, "rules": [{"match": "head*", "codec": codec}], **config}


def as_numpy(tensor):
    return tensor.astype("float64").numpy()


def relative_error(got, expected):
    return np.linalg.norm(np.ravel(got - expected)) / np.linalg.norm(np.ravel(expected))


def assert_same_on_all_ranks(*tensors):
    assert len(set(gather(digest(*tensors)))) == 1


def bytes_for(work):
    """The fewest in some tries, since TCP sends some segments twice even on the loopback."""
    counts = []
    for _ in range(1 if ON_DEVICE else 5):
        start = wire_bytes()
        work()
        counts.append(wire_bytes() - start)
    return min(counts)


class _Tap:
    def __init__(self, process_group, calls):
        self.process_group, self.calls = process_group, calls

    def __getattr__(self, name):
        def call(*args):
            dtypes = {str(arg.dtype).split(".")[1] for arg in args if paddle.is_tensor(arg)}
            self.calls.extend((name, dtype) for dtype in dtypes)
            return getattr(self.process_group, name)(*args)

        return call


@contextmanager
def recorded_calls():
    """Notes (method, dtype) of what passes through to the real process group."""
    group, calls = dist.get_group(0), []
    real, group._pg = group._pg, _Tap(group._pg, calls)
    try:
        yield calls
    finally:
        group._pg = real


_group_ids = itertools.count(100)


def gloo_subgroup(ranks):
    """Like dist.new_group, which can hang on Gloo because its groups share one store's keys."""
    number = next(_group_ids)
    if RANK not in ranks:
        return Group(-1, number, ranks, name=str(number))
    rank, core = ranks.index(RANK), paddle.base.core
    store = core.TCPStore("127.0.0.1", 29500 + number, rank == 0, len(ranks))
    process_group = core.ProcessGroupGloo.create(store, rank, len(ranks), number)
    return Group(rank, number, ranks, pg=process_group, name=str(number))


@contextmanager
def on_hosts(layout):
    """A new group of all ranks, whose hosts are named by one letter for each rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCOMM_HOST_ID", layout[RANK])
        yield (dist.new_group if ON_DEVICE else gloo_subgroup)(list(range(WORLD)))


@contextmanager
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    told = [str(one.message) for one in caught if one.category is UserWarning]
    assert len(told) == 1 and text in told[0], told
