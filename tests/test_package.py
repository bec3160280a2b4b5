import inspect
import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
from private_names import MAY_KNOW_PADDLE, foreign_private_names

from harness import ROOT
from harness.launcher import fleetrun

PACKAGE = ROOT / "paddle_qcomm"
MODULES = sorted(PACKAGE.rglob("*.py"))


def python(code, *options, **environment):
    command = [sys.executable, *options, "-c", code]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


def outside(*folders):
    return [file for file in MODULES if file.relative_to(PACKAGE).parts[0] not in folders]


def test_private_names_stay_in_their_file():
    found = {file: foreign_private_names(file.read_text()) for file in outside(*MAY_KNOW_PADDLE)}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("tensor._slice(0, 1)", ["_slice"]),
        ("from paddle.distributed.collective import _default_store", ["_default_store"]),
        ("import paddle._C_ops", ["_C_ops"]),
        ("getattr(fleet, '_hcg', None)", ["_hcg"]),
        ("class A(B):\n def f(self): return self._of_b", ["_of_b"]),
        ("class A:\n def f(self, other): self._own = other._own", []),
    ],
)
def test_a_private_name_is_found(source, names):
    assert [name for _, name in foreign_private_names(source)] == names


def test_no_codec_is_a_special_case_above_the_codecs():
    others = outside("codecs", "kernels", "config")
    assert [file for file in others if "adaptive" in file.read_text().lower()] == []


@pytest.mark.parametrize("module", ["paddle_qcomm", "paddle_qcomm.paddlenlp"])
def test_public_names_are_documented(module):
    module = import_module(module)
    for name in set(module.__all__) - {"__version__"}:
        value = getattr(module, name)
        assert "Example:" in value.__doc__, name
        if inspect.isfunction(value):
            assert all(f"{word}:" in value.__doc__ for word in ("Args", "Returns", "Raises")), name
            for argument in inspect.signature(value).parameters:
                assert f"    {argument}:" in value.__doc__, (name, argument)


def test_messages_are_printed_unless_the_logger_has_a_handler():
    say = "import logging; from paddle_qcomm.log import say; {}say('hello')"
    assert python(say.format("")).stdout == "[qcomm] hello\n"
    own = python(
        say.format("logging.getLogger('paddle_qcomm').addHandler(logging.StreamHandler());")
    )
    assert (own.stdout, own.stderr) == ("", "hello\n")


def test_config_and_kernels_need_no_paddle_and_the_rest_says_what_to_install():
    hide = "import sys; sys.modules['{}'] = None; import paddle_qcomm as qcomm;"
    usable = python(hide.format("paddle") + "qcomm.Config(); import paddle_qcomm.kernels.cpu")
    assert usable.returncode == 0, usable.stderr
    for use in ("qcomm.all_reduce", "import paddle_qcomm.paddlenlp"):
        assert "pip install paddlepaddle-gpu" in python(hide.format("paddle") + use).stderr
    without = python(hide.format("paddlenlp") + "import paddle_qcomm.paddlenlp")
    assert 'pip install ".[paddlenlp]"' in without.stderr


def test_importing_loads_nothing_heavy():
    code = "import sys, paddle_qcomm; print({'paddle', 'numba', 'numpy'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


def test_kernels_are_cached_on_disk_and_release_the_gil(tmp_path):
    code = (
        "from paddle_qcomm.kernels.cpu import tile_kernels;"
        "int8 = tile_kernels('int8'); kernels = int8.encode, int8.decode, int8.merge;"
        "print({(len(k.stats.cache_hits), k.targetoptions['nogil']) for k in kernels})"
    )
    first, second = (python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() for _ in range(2))
    assert (first, second) == ("{(0, True)}", "{(1, True)}")


def test_the_example_runs_on_an_installed_wheel(tmp_path):
    source, site, report = tmp_path / "source", tmp_path / "site", tmp_path / "report.jsonl"
    shutil.copytree(PACKAGE, source / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "examples/finetune.py"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, source], check=True)
    shutil.move(source / "finetune.py", tmp_path)
    (tmp_path / "job.json").write_text(json.dumps({"qcomm": {"bucket_mb": 1}, "max_steps": 3}))
    command = ["finetune.py", "job.json", "--report", report]
    code, logs = fleetrun(2, command, tmp_path, PYTHONPATH=str(site))
    assert code == 0, logs
    assert "3.88x fewer bytes" in logs[0] and '"loss"' in report.read_text()
    assert list(site.rglob("formats.cuh")) and (site / "bin/qcomm").exists()
    assert list(site.rglob("*.nbi")), "the installed copy was not the one that ran"


@pytest.mark.thorough
def test_the_example_of_a_users_codec(tmp_path):
    script = ROOT / "examples/own_codec.py"
    command = [script, "--qcomm", script.with_suffix(".yaml"), "--max_steps", 2]
    code, logs = fleetrun(2, command, tmp_path)
    assert code == 0 and "codec linear8 with error feedback" in logs[0], logs
