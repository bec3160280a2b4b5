"""Ranks that bring different configs to a collective are told so."""

import time

import paddle
import paddle.distributed as dist
import pytest
from attendance_fixtures import fresh_attendance, messages  # noqa: F401
from support import cpu_only, recorded_calls, silence

import paddle_qcomm as qcomm
from harness.ranks import ON_DEVICE, RANK, WORLD, traced
from paddle_qcomm.collectives.config_forecast import CALLS_UNTIL_SETTLED
from paddle_qcomm.comm.roll_call import RollCall
from paddle_qcomm.comm.transport import Transport

dist.init_parallel_env()
HALVES = "rank 0: codec = fp16; rank 1: codec = bf16"
pytestmark = pytest.mark.usefixtures("fresh_attendance")
on_the_device = pytest.mark.skipif(not ON_DEVICE, reason="Gloo compares in every call")


@pytest.mark.parametrize("count", [1, 4096])
def test_patch_compares_configs_in_each_block_even_if_one_is_known(count):
    with qcomm.patch("fp16"):
        dist.all_reduce(paddle.ones([4096]))
    with qcomm.patch("bf16" if RANK else "fp16"):
        for _ in range(2):
            with pytest.raises(ValueError, match=HALVES):
                dist.all_reduce(paddle.ones([count]))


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
def test_a_bucket_that_is_not_set_differs_from_one_of_25_mib():
    config, message = {"bucket_mb": 25} if RANK else {}, "not set.*25"
    with pytest.raises(ValueError, match=message):
        qcomm.all_reduce(paddle.ones([256]), codec=config)
    with pytest.raises(ValueError, match=message):
        qcomm.GradSync(paddle.nn.Linear(4, 4), config)


def test_differences_that_never_reach_the_wire_are_allowed():
    ones = paddle.ones([256])
    qcomm.all_reduce(ones, codec={"codec": "FP16", "overlap": False} if RANK else "fp16")
    qcomm.all_reduce(ones, dist.ReduceOp.MAX, codec="bf16" if RANK else "int4")
    assert set(ones.tolist()) == {WORLD}


def total(codec):
    qcomm.all_reduce(ones := paddle.ones([4096]), codec=codec)
    return ones


def patched_total(codec):
    with qcomm.patch(codec):
        dist.all_reduce(ones := paddle.ones([4096]))
    return ones


@pytest.mark.parametrize("call", [total, patched_total])
@pytest.mark.parametrize("earlier", [["fp16"], ["fp16", "bf16"], ["bf16", "fp16"] * 2])
def test_all_ranks_notice_whichever_configs_they_have_used_before(call, earlier):
    for codec in earlier:
        call(codec)
    with pytest.raises(ValueError, match=HALVES):
        call("bf16" if RANK else "fp16")
    assert set(call("fp16").tolist()) == {WORLD}


def test_a_rank_that_alone_enters_an_inner_block_is_noticed():
    with qcomm.patch("fp16"):
        dist.all_reduce(paddle.ones([4096]))
        patched_total("bf16")
        with pytest.raises(ValueError, match=HALVES):
            patched_total("bf16") if RANK else dist.all_reduce(paddle.ones([4096]))


def settle():
    for codec in ["fp16", "bf16"] * CALLS_UNTIL_SETTLED:
        total(codec)


@cpu_only
def test_on_gloo_all_ranks_notice_also_in_a_settled_loop():
    settle()
    with pytest.raises(ValueError, match=HALVES):
        total("bf16" if RANK else "fp16")


@on_the_device
def test_in_a_settled_loop_a_rank_with_another_config_sends_nothing_and_the_others_learn_why(
    messages,  # noqa: F811
):
    settle()
    if RANK == 0:
        total("fp16")  # As expected, so it is queued unchecked.
    else:
        with recorded_calls() as calls, pytest.raises(ValueError, match=HALVES):
            total("bf16")
        assert not calls
        with pytest.MonkeyPatch.context() as patch:  # Releases the other rank.
            patch.setattr(Transport.of().agreed, "config_check", lambda *_: None)
            total("fp16")
    deadline = time.monotonic() + 30
    while RANK == 0 and not messages and time.monotonic() < deadline:
        time.sleep(0.05)
    assert RANK or HALVES in messages[0]
    with pytest.raises(ValueError, match=HALVES):
        total("bf16")


@on_the_device
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_known_config_never_makes_the_host_wait_for_the_device(backend):
    ones, seen = paddle.ones([4096]), []
    for codec in ["fp16", "bf16", "bf16", "fp16", "fp16", "bf16"]:
        with traced() as calls, qcomm.patch(codec):
            qcomm.all_reduce(ones, codec=codec)
            dist.all_reduce(ones)
        seen.append({call for call, *_ in calls})
    assert "to_host" in seen[1] and seen[2:] == [{"all_gather"}] * 4


@on_the_device
def test_a_settled_loop_waits_for_no_other_rank(monkeypatch):
    settle()
    monkeypatch.delattr(RollCall, "meet")
    settle()


@pytest.mark.parametrize("is_settled", [False, True])
def test_a_late_rank_is_waited_for(is_settled):
    settle() if is_settled else total("fp16")
    time.sleep(0.3 * RANK)
    with silence():
        assert set(total("bf16").tolist()) == {WORLD}
