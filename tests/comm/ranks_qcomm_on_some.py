"""A rank with qcomm names one that has none, and leaves that rank's collective alone."""

import re
import time

import paddle
import paddle.distributed as dist
import pytest
from attendance_fixtures import fresh_attendance, messages  # noqa: F401
from support import recorded_calls

import paddle_qcomm as qcomm
from harness.ranks import RANK, WORLD
from paddle_qcomm.comm import attendance, roll_call

dist.init_parallel_env()
pytestmark = pytest.mark.usefixtures("fresh_attendance")


def patched_sum():
    with qcomm.patch():
        dist.all_reduce(paddle.ones([4]))


WAYS = {
    "GradSync": lambda: qcomm.GradSync(paddle.nn.Linear(4, 4)).close(),
    "DataParallel": lambda: qcomm.DataParallel(paddle.nn.Linear(4, 4)),
    "all_reduce": lambda: qcomm.all_reduce(paddle.ones([256])),
    "patch": patched_sum,
}


@pytest.mark.parametrize(
    ("way", "stock_rank"), [("GradSync", 1), ("DataParallel", 0), ("all_reduce", 0), ("patch", 1)]
)
def test_a_rank_in_a_stock_collective_is_named_and_gets_no_bytes(way, stock_rank, monkeypatch):
    monkeypatch.setattr(roll_call, "GLOO_SECONDS", 0.1)
    monkeypatch.setenv("PADDLE_PG_TIMEOUT", "100")
    if stock_rank != RANK:
        told = f"waited 0.1 s for rank {stock_rank} at its start. Either qcomm is off there"
        with recorded_calls() as calls, pytest.raises(TimeoutError, match=re.escape(told)):
            WAYS[way]()
        assert not calls
    dist.all_reduce(ones := paddle.ones([3]))
    assert ones.tolist() == [WORLD] * 3


def test_a_slow_rank_is_named_in_one_line_and_waited_for(messages, monkeypatch):  # noqa: F811
    monkeypatch.setattr(attendance, "_SECONDS_UNTIL_A_LINE", 0.05)
    dist.all_reduce(paddle.ones([1]))
    time.sleep(0.7 * RANK)
    WAYS["GradSync"]()
    lines = [line for line in messages if "to start qcomm" in line]
    assert len(lines) == 1 - RANK and all("for rank 1 to start" in line for line in lines)
