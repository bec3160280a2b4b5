"""The demo, its simulated links, and the stand-ins that make its baseline fair."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from demo import Result, verdict, why_no_links

from harness import ROOT
from harness.launcher import can_isolate, fleetrun

# The limit belongs to the namespace in which it is set, and ends with it.
DENYING = ["unshare", "--map-root-user", "sh", "-c"]
DENYING += ['echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "-"]
WITHOUT_NAMESPACES = DENYING if can_isolate() else []
COLLECTIVES = """
import cpu_stand_ins, numpy as np, paddle, paddle.distributed as dist
from paddle_qcomm.paddle_compat.tensors import narrow

group, count = dist.init_parallel_env(), 600_000  # Two pieces and a part of a third.
cpu_stand_ins.allow_split_param_on_gloo({piece_mib})
values = np.arange(group.nranks * count, dtype="float32")
whole = paddle.to_tensor(values * (group.rank + 1))
shard = narrow(whole, group.rank * count, (group.rank + 1) * count)
dist.reduce_scatter(shard, whole, op=dist.ReduceOp.SUM, group=group, sync_op=False).wait()
group.process_group.all_gather(shard, whole).wait()
assert np.array_equal(whole.numpy(), values * sum(range(group.nranks + 1)))
"""


def output_of(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def test_denied_namespaces_are_named():
    code = f"import sys; sys.path += ['{ROOT}']; from harness.links import *; print(why_no_links())"
    assert "allows no namespaces" in output_of(*WITHOUT_NAMESPACES, sys.executable, "-c", code)


def test_a_missing_tool_is_named(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(shutil, "which", lambda tool, path: None if tool == "tc" else tool)
    assert why_no_links() == "`tc` is missing, which is part of iproute2"


@pytest.mark.parametrize(
    ("ours", "has_link", "said"),
    [
        (Result(2.002, 1e6, 0.1), True, "3.00x as fast and sends 4.00x fewer bytes, with the same"),
        (
            Result(2.1, 1e6, 0.6),
            True,
            "0.50x as fast and sends 4.00x fewer bytes, with a different",
        ),
        (Result(2.0, 1e6, 0.1), False, "a step sends 4.00x fewer bytes"),
        (Result(2.0, 0, 0.1), False, "does not count"),
    ],
)
def test_the_verdict_follows_the_measurements(ours, has_link, said):
    assert said in verdict(Result(2.0, 4e6, 0.3), ours, has_link)


@pytest.mark.parametrize(
    ("ranks", "piece_mib"),
    [(2, 1), *(pytest.param(*case, marks=pytest.mark.thorough) for case in [(3, 1), (2, 0)])],
)
def test_the_stand_ins_sum_and_gather(ranks, piece_mib, tmp_path):
    (tmp_path / "job.py").write_text(COLLECTIVES.format(piece_mib=piece_mib))
    code, logs = fleetrun(ranks, ["job.py"], tmp_path, 100, PYTHONPATH=str(ROOT / "examples"))
    assert code == 0, logs


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("before", "job"),
    [([], "data-parallel"), ([], "sharded"), (WITHOUT_NAMESPACES, "data-parallel")],
    ids=["data parallel", "sharded", "no namespaces"],
)
def test_the_demo(before, job):
    said = output_of(
        *before, sys.executable, ROOT / "examples/demo.py", "--job", job, "--steps", "6"
    )
    has_link = not (before or why_no_links())
    assert ("Step time" in said, "No link can be simulated" in said) == (has_link, not has_link)
    assert float(re.search(r"sends (\S+)x fewer bytes, with the same loss", said)[1]) > 3
