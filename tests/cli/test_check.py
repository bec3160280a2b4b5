import subprocess
import sys
from pathlib import Path

import pytest
from launch import ROOT, fleetrun

from paddle_qcomm.cli.check_report import CheckReport
from paddle_qcomm.cli.main import main
from paddle_qcomm.config import to_config

QCOMM = Path(sys.executable).with_name("qcomm")
CLAMPING = """
import paddle, paddle_qcomm as qcomm

class Clamping(qcomm.Codec):
    name = "clamping"
    def nbytes(self, count):
        return count
    def encode(self, tensor):
        return (tensor.clip(-4, 4) * 30 + 128).round().astype("uint8")
    def decode(self, payload, shape, dtype="float32"):
        return (payload.astype("float32") - 128) / 30

qcomm.register_codec(Clamping())
"""
HANGING = """
import time
from paddle_qcomm.cli.check_report import CheckReport

def stuck():
    time.sleep(60)

with CheckReport(1, 0.1).stage("a sum"):
    stuck()
"""


def test_alone(capsys):
    assert main(["check", str(ROOT / "configs/int4.yaml"), "--mib", "1"]) == 0
    out = capsys.readouterr().out
    for fact in (
        "device   cpu",
        "CCL      gloo, not tried",
        "int4: Numba kernels",
        "ok       int4",
        "overlap  not tried",
        "result   2 passed",
    ):
        assert fact in out


@pytest.mark.parametrize(
    ("config", "message"), [("itn8", "Did you mean 'int8'"), ("lost.yaml", "no such file")]
)
def test_a_bad_config(config, message, capsys):
    assert main(["check", config]) == 1
    out, err = capsys.readouterr()
    assert message in err and "bug report" not in out


def test_a_stage_that_raises_ends_with_the_report(capsys):
    report = CheckReport(1, 60)
    report.fact("device", "cpu")
    with pytest.raises(ValueError), report.stage("a sum"):
        to_config("lost.yaml")
    out = capsys.readouterr().out
    assert "device   cpu\nFAILED   a sum: ValueError: lost.yaml: no such file" in out
    assert "\nat       config/model.py:" in out and "result   0 passed, 1 failed" in out


def test_a_stage_that_hangs_ends_with_the_report_and_a_traceback():
    done = subprocess.run([sys.executable, "-c", HANGING], capture_output=True, timeout=30)
    assert done.returncode == 1 and b"FAILED   a sum: no end after 0.1 s" in done.stdout
    assert b"in stuck" in done.stderr


@pytest.mark.thorough
def test_on_a_device_whose_codec_is_too_slow_for_its_link(tmp_path):
    code, logs = fleetrun(3, [QCOMM, "check", "--mib", 1], tmp_path, device_lacks="bool")
    assert code == 0 and "FAILED" not in logs[0], logs
    for fact in ("testdev:0", "xccl, 3 ranks; all-to-all: native", "int8: Paddle ops", "too slow"):
        assert fact in logs[0]
    assert logs[0].count("\nok ") == 15


def test_a_collective_that_goes_wrong_fails_on_every_rank(tmp_path):
    (tmp_path / "codec.py").write_text(CLAMPING)
    code, logs = fleetrun(2, [QCOMM, "check", "clamping", "--codec-file", "codec.py"], tmp_path)
    assert code != 0 and all("FAILED   an inf on one rank with clamping" in log for log in logs)
    report = logs[0].partition("paste this into a bug report")[2]
    for fact in (
        "versions paddle_qcomm",
        "CCL      gloo, 2 ranks",
        "overlap  clamping: ran: 3 of 4 gradients",
        "ok       an overlapped step",
        "ok       a step in which one rank skips",
        "ok       a sharded step",
        "ok       weight updates with lossless: exact",
        "result   15 passed, 1 failed",
    ):
        assert fact in report
