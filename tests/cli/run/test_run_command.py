"""`qcomm run -- COMMAND`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from launch import run_on_ranks

from harness import ROOT
from harness.launcher import fleetrun

QCOMM = Path(sys.executable).with_name("qcomm")
WITH_EXPERTS = f"""
import sys, paddle, paddle.distributed as dist
sys.path.append({str(ROOT)!r})
from harness.jobs.exchanges import Experts
model = Experts(128, dist.init_parallel_env())
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
for _ in range(3):
    model(paddle.to_tensor([[at % 7 - 3.0] * 128 for at in range(64)])).mean().backward()
    optimizer.step()
"""
DYING = """
import os, time, paddle, paddle.distributed as dist
dist.init_parallel_env()
open(f"pid{dist.get_rank()}", "w").write(str(os.getpid()))
dist.barrier()
if dist.get_rank():
    raise KeyError("no such sample")
time.sleep(100)
"""


def run(*words, folder=None, **environment):
    command, environment = [QCOMM, "run", *words], {**os.environ, **environment}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("code", [0, 7])
def test_the_command_keeps_its_arguments_and_exit_code(code):
    done = run("--qcomm", "int4", "--", "sh", "-c", f'echo "$@"; exit {code}', "-", "--", "--qcomm")
    assert (done.returncode, done.stdout) == (code, "-- --qcomm\n")
    assert ("ended with code 7" if code else "started no Python process") in done.stderr


def test_a_python_without_paddle_gets_nothing_of_ours_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 5")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, 'paddle_qcomm' in sys.modules)"
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert run("--", sys.executable, "-c", code, PYTHONPATH=paths).stdout == "5 False\n"


def test_a_sitecustomize_beside_paddleformers_does_not_hide_ours(tmp_path):
    """Its command puts the folder that holds it at the front of its ranks' PYTHONPATH."""
    (tmp_path / "sitecustomize.py").write_text("MARK = 5")
    (tmp_path / "paddleformers/cli").mkdir(parents=True)
    (tmp_path / "paddleformers/cli/cli.py").write_text(
        "import os; os.environ['PYTHONPATH'] = os.getcwd() + os.pathsep + os.environ['PYTHONPATH']"
    )
    rank = "import paddleformers, sys, sitecustomize\n"
    rank += "print(sitecustomize.MARK, 'paddle_qcomm' in sys.modules)"
    command = "import paddleformers.cli.cli, subprocess, sys; subprocess.run(sys.argv[1:])"
    done = run("--", sys.executable, "-c", command, sys.executable, "-c", rank, folder=tmp_path)
    assert done.stdout == "5 True\n", done.stderr


def test_paddle_that_syncs_nothing_is_named():
    done = run("--", sys.executable, "-c", "from paddle_qcomm import GradSync")
    assert done.returncode == 0 and "built no Trainer" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-program"], "no-such-program: no such command"),
        (["--qcomm", "{codec: [", "--", "touch", "ran"], "is not valid YAML"),
        (["--qcomm", "lost.yaml", "--", "touch", "ran"], "lost.yaml: no such file"),
        (["--codec-file", "lost.py", "--", "touch", "ran"], "--codec-file lost.py: no such file"),
        (["--codec-file", "lost.py", __file__], "--codec-file lost.py: no such file"),
    ],
)
def test_bad_input_starts_nothing(words, message, tmp_path):
    done = run(*words, folder=tmp_path)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "mode", "words"),
    [
        ("job", "[[ $1 ]] && echo $1", 0o755, ["--", "./job"]),
        ("job", "echo $1", 0o755, ["job"]),
        ("job.sh", "echo $1", 0o644, ["job.sh"]),
        ("job.sh", "#!/usr/bin/env sh\necho $1", 0o644, ["--", "./job.sh"]),
        ("job", "#!/bin/sh\necho $1", 0o755, ["./job"]),
        ("job", "import sys; print(sys.argv[1])", 0o755, ["job"]),
        ("job", "import sys; print(sys.argv[1])", 0o755, ["--", "./job"]),
        ("job.py", "import sys; print(sys.argv[1])", 0o644, [sys.executable, "job.py"]),
        ("echo", "exit 9", 0o755, ["--", "echo"]),
    ],
)
def test_each_kind_of_program_runs(name, text, mode, words, tmp_path):
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(mode)
    done = run(*words, "a;b", folder=tmp_path)
    assert (done.returncode, done.stdout) == (0, "a;b\n"), done.stderr


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        (b"#!/no/python\n", 0o755, "its first line names /no/python, which is missing"),
        (b"\0\1", 0o755, "Exec format error"),
        (b"\0\1", 0o644, "is not executable"),
    ],
)
def test_a_program_that_cannot_start_is_named(content, mode, message, tmp_path):
    (tmp_path / "job").write_bytes(content)
    (tmp_path / "job").chmod(mode)
    done = run("./job", folder=tmp_path)
    assert done.returncode and f"./job: {message}" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("form", [["--"], []])
