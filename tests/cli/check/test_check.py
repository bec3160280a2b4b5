import re
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from harness import ROOT
from harness.launcher import fleetrun
from paddle_qcomm import get_codec
from paddle_qcomm.cli import passes as timed_passes
from paddle_qcomm.cli.check.report import CheckReport
from paddle_qcomm.cli.main import main
from paddle_qcomm.codecs import backends
from paddle_qcomm.codecs.tile_packer import TilePacker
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
from paddle_qcomm.cli.check.report import CheckReport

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


def test_it_times_paddle_ops_on_a_bucket_and_says_where_they_stop_paying(
    tmp_path, monkeypatch, capsys
):
    def one_millisecond(work, transport):
        passes.clear()
        work()
        return 1e-3

    def noting(name, method):
        def call(packer, pieces, *args):
            passes.append((name, pieces[0].count, bool(packer.residuals)))
            return method(packer, pieces, *args)

        return call

    passes = []
    monkeypatch.setattr(backends, "kernels_for", lambda tensor: None)
    monkeypatch.setattr(timed_passes, "seconds_for", one_millisecond)
    for name in ("encode", "merge", "decode"):
        monkeypatch.setattr(TilePacker, name, noting(name, getattr(TilePacker, name)))
    (tmp_path / "config.yaml").write_text("codec: int4\nerror_feedback: true\nbucket_mb: 0.5\n")
    assert main(["check", str(tmp_path / "config.yaml"), "--mib", "1"]) == 0
    count, out = 1 << 17, capsys.readouterr().out
    assert passes == [("encode", count, True), ("merge", count // 8, True), ("decode", count, True)]
    assert "its Paddle ops take 1.0 ms for a bucket of 131,072 values between 8 ranks" in out
    limits = re.findall(r"int4 stops paying at about (\S+) Gbit/s", out)
    # Each of 8 ranks sends 7/4 of a bucket.
    expected = [count * (bits - 4.25) * 7 / 4 / 1e-3 / 1e9 for bits in (32, 16)]
    assert list(map(float, limits)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("codec", ["adaptive", "blockwise8bit"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_codecs_without_equal_tiles_are_timed_too(codec, ranks):
    bucket = paddle.sin(paddle.arange(5000.0, dtype="float32"))
    before = bucket.clone()
    seconds = timed_passes.all_reduce_seconds(get_codec(codec), bucket, ranks, False, None)
    assert seconds > 0 and 0 < (bucket - before).abs().mean() < 0.2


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
    (tmp_path / "config.yaml").write_text("codec: int8\nbucket_mb: 1\nactivations: int8\n")
    command = [QCOMM, "check", "config.yaml", "--mib", 1]
    code, logs = fleetrun(3, command, tmp_path, device_lacks="bool")
    assert code == 0 and "FAILED" not in logs[0], logs
    for fact in ("testdev:0", "xccl, 3 ranks; all-to-all: native", "int8: Paddle ops", "too slow"):
        assert fact in logs[0]
    assert "int8 stops paying" in logs[0] and "262,144 values between 3 ranks" in logs[0]
    assert logs[0].count("\nok ") == 20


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
