"""Which processes `qcomm run` reaches, and what it says of the others."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import ROOT
from harness.launcher import fleetrun
from paddle_qcomm.cli.run.notes import NO_TRAINING, Note, why_not_compressed
from paddle_qcomm.cli.run.unreached import _flags_of_python

QCOMM = Path(sys.executable).with_name("qcomm")
PACKAGES = sysconfig.get_path("purelib")
thorough = pytest.mark.thorough
# Importing a trainer's name is enough to be reached, and is seconds faster than importing Paddle.
PROBE = """
import importlib.util, sys, sitecustomize
importlib.util.find_spec("paddleformers")
print(sitecustomize.MARK, "paddle_qcomm.cli.run.turn_on" in sys.modules)
"""
LOOP = """
import paddle, paddle.distributed as dist

def train():
    dist.init_parallel_env()
    model = paddle.DataParallel(paddle.nn.Linear(256, 256))
    model(paddle.ones([1, 256])).sum().backward()

if __name__ == "__main__":
    {start}
"""


def run(*words, folder=None):
    return subprocess.run(
        [QCOMM, "run", *words], cwd=folder, capture_output=True, text=True, timeout=120
    )


def new_python(folder, *paths):
    """A Python that sees these folders, but not the .pth files in them."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "paths.pth").write_text("\n".join(map(str, paths)))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A Python that has paddle_qcomm on its path, without an install."""
    return new_python(tmp_path_factory.mktemp("checkout"), ROOT, PACKAGES)


