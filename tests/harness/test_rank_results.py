"""Each test on the ranks gets its own result, whatever became of the tests before it."""

import os
import re
import subprocess
import sys

import pytest
from outcomes import VARIABLE

from harness import ROOT

OUTER = """
import os, subprocess, sys
from pathlib import Path
import launch

def without_paddle(ranks, command, folder, timeout, device_lacks):
    words = [sys.executable, *(word for word in command if word not in ("-p", "rank_fixtures"))]
    shared = {{**os.environ, "PADDLE_TRAINERS_NUM": str(ranks)}}
    options = {{"cwd": folder, "stdout": subprocess.DEVNULL}}
    started = [
        subprocess.Popen(words, env={{**shared, "PADDLE_TRAINER_ID": str(rank)}}, **options)
        for rank in range(ranks)
    ]
    return max([rank.wait(timeout) for rank in started]), []

def test_job(tmp_path):
    launch.RANK_FILES["job"] = Path(__file__).with_name("ranks_job.py")
    launch.fleetrun = {launcher}
    launch.run_on_ranks(2, "job", tmp_path, {options})
"""
TWO_FAILURES = """
import os, pytest
RANK = int(os.environ["PADDLE_TRAINER_ID"])
def test_first(): pass
def test_on_one(): assert RANK != 1, "the first reason"
def test_between(): pass
def test_on_both(): raise ValueError(f"the second reason of {RANK}")
def test_skips(): pytest.skip("not here")
def test_last(): pass
"""
WORSE = """
import os, time, paddle, paddle.distributed as dist
dist.init_parallel_env()
RANK = dist.get_rank()
def meet(group=None): dist.all_reduce(paddle.ones([1]), group=group)
def test_conflict():
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    for group in groups + groups[:: 1 if RANK else -1]:
        meet(group)
def test_after_the_conflict(): meet()
def test_crash():
    if RANK:
        os.abort()
def test_after_the_crash(): meet()
def test_hang():
    if RANK:
        time.sleep(1000)
def test_after_the_hang(): meet()
"""


def report_of(tests, folder, launcher="without_paddle", options="timeout=60", **environment):
    """Each rank test's outcome in the launching run, and all that this run printed."""
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "ranks_job.py").write_text(tests)
    (folder / "test_job.py").write_text(OUTER.format(launcher=launcher, options=options))
    environment.update(
        PYTHONPATH=f"{ROOT}:{ROOT}/tests/helpers", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    inherited = {
        key: text for key, text in os.environ.items() if key not in (VARIABLE, "RELAUNCHES")
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "rank_results", "--basetemp=temp"],
        cwd=folder,
        env={**inherited, **environment},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    lines = re.findall(
        r"^ranks_job.py::test_(\w+) \(2 ranks, .*?\) (\w+)", done.stdout, re.MULTILINE
    )
    return lines, done.stdout


def test_two_failures_are_both_reported_and_the_other_tests_run(tmp_path):
    outcomes, printed = report_of(TWO_FAILURES, tmp_path)
    assert outcomes == [
        ("first", "PASSED"),
        ("on_one", "FAILED"),
        ("between", "PASSED"),
        ("on_both", "FAILED"),
        ("skips", "SKIPPED"),
        ("last", "PASSED"),
    ]
    _, on_one, on_both, _ = re.split(
        r"_ test_on_\w+ \(2 ranks, Gloo\) _|short test summary", printed
    )
    assert "rank 0 finished" in on_one and re.search(r"(?s)rank 1 failed.*first reason", on_one)
    assert "the second reason of 0" in on_both and "the second reason of 1" in on_both


@pytest.mark.thorough
def test_the_tests_beyond_the_last_relaunch_are_named(tmp_path):
    outcomes, printed = report_of(TWO_FAILURES, tmp_path, RELAUNCHES="1")
    assert outcomes[3:] == [("on_both", "FAILED"), ("skips", "SKIPPED"), ("last", "SKIPPED")]
    assert re.search(r"2 not run, since .*\n.*::test_skips\n.*::test_last\n", printed)


@pytest.mark.thorough
def test_a_conflict_a_crash_and_a_hang_are_charged_to_their_tests(tmp_path):
    outcomes, printed = report_of(WORSE, tmp_path, "launch.fleetrun", "'bool', timeout=45")
    assert [outcome for _, outcome in outcomes] == ["FAILED", "PASSED"] * 3, printed
    for said in ("order their calls differently", "rank 1 died", "ran out of time", "in test_hang"):
        assert said in printed
