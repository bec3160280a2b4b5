"""Real kills, on the trainer that is installed."""

import subprocess
import sys

import pytest

from harness import ROOT

OTHER_SETUPS = "plain", "hosts", "unified", "async"


@pytest.mark.parametrize(
    "setup", ["sharded", *(pytest.param(name, marks=pytest.mark.thorough) for name in OTHER_SETUPS)]
)
def test_a_job_that_is_killed_three_times_ends_bit_identical(setup):
    options = ["--setups", setup, "--runs", "1", "--kills", "3"]
    command = [sys.executable, ROOT / "benchmarks/quality/faults.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed rank") == 3 and " in save " in done.stdout
