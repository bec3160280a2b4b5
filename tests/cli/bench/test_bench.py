import json
import sys
from pathlib import Path

import pytest

from harness.launcher import fleetrun
from paddle_qcomm.cli.bench.report import Report, Result
from paddle_qcomm.cli.main import main

QCOMM = Path(sys.executable).with_name("qcomm")


def test_on_two_ranks(tmp_path):
    options = ["--codecs", "INT8", "int4", "--mib", "2", "1", "--json", "out.json"]
    options += ["--plot", "out.png"]
    code, logs = fleetrun(2, [QCOMM, "bench", *options], tmp_path)
    assert code == 0 and f"[{'#' * 30}] int4, 2 MiB" in logs[0] and "Recommended" in logs[0], logs
    data = json.loads((tmp_path / "out.json").read_text())
    stock, int8, int4 = data["results"][3:]
    assert (data["version"], data["ranks"], int8["mib"], int8["bits"]) == (1, 2, 2, 8.25)
    assert int8["speed_up"] == pytest.approx(stock["seconds"] / int8["seconds"])
    assert stock["error"] == 0 and 0.003 < int8["error"] < 0.008 and 0.06 < int4["error"] < 0.12
    whole, lossless, rounded = data["weights"]
    assert (whole["bits"], whole["error"], lossless["error"]) == (16, 0, 0)
    assert 1 < lossless["bits"] < 1.5 and 0 < rounded["error"] < 1e-3
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_path_on_one_rank_stops_all_before_the_measuring(tmp_path):
    code, logs = fleetrun(2, [QCOMM, "bench", "--json", "lost/out.json"], tmp_path)
    assert code != 0 and all("rank 0: lost/out.json cannot be written" in log for log in logs)


def test_alone(capsys):
    assert main(["bench"]) == 1 and "fleetrun" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("speed_ups", "advice", "words"),
    [
        ((1.9, 3.7, 7.0, 9.0), "int8", "int4 reaches 7.0x"),
        ((1.5, 1.2, 1.3, 9.0), "bf16", "error of 0.002."),
        ((0.9, 1.0, 1.5, 9.0), "int4", "compare the loss"),
        ((0.9, 1.05, 0.8, 9.0), "off", "No codec"),
    ],
)
def test_the_recommendation(speed_ups, advice, words):
    errors = {"bf16": 0.002, "int8": 0.007, "int4": 0.1, "uniform8bit": 0.6}
    rows = [
        Result(name, 32, 8, 1 / gain, gain, errors[name]) for name, gain in zip(errors, speed_ups)
    ]
    small = Result("fp16", 1, 16, 1e-9, 99.0, 0.0)
    codec, why = Report("cpu", "gloo", 2, "float32", [small, *rows]).recommendation()
    assert codec == advice and words in why