@pytest.mark.parametrize("word", ["false", "", "True"])
def test_words_for_on_and_off(word, form, tmp_path):
    (tmp_path / "job.py").write_text("print('ran')")
    done = run("--qcomm", word, *form, "job.py", folder=tmp_path)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert ("nothing was compressed" in done.stderr) == (word == "True")


@pytest.mark.parametrize(
    ("word", "is_on"), [("", False), pytest.param("yes", True, marks=pytest.mark.thorough)]
)
def test_off_leaves_paddle_as_it_is(word, is_on):
    code = "import paddle; print(hasattr(paddle.DataParallel.init_reducer, '__wrapped__'))"
    assert run("--qcomm", word, "--", sys.executable, "-c", code).stdout == f"{is_on}\n"


def test_a_rank_that_dies_is_named_and_leaves_no_process(tmp_path):
    (tmp_path / "job.py").write_text(DYING)
    code, _ = fleetrun(2, ["job.py"], tmp_path, timeout=100, under=[QCOMM, "run", "--"])
    told = (tmp_path / "launcher.err").read_text()
    assert code != 0 and "Rank 1: KeyError: 'no such sample'" in told
    assert all(is_gone(int((tmp_path / f"pid{rank}").read_text())) for rank in range(2))


def test_loops_without_a_trainer(tmp_path):
    run_on_ranks(2, "takeover", tmp_path, "bool", under=[QCOMM, "run", "--qcomm", "int8", "--"])
    assert "nothing was compressed" not in (tmp_path / "launcher.err").read_text()
    assert re.search(r"\[qcomm\] a step takes \d+ ms", (tmp_path / "log/workerlog.0").read_text())


def test_a_loop_that_wraps_no_model_gets_its_activations_compressed(tmp_path):
    (tmp_path / "train.py").write_text(WITH_EXPERTS)
    config = '{"activations": "int8"}'
    code, logs = fleetrun(
        2, [QCOMM, "run", "--qcomm", config, "train.py"], tmp_path, device_lacks="bool"
    )
    assert code == 0, logs
    assert "[qcomm] activations (int8 for experts" in logs[0] and "3.88x fewer" in logs[0], logs
    assert "nothing was compressed" not in logs[0]


def test_ranks_whose_activations_differ_all_fail_as_they_connect(tmp_path):
    (tmp_path / "train.py").write_text(WITH_EXPERTS)
    (tmp_path / "0.yaml").write_text("activations: int8")
    (tmp_path / "1.yaml").write_text("codec: int8")
    command = f"exec {QCOMM} run --qcomm $PADDLE_TRAINER_ID.yaml train.py"
    code, logs = fleetrun(2, ["sh", "-c", command], tmp_path)
    assert code != 0 and any("same `activations` on all ranks" in log for log in logs), logs