@pytest.fixture(scope="module", params=["editable", pytest.param("wheel", marks=thorough)])
def installed(request, tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    without_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "paddle_qcomm", source / "paddle_qcomm", ignore=without_caches)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python = new_python(folder, PACKAGES)
    install = [python, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed"]
    editable = ["--editable"] if request.param == "editable" else []
    subprocess.run([*install, *editable, source], check=True, timeout=300)
    return python


@pytest.fixture
def wrapper(tmp_path):
    """A folder with a sitecustomize of its own."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 5")
    return tmp_path / "site"


@pytest.mark.parametrize("path", ["{own}:$PYTHONPATH", "{own}:{packages}:$PYTHONPATH", "{own}"])
def test_an_install_is_reached_whatever_becomes_of_pythonpath(path, installed, wrapper):
    inner = f'PYTHONPATH="{path.format(own=wrapper, packages=PACKAGES)}" exec "$@"'
    shells = ["sh", "-c", '"$@"; true', "-", "sh", "-c", inner, "-"]
    done = run("--", *shells, installed, "-c", PROBE, folder=wrapper.parent)
    assert done.stdout == "5 True\n", done.stderr


@pytest.mark.parametrize("flags", [[], ["-I"]])
def test_an_install_does_nothing_outside_qcomm_run_or_in_an_isolated_python(flags, installed):
    code = "import sys; print([hook for hook in sys.meta_path if 'OnFirstImport' in str(hook)])"
    words = [*([QCOMM, "run", "--"] if flags else []), installed, *flags, "-c", code]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_ranks_behind_another_sitecustomize_are_compressed(checkout, wrapper, tmp_path):
    (tmp_path / "job.py").write_text(LOOP.format(start="train()") + PROBE)
    shell = (
        f'shift; PYTHONPATH="{wrapper}:$PYTHONPATH" {checkout} -m paddle.distributed.launch "$@"'
    )
    under = [QCOMM, "run", "--", "sh", "-c", shell, "-"]
    code, logs = fleetrun(2, ["job.py"], tmp_path, timeout=100, under=under)
    assert code == 0 and "[qcomm] codec int8" in logs[0] and "5 True" in logs[1], logs
    assert "[qcomm]" not in (tmp_path / "launcher.err").read_text()


@thorough
def test_a_trainer_behind_another_sitecustomize_gets_the_argument(checkout, wrapper):
    code = "from paddlenlp.trainer import PdArgumentParser, TrainingArguments\n"
    code += "print(PdArgumentParser(TrainingArguments).parse_known_args()[1])"
    shell = f'PYTHONPATH="{wrapper}:$PYTHONPATH" "$@" --output_dir . --qcomm int4'
    assert run("--", "sh", "-c", shell, "-", checkout, "-c", code).stdout == "[]\n"


@thorough
def test_ranks_that_a_script_starts_are_compressed(tmp_path):
    start = "dist.spawn(train, nprocs=2, backend='gloo')"
    (tmp_path / "job.py").write_text(LOOP.format(start=start))
    one_machine = {"GLOO_SOCKET_IFNAME": "lo", "FLAGS_tcp_store_using_libuv": "0"}
    done = subprocess.run(
        ["timeout", "100", QCOMM, "run", tmp_path / "job.py"],
        env={**os.environ, **one_machine},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "[qcomm] codec int8" in done.stdout, done.stderr
    assert "nothing was compressed" not in done.stderr


def test_a_script_passes_qcomm_on_to_the_processes_it_starts(wrapper, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(wrapper), prepend=":")
    script = wrapper.parent / "job.py"
    script.write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {PROBE!r}])")
    assert run(script).stdout == "5 True\n"


@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ("{python} -uI", "ran Python with -I"),
        ("env -i {python}", "cleared the environment"),
        ("PYTHONPATH= {python}", "replaced PYTHONPATH, and {python} lacks"),
        ("PYTHONPATH='{packages}' {python} -S", "ran Python with -S"),
        pytest.param("{python} -W ignore -E", "ran Python with -E", marks=thorough),
        pytest.param(
            'PYTHONPATH="{own}:{packages}:$PYTHONPATH" {python}',
            "put a sitecustomize and Paddle first",
            marks=thorough,
        ),
    ],
)
def test_the_closing_line_names_what_kept_qcomm_out(shell, cause, checkout, wrapper):
    names = {"python": checkout, "packages": PACKAGES, "own": wrapper}
    done = run("--", "sh", "-c", f"{shell.format(**names)} -c 'import paddle'")
    assert done.returncode == 0, done.stderr
    assert f"nothing was compressed: sh {cause.format(**names)}" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("code", [0, pytest.param(3, marks=thorough)])
def test_ranks_out_of_reach_are_named_although_their_launcher_was_reached(code, tmp_path):
    rank = f"import paddle, time; time.sleep(1); exit({code})"
    (tmp_path / "rank.sh").write_text(f"#!/bin/sh\n'{sys.executable}' -E -c '{rank}'")
    (tmp_path / "rank.sh").chmod(0o755)
    fleetrun(2, ["./rank.sh"], tmp_path, timeout=100, under=[QCOMM, "run", "--"])
    told = (tmp_path / "launcher.err").read_text()
    assert told.count("is not compressed: the command ran Python with -E") == 1
    assert "ran Python with -E" in told.splitlines()[-1] and "built no Trainer" not in told


def test_a_python_that_lacks_the_package_is_named(tmp_path):
    python = new_python(tmp_path / "bare", PACKAGES)
    done = run(python, "-c", "import paddle", folder=tmp_path)
    assert done.returncode == 0
    assert f"ran {python}, which has Paddle but not paddle_qcomm" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("inner", [["job.py"], ["--", sys.executable, "job.py"]])
def test_an_inner_run_speaks_for_itself(inner, tmp_path):
    (tmp_path / "job.py").write_text("")
    assert run("--", QCOMM, "run", *inner, folder=tmp_path).stderr.count("[qcomm]") == 1


@pytest.mark.parametrize("form", [["--"], pytest.param([], marks=thorough)])
def test_a_codec_file_may_start_python(form, tmp_path):
    """It stops at the third level by itself, so that a failure does not fill the machine."""
    (tmp_path / "codec.py").write_text(
        "import os, subprocess, sys\n"
        "print('depth', depth := int(os.environ.get('DEPTH', 0)), flush=True)\n"
        "code = 'import paddle' if depth < 2 else ''\n"
        "subprocess.run([sys.executable, '-c', code], env={**os.environ, 'DEPTH': str(depth + 1)})"
    )
    (tmp_path / "job.py").write_text("import paddle")
    done = run("--codec-file", "codec.py", *form, "job.py", folder=tmp_path)
    assert done.returncode == 0 and set(done.stdout.splitlines()) == {"depth 0"}, done.stderr
    assert "built no Trainer" in done.stderr


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("-u train.py -E", "u"),
        ("-uIm launch -S", "uI"),
        ("-W ignore::ImportWarning -X utf8 -S -c -E", "S"),
        ("-Wignore::EncodingWarning -s - -I", "s"),
    ],
)
def test_only_pythons_own_flags_count(words, flags):
    assert _flags_of_python(words.split()) == flags


def test_one_process_that_compressed_is_enough_and_ranks_come_before_launchers():
    launcher = Note(None, "ran Python with -I", is_reached=False)
    assert why_not_compressed([launcher, Note("0"), Note("1", NO_TRAINING)]) == ""
    assert why_not_compressed([launcher, Note("0", NO_TRAINING)]) == NO_TRAINING
    assert why_not_compressed([Note(None, NO_TRAINING), launcher]) == launcher.why_not
