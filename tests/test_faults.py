import subprocess
import sys

from launch import ROOT


def test_a_job_that_is_killed_three_times_ends_bit_identical():
    options = ["--setups", "sharded", "--runs", "1", "--kills", "3"]
    command = [sys.executable, ROOT / "benchmarks/faults.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("killed rank") == 3 and " in save " in done.stdout
