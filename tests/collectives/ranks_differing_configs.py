"""Ranks that bring different configs to a collective are told so."""

import re
import time

import paddle
import paddle.distributed as dist
import pytest
from support import (
    ON_DEVICE,
    RANK,
    WORLD,
    one_warning,
    recorded_calls,
    silence,
)

import paddle_qcomm as qcomm
from paddle_qcomm.collectives import same_setup
from paddle_qcomm.collectives.transport import Transport

dist.init_parallel_env()
HALVES = "rank 0: codec = fp16; rank 1: codec = bf16"


@pytest.fixture
def no_known_config():
    Transport.of().agreed.configs.clear()


@pytest.mark.parametrize("count", [1, 4096])
def test_patch_compares_configs_in_each_block_even_if_one_is_known(count):
    with qcomm.patch("fp16"):
        dist.all_reduce(paddle.ones([4096]))
    with qcomm.patch("bf16" if RANK else "fp16"):
        for _ in range(2):
            with pytest.raises(ValueError, match=HALVES):
                dist.all_reduce(paddle.ones([count]))


@pytest.mark.usefixtures("no_known_config")
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        lambda ones, codec: qcomm.all_reduce(ones, codec=codec),
        lambda ones, codec: qcomm.reduce(ones, 0, codec=codec),
        lambda ones, codec: qcomm.reduce_scatter(ones, [ones.clone()] * WORLD, codec=codec),
        lambda ones, codec: qcomm.all_gather([], ones, codec=codec),
    ],
    ids=["all_reduce", "reduce", "reduce_scatter", "all_gather"],
)
def test_each_collective_compares_a_new_config(call, is_first):
    if not is_first:
        call(paddle.ones([256]), "none")
    with pytest.raises(ValueError, match=HALVES):
        call(paddle.ones([256]), "bf16" if RANK else "fp16")
    with pytest.raises(ValueError, match=r"rank 0: bucket_mb = 1\.0; rank 1: bucket_mb = 2\.0"):
        call(paddle.ones([256]), {"bucket_mb": 1 + RANK})


@pytest.mark.skipif(not ON_DEVICE, reason="on Gloo the two are the same size")
@pytest.mark.usefixtures("no_known_config")
def test_a_bucket_that_is_not_set_differs_from_one_of_25_mib():
    config, message = {"bucket_mb": 25} if RANK else {}, "not set.*25"
    with pytest.raises(ValueError, match=message):
        qcomm.all_reduce(paddle.ones([256]), codec=config)
    with pytest.raises(ValueError, match=message):
        qcomm.GradSync(paddle.nn.Linear(4, 4), config)


@pytest.mark.usefixtures("no_known_config")
def test_a_known_config_costs_no_call(monkeypatch):
    def sums():
        with recorded_calls() as calls:
            for codec in ("fp16", "bf16"):
                qcomm.all_reduce(paddle.ones([4096]), codec=codec)
            dist.all_reduce(paddle.ones([4096]))
        return sum(dtype == "int32" for _, dtype in calls)

    with qcomm.patch("fp16"):
        assert sums() == 3
        monkeypatch.setattr(dist.collective, "_default_store", None)
        assert sums() == 0


@pytest.mark.usefixtures("no_known_config")
def test_differences_that_never_reach_the_wire_are_allowed():
    ones = paddle.ones([256])
    qcomm.all_reduce(ones, codec={"codec": "FP16", "overlap": False} if RANK else "fp16")
    qcomm.all_reduce(ones, dist.ReduceOp.MAX, codec="bf16" if RANK else "int4")
    assert set(ones.tolist()) == {WORLD}


@pytest.mark.usefixtures("no_known_config")
def test_a_rank_that_alone_has_a_new_config_sends_nothing_and_says_so(monkeypatch):
    qcomm.all_reduce(paddle.ones([256]), codec="fp16")
    monkeypatch.setattr(same_setup, "_GLOO_SECONDS", 0.1)
    monkeypatch.setenv("PADDLE_PG_TIMEOUT", "100")
    if RANK == 0:
        qcomm.all_reduce(paddle.ones([256]), codec="fp16")
        return
    told = "rank 0: an earlier one, or is late; rank 1: a new one (codec = bf16"
    with recorded_calls() as calls, pytest.raises(ValueError, match=re.escape(told)):
        qcomm.all_reduce(paddle.ones([256]), codec="bf16")
    assert not calls
    Transport.of().agreed.calls -= 1  # Takes the call back, to release the other rank.
    qcomm.all_reduce(paddle.ones([256]), codec="fp16")


@pytest.mark.usefixtures("no_known_config")
def test_a_late_rank_is_waited_for(monkeypatch):
    ones = paddle.ones([256])
    qcomm.all_reduce(ones, codec="fp16")
    monkeypatch.setattr(same_setup, "_SECONDS_UNTIL_A_WARNING", 0.01)
    time.sleep(0.5 * RANK)
    with silence() if RANK else one_warning("rank 1: an earlier one, or is late"):
        qcomm.all_reduce(ones, codec="bf16")
    assert set(ones.tolist()) == {WORLD**2}
