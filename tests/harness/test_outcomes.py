"""The check at the end of `make test`, on real pytest runs of a small suite."""

import os
import subprocess
import sys

import pytest
from outcomes import VARIABLE

from harness import ROOT

SUITE = {
    "test_plain.py": "def test_passes(): pass",
    "kernels/test_gpu.py": "import pytest\ndef test_kernels(): pytest.skip('no GPU')",
    "test_whole_file.py": """
import os, pytest
if os.environ["RANKS"] != "4":
    pytest.skip("the file needs four", allow_module_level=True)
def test_in_the_file(): pass
""",
    "sync/ranks_job.py": """
import os, pytest
RANKS = os.environ["RANKS"]
on_four = pytest.mark.skipif(RANKS != "4", reason="needs four")
@on_four
def test_marked(): pass
def test_skips_inside():
    if RANKS != "4":
        pytest.skip("found out late")
@pytest.mark.parametrize("case", ["easy", pytest.param("hard", marks=on_four)])
def test_cases(case): pass
@on_four
@pytest.mark.parametrize("backend", ["numba" if RANKS == "4" else "cuda"])
def test_backends(backend): pass
@pytest.mark.parametrize("size", range(3, int(RANKS) + 1))
def test_sizes(size): pass
@pytest.mark.xfail
def test_known_to_fail(): assert False
""",
}


@pytest.fixture
def python(tmp_path):
    def run(*words, ranks=""):
        environment = {VARIABLE: str(tmp_path / "outcomes"), "RANKS": str(ranks)}
        environment.update(
            PYTHONPATH=str(ROOT / "tests/helpers"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
        )
        return subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=60,
        )

    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p outcomes\npython_files = *.py\n")
    for name, text in SUITE.items():
        (tmp_path / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tests" / name).write_text(text)
    return run


def test_a_test_must_run_in_some_launch(python):
    assert python("-m", "pytest", ranks=2).returncode == 0
    check = python("-m", "outcomes")
    assert check.returncode == 1
    assert [line.partition(" for ")[0] for line in check.stderr.splitlines()[:-1]] == [
        "tests/sync/ranks_job.py::test_backends never ran. Skipped: needs four",
        "tests/sync/ranks_job.py::test_cases[hard] never ran. Skipped: needs four",
        "tests/sync/ranks_job.py::test_marked never ran. Skipped: needs four",
        "tests/sync/ranks_job.py::test_sizes never ran. Skipped: got empty parameter set",
        "tests/sync/ranks_job.py::test_skips_inside never ran. Skipped: found out late",
        "tests/test_whole_file.py never ran. Skipped: the file needs four",
    ]
    assert python("-m", "pytest", ranks=4).returncode == 0
    assert python("-m", "outcomes").returncode == 0


def test_missing_outcomes_are_no_pass(python):
    assert "lacks the outcomes" in python("-m", "outcomes").stderr
    assert python("-m", "pytest", "tests/test_plain.py").returncode == 0
    assert "lacks the outcomes" in python("-m", "outcomes").stderr


@pytest.mark.parametrize("target", ["test", "test-all"])
def test_make_clears_the_outcomes_first_and_checks_them_last(target):
    # Not as a part of the make that may be running this test.
    environment = {"PATH": os.environ["PATH"]}
    command = ["make", "--dry-run", target]
    plan = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    (cleared,) = [at for at, line in enumerate(plan) if line.startswith("rm -rf")]
    assert cleared < min(at for at, line in enumerate(plan) if "bin/pytest" in line)
    assert plan[-1].endswith("tests/helpers/outcomes.py")
