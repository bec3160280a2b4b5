import sys
from pathlib import Path

import pytest
from launch import ROOT, fleetrun

from paddle_qcomm.cli.main import main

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


def test_alone(capsys):
    assert main(["check", str(ROOT / "configs/int4.yaml"), "--mib", "1"]) == 0
    out = capsys.readouterr().out
    for fact in (
        "device   cpu",
        "CCL      gloo, not tried",
        "int4: Numba kernels",
        "ok       int4",
    ):
        assert fact in out


@pytest.mark.parametrize(
    ("config", "message"), [("itn8", "Did you mean 'int8'"), ("lost.yaml", "no such file")]
)
def test_a_bad_config(config, message, capsys):
    assert main(["check", config]) == 1 and message in capsys.readouterr().err


@pytest.mark.thorough
def test_on_a_device_whose_codec_is_too_slow_for_its_link(tmp_path):
    code, logs = fleetrun(3, [QCOMM, "check", "--mib", 1], tmp_path, device_lacks="bool")
    assert code == 0 and "FAILED" not in logs[0], logs
    for fact in ("testdev:0", "xccl, 3 ranks; all-to-all: native", "int8: Paddle ops", "too slow"):
        assert fact in logs[0]
    assert logs[0].count("\nok ") == 11


def test_a_collective_that_goes_wrong_fails_on_every_rank(tmp_path):
    (tmp_path / "codec.py").write_text(CLAMPING)
    code, logs = fleetrun(2, [QCOMM, "check", "clamping", "--codec-file", "codec.py"], tmp_path)
    assert code != 0 and all("FAILED   an inf on one rank with clamping" in log for log in logs)
