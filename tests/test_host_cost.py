"""Counts, which do not depend on this machine's speed, from the benchmark of a 7B step."""

import json
import os
import subprocess
import sys

import pytest

from harness import ROOT


def counts(codecs, *more):
    command = [sys.executable, ROOT / "benchmarks/speed/host_cost.py", "--measure"]
    command += ["--codecs", codecs, "--modes", "data parallel", "split_param", *more]
    environment = {**os.environ, "GLOG_vmodule": "api=0", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_step_makes_few_calls_and_waits_at_most_twice():
    *steps, all_to_all = counts("kernels", "stage 2", "experts")
    assert [step["waits"] for step in steps] == [2, 1, 1]
    assert (all_to_all["calls"], all_to_all["launches"], all_to_all.get("waits", 0)) == (1, 2, 0)
    for step in steps:
        assert step["in int8"] > 54  # Or a finer codec would have stood in for it.
        # 27 GB of gradients in buckets of under 1 GB, with two calls for each, cannot take fewer.
        assert 54 < step["calls"] <= 600


@pytest.mark.thorough
def test_error_feedback_adds_no_wait_to_the_weights_own():
    _, split_param = counts("kernels", "--config", '{"error_feedback": true}')
    assert split_param["waits"] == 1 and split_param["launches"] < 1000


@pytest.mark.thorough
def test_paddle_ops_take_few_launches():
    for step in counts("ops"):
        assert 1000 < step["launches"] <= 8000
