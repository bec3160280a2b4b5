"""A Trainer's run goes on with more sites, and then with fewer, each time in a new job."""

from pathlib import Path

import numpy as np
import pytest

import paddle_qcomm as qcomm
from harness import ROOT
from harness.launcher import fleetrun


@pytest.mark.thorough
@pytest.mark.parametrize("shards", [1, 2])
def test_two_sites_then_three_then_two_keep_the_anchor_and_momentum(shards, tmp_path):
    script, checkpoint, states = Path(__file__).with_name("sites_job.py"), [], []
    helpers = f"{ROOT}:{ROOT / 'tests/helpers'}:{ROOT / 'examples'}"
    for sites, step in [(2, 5), (3, 6), (2, 7)]:  # All between the same two outer steps.
        (folder := tmp_path / f"to-{step}").mkdir()
        ranks, command = sites * shards, [script, shards, folder / "output", *checkpoint]
        code, logs = fleetrun(ranks, command, folder, device_lacks="bool", PYTHONPATH=helpers)
        assert code == 0, logs[0][-3000:] + logs[-1][-3000:]
        assert ("has no state of its own" in logs[-1]) == (sites == 3)
        checkpoint = [folder / "output" / f"checkpoint-{step}"]
        files = [
            checkpoint[0] / f"qcomm_rank{rank}_of_{ranks}.safetensors" for rank in range(ranks)
        ]
        states.append([qcomm.unpack(file.read_bytes(), "numpy")["diloco"] for file in files])
    for step, by_rank in enumerate(states, 5):
        for rank, state in enumerate(by_rank):
            first = states[0][rank % shards]
            assert state["steps"] == step and first["momenta"]
            np.testing.assert_equal(state["anchors"], first["anchors"])
            np.testing.assert_equal(state["momenta"], first["momenta"])
