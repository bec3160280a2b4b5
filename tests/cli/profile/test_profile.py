"""`qcomm profile`, on real ranks."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import fmean, median

import psutil
import pytest

from harness import ROOT
from harness.launcher import fleetrun

QCOMM = Path(sys.executable).with_name("qcomm")
JOBS = ROOT / "harness/jobs/whole_jobs.py"
# The launcher drops what a command prints.
TO_A_FILE = ["sh", "-c", 'exec "$@" > out.txt', "-"]


def run(folder, job, *options, ranks=2, device_lacks=None, qcomm=()):
    """Each rank's records."""
    folder.mkdir(exist_ok=True)
    under = [*TO_A_FILE, QCOMM, *qcomm, "--"] if qcomm else ()
    code, logs = fleetrun(ranks, [JOBS, job, "records", *options], folder, 200, device_lacks, under)
    assert code == 0 and not any("the profile ends" in log for log in logs), logs
    files = sorted(folder.glob("records.*"))
    return [list(map(json.loads, file.read_text().splitlines())) for file in files]


def profile(folder, job, *options, own=(), **settings):
    records = run(folder, job, *options, qcomm=["profile", "--json", "p.json", *own], **settings)
    return json.loads((folder / "p.json").read_text()), records


def bytes_in_a_step(records):
    """One rank's, on average. The smaller half leaves out the profile's own meetings."""
    steps = [[record["bytes"] for record in own if "bytes" in record] for own in records]
    return fmean(sorted(b - a for a, b in zip(own, own[1:]))[len(own) // 4] for own in steps)


def test_a_gan_with_a_slow_rank_keeps_its_bits_and_has_that_rank_named(tmp_path):
    options = "--steps", 10, "--slow-rank", 1
    found, records = profile(tmp_path, "gan", *options, own=["--plot", "p.png"])
    stock = run(tmp_path / "stock", "gan", "--steps", 10)
    assert [own[-1] for own in records] == [own[-1] for own in stock]
    assert (found["version"], found["slowest_rank"]) == (1, 1)
    assert found["step_seconds"] > 0.1 and found["waiting_seconds"] > 0.05
    (row,) = found["traffic"]
    # Both models' gradients, once each.
    assert (row["kind"], row["bytes"]) == ("gradients", 4 * (7 * 257 * 256 + 257))
    (int8,) = (one for one in found["predictions"] if one["name"] == "int8")
    assert int8["config"] == {"codec": "int8"} and 0.003 < int8["worst_error"] < 0.05
    assert "waiting for the slowest rank, 1" in (tmp_path / "out.txt").read_text()
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("job", "ranks", "kinds"),
    [
        ("split_param", 2, "gradients weights"),
        thorough("stage-2", 2, "gradients weights"),
        thorough("stage-3", 2, "gradients weights"),
        thorough("offload", 2, "gradients weights"),
        thorough("pipeline", 4, "gradients pipeline"),
        thorough("pipeline", 2, "pipeline"),
        thorough("tensor", 2, "tensor"),
        ("experts", 2, "experts gradients"),
        thorough("by-hand", 2, "gradients"),
    ],
)
def test_the_bytes_are_those_of_the_devices_trace(job, ranks, kinds, tmp_path):
    found, records = profile(tmp_path, job, ranks=ranks, device_lacks="", own=["--steps", 8])
    assert (found["steps"], len(records[0])) == (8, 8)
    total = sum(row["bytes"] for row in found["traffic"])
    print(
        f"RES {job} on {ranks} ranks: {total / bytes_in_a_step(records):.3f} of the trace's bytes"
    )
    assert total == pytest.approx(bytes_in_a_step(records), rel=0.02)
    large = {row["kind"] for row in found["traffic"] if row["bytes"] > 0.01 * total}
    assert large == set(kinds.split())
    can_compress = "gradients" in kinds and job != "by-hand"
    plain = [one for one in found["predictions"] if "activations" not in one["config"]]
    assert all(bool(one["extra_bytes"]) == can_compress for one in plain)
    assert (plain != found["predictions"]) == (job in ("pipeline", "tensor", "experts"))


@pytest.mark.thorough
def test_the_errors_are_measured_once_the_loss_scale_fits(tmp_path):
    found, records = profile(tmp_path, "scaled", device_lacks="", own=["--steps", 8])
    assert (found["steps"], len(records[0])) == (8, 8)  # With two groups of weights.
    assert all(0 < one["worst_error"] < 0.5 for one in found["predictions"])


@pytest.mark.thorough
def test_a_sparse_gradient_counts_by_its_rows(tmp_path):
    found, _ = profile(tmp_path, "sparse", device_lacks="", own=["--steps", 5])
    sent = {row["kind"]: row["bytes"] for row in found["traffic"]}
    assert sent == {"gradients": 4 * 4 * 257 * 256, "other": 4 * 64 * 256}


OUT_OF_MEMORY = f"""
import os, paddle, runpy
from paddle_qcomm.cli.profile import rehearsal

def fail(parameters):
    raise MemoryError("no room")

if os.environ["PADDLE_TRAINER_ID"] == "1":
    rehearsal._gradient_sample = fail
runpy.run_path({str(JOBS)!r}, run_name="__main__")
"""


@pytest.mark.thorough
def test_the_job_goes_on_if_the_profile_fails_on_one_rank(tmp_path):
    (script := tmp_path / "train.py").write_text(OUT_OF_MEMORY)
    words, under = [script, "gan", "records", "--steps", 6], [QCOMM, "profile", "--"]
    code, logs = fleetrun(2, words, tmp_path, 200, under=under)
    assert code == 0 and "for rank 1" in logs[0] and "MemoryError: no room" in logs[1]
    last = (tmp_path / "records.0").read_text().splitlines()[-1]
    assert json.loads(last) == run(tmp_path / "stock", "gan", "--steps", 6)[0][-1]


@pytest.mark.thorough
@pytest.mark.parametrize(("job", "ranks"), [("split_param", 2), ("stage-3", 2), ("pipeline", 4)])
def test_a_trainer_keeps_its_bits(job, ranks, tmp_path):
    settings = {"ranks": ranks, "device_lacks": ""}
    _, records = profile(tmp_path, job, "--steps", 5, **settings)
    stock = run(tmp_path / "stock", job, "--steps", 5, **settings)
    assert [own[-1] for own in records] == [own[-1] for own in stock]


@pytest.mark.thorough
def test_the_closing_line_counts_the_pipelines_bytes(tmp_path):
    settings = {"ranks": 4, "device_lacks": ""}
    stock = bytes_in_a_step(run(tmp_path / "stock", "pipeline", "--steps", 8, **settings))
    ours = bytes_in_a_step(run(tmp_path, "pipeline", "--steps", 8, qcomm=["run"], **settings))
    log = (tmp_path / "log/workerlog.0").read_text()
    (ratio,) = re.findall(r"uncompressed traffic \(pipeline\), .*? \(([\d.]+)x fewer", log)
    assert float(ratio) == pytest.approx(stock / ours, rel=0.1)


def test_a_gan_gets_one_verdict(tmp_path):
    records = run(tmp_path, "gan", "--steps", 12, "--slow-rank", 0, qcomm=["run"])
    log = (tmp_path / "log/workerlog.0").read_text()
    (step,), (steps,) = re.findall(r"a step takes (\d+) ms", log), re.findall(r"over (\d+) s", log)
    clocks = [record["clock"] for record in records[0][2:-1]]
    measured = median(b - a for a, b in zip(clocks, clocks[1:]))
    assert steps == "12" and int(step) / 1e3 == pytest.approx(measured, rel=0.4)


@pytest.mark.thorough
def test_ctrl_c_still_gives_the_report(tmp_path):
    def interrupt():
        records = tmp_path / "records.0"
        while not (records.exists() and records.read_text().count("\n") > 5):
            time.sleep(0.1)
        below = psutil.Process().children(recursive=True)
        ours = [one for one in below if one.cmdline()[1:3] == [str(QCOMM), "profile"]]
        ours[0].send_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    under = [*TO_A_FILE, QCOMM, "profile", "--"]
    fleetrun(2, [JOBS, "by-hand", "records", "--steps", 10**6], tmp_path, 100, under=under)
    assert re.search(r"After \d+ steps on 2 ranks", (tmp_path / "out.txt").read_text())


ONE_STEP = """
import paddle
layer = paddle.nn.Linear(2, 2)
layer(paddle.ones([2])).sum().backward()
paddle.optimizer.SGD(parameters=layer.parameters()).step()
"""


@pytest.mark.parametrize(
    ("code", "exit_code", "words"),
    [
        ("raise SystemExit(7)", 7, "ended with code 7"),
        ("import paddle", 0, "took no step with one of Paddle's optimizers"),
        (ONE_STEP, 0, "ran on one rank, which sends nothing"),
    ],
    ids=["fails", "takes no step", "has one rank"],
)
def test_a_job_without_a_profile_gets_a_line_and_keeps_its_code(code, exit_code, words, tmp_path):
    command = [QCOMM, "profile", "--json", tmp_path / "p.json", "--", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ)
    assert done.returncode == exit_code and "there is no profile" in done.stderr
    assert words in done.stderr and not (tmp_path / "p.json").exists()


def test_a_file_that_cannot_be_written_stops_it_before_the_job(tmp_path):
    command = [QCOMM, "profile", "--json", "lost/p.json", "--", "touch", "ran"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "lost/p.json cannot be written" in done.stderr and not (tmp_path / "ran").exists()
