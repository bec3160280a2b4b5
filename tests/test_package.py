import ast
import json
import os
import shutil
import subprocess
import sys

import pytest
from launch import ROOT, fleetrun

PACKAGE = ROOT / "paddle_qcomm"
LAYERS = [
    {"_version", "_requirements", "config", "config_text", "registry", "rules", "versions"},
    {"kernels"},
    {"codecs"},
    {"exchange"},
    {"collectives"},
    {"sync"},
    {"trainer"},
    {"paddlenlp", "paddleformers"},
    {"cli", "__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def python(code, *options, **environment):
    command = [sys.executable, *options, "-c", code]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


@pytest.mark.parametrize("file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: file.stem)
def test_imports_point_downward(file):
    place = file.relative_to(PACKAGE).with_suffix("").parts
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(place):
            for name in [node.module] if node.module else [alias.name for alias in node.names]:
                assert LEVEL[name.split(".")[0]] <= LEVEL[place[0]], name
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            assert not node.module.startswith("paddle_qcomm")
            package = node.module.split(".")[0]
            assert package not in ("paddlenlp", "paddleformers") or place == (package,)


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


@pytest.mark.thorough
def test_the_demo_prints_its_table():
    command = [sys.executable, ROOT / "examples/demo.py", "--steps", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Numba kernels" in done.stdout and "int8 / stock" in done.stdout
