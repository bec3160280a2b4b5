"""Whole jobs in which ranks die, freeze, lag, or lack `qcomm run`."""

import sys
from pathlib import Path

import pytest
from lone_ranks import run_lone_ranks

from harness.launcher import fleetrun

JOB = Path(__file__).with_name("missing_ranks_job.py")
RUN = [Path(sys.executable).with_name("qcomm"), "run"]
DILOCO = '{"diloco": {"local_steps": 1, "timeout": 5}}'
thorough = pytest.mark.thorough


def case(*values, marks=()):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values[:-1])))


@pytest.mark.parametrize(
    ("config", "fates", "told"),
    [
        case("int8", ["SIGKILL", "", "SIGKILL", ""], "is missing ranks 0, 2 (exited). "),
        case("int8", ["", "", "SIGKILL"], "is missing rank 2 (exited). ", marks=thorough),
        case("int8", ["", "SIGKILL", "sleeps 5"], "is missing rank 1 (exited). ", marks=thorough),
        case("int8", ["SIGSTOP", "", ""], "is missing rank 0 (no answer, so", marks=thorough),
        case("int8", ["", "", "sleeps 99"], "is missing rank 2 (running, but", marks=thorough),
        case(DILOCO, ["", "SIGKILL"], "lost its connection to rank 1 at DiLoCo", marks=thorough),
        case(DILOCO, ["SIGSTOP", "", ""], "waited 5 s for rank 0 at DiLoCo", marks=thorough),
    ],
)
def test_the_survivors_name_the_missing_ranks(config, fates, told, tmp_path):
    commands = [[sys.executable, JOB, config, fate] for fate in fates]
    survivors = [rank for rank, fate in enumerate(fates) if fate in ("", "sleeps 5")]
    for code, log in run_lone_ranks(commands, tmp_path, survivors):
        assert code and told in log


@pytest.mark.parametrize(
    ("on_device", "codecs", "told"),
    [
        case(False, [None, "int8", "off"], "for ranks 0, 2. "),
        case(True, ["int8", None], "for rank 1. "),
        case(False, ["int8", None], "for rank 1. ", marks=thorough),
        case(True, ["off", "int8", "int8"], "for rank 0. ", marks=thorough),
    ],
)
def test_qcomm_run_names_the_ranks_without_it_as_the_group_is_made(
    on_device, codecs, told, tmp_path
):
    starts = [[*RUN, "--qcomm", codec] if codec else [sys.executable] for codec in codecs]
    commands = [[*start, JOB, "stock", ""] for start in starts]
    with_qcomm = [rank for rank, codec in enumerate(codecs) if codec == "int8"]
    for code, log in run_lone_ranks(commands, tmp_path, with_qcomm, on_device):
        assert code and f"`qcomm run` is missing, or has `--qcomm off`, {told}" in log
        assert "has a group" not in log


@thorough
@pytest.mark.parametrize(
    ("on_device", "config", "fates"),
    [
        (True, "stock", ["late to join", "", ""]),
        (True, "stock", ["", "", "late to join"]),
        (False, "int8", ["", "late to start"]),  # By more than Gloo would wait.
    ],
)
def test_under_qcomm_run_a_slow_rank_is_no_error(on_device, config, fates, tmp_path):
    commands = [[*RUN, JOB, config, fate] for fate in fates]
    for code, log in run_lone_ranks(commands, tmp_path, range(len(fates)), on_device):
        assert code == 0 and f"{len(fates)} ranks have finished" in log


@thorough
def test_a_subgroup_outlives_rank_0(tmp_path):
    tmp_path.joinpath("job.py").write_text(
        """if True:
        import time, paddle, paddle.distributed as dist, paddle_qcomm as qcomm
        dist.init_parallel_env()
        used, unused = dist.new_group([1, 2]), dist.new_group([1, 2])
        if dist.get_rank():
            qcomm.all_reduce(paddle.ones([256]), group=used, codec="fp16")
            dist.all_reduce(paddle.ones([1]), group=unused)
        dist.all_reduce(paddle.ones([1]))
        if dist.get_rank():
            time.sleep(3)
            for group in [used, unused] * 12:
                qcomm.all_reduce(ones := paddle.ones([256]), group=group, codec="bf16")
            print("total", ones[0].item())
        """
    )
    for code, log in run_lone_ranks([[sys.executable, "job.py"]] * 3, tmp_path, [1, 2], True):
        assert code == 0 and "total 2.0" in log and "rank 0 has left the job" in log


@thorough
@pytest.mark.parametrize("stock_rank", [0, 1])
def test_without_qcomm_run_the_log_names_the_stock_rank_before_the_launcher_ends_the_job(
    stock_rank, tmp_path
):
    tmp_path.joinpath("job.py").write_text(
        f"""if True:
        import os, runpy, sys
        sys.argv[1:] = "stock" if os.environ["PADDLE_TRAINER_ID"] == "{stock_rank}" else "int8", ""
        runpy.run_path({str(JOB)!r})
        """
    )
    code, logs = fleetrun(2, ["job.py"], tmp_path, timeout=100)
    print(logs[1 - stock_rank])
    assert code and f"waits up to 30 s for rank {stock_rank} to start" in logs[1 - stock_rank]
