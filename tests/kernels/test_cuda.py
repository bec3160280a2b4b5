"""The CUDA kernels without a GPU: compiled by NVRTC, and run in a host build."""

import json
import os
import re
import subprocess
import sys
from ctypes.util import find_library
from types import SimpleNamespace

import pytest

from harness import ROOT
from harness.builds import cuda_driver_folder
from harness.cuda.kernel_checks import FORMATS as CHECKED_FORMATS
from harness.cuda.kernel_checks import GOLDEN, cases, differences, results_of
from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.cuda import nvrtc
from paddle_qcomm.kernels.cuda.source import (
    FORMATS,
    calls_of,
    entry_point,
    launches,
    source_of,
    variants_of,
)
from paddle_qcomm.kernels.formats import CHANGES, MARKING_FORMATS
from paddle_qcomm.kernels.tasks import Call, Task

ARCHITECTURES = 70, 80, 90, 100, 103, 120


def builds():
    """By default: what the host build needs anyway, a small format everywhere, and a few more."""
    usual = {("int8", "general", 70), ("int8", "general", 120), ("int4", "fast6", 100)}
    for name in (*FORMATS, CHANGES):
        for variant in variants_of(name):
            for architecture in ARCHITECTURES:
                build = name, variant, architecture
                is_usual = name == CHANGES or build[1:] == ("general", 80) or build in usual
                if is_usual or name in ("int8", "int4") or architecture in (70, 90, 120):
                    yield pytest.param(*build, marks=() if is_usual else pytest.mark.thorough)


@pytest.mark.parametrize(("name", "variant", "architecture"), list(builds()))
def test_nvrtc_compiles_every_kernel(name, variant, architecture):
    cubin = nvrtc.cubin_for(source_of(name, variant=variant), architecture)
    assert architecture in cubin[48:50]  # The ELF flags. From sm_100 on, their second byte has it.
    for call in calls_of(name):
        assert f".text.{entry_point(call, variant)}\0".encode() in cubin


def test_only_a_variant_has_the_fast_paths():
    assert "fast::" in source_of("int8", variant="fast")
    assert "fast::" not in source_of("int8", variant="general") + source_of("fp8", variant="fast")
    with pytest.raises(ValueError, match="general, fast, fast6, not 'fastest'"):
        source_of("int8", variant="fastest")


def test_a_launch_has_a_block_for_every_32_tiles_of_each_task():
    shapes = [(1, 1), (1, 4096), (1, 4097), (33, 128), (16, 129), (17, 129)]
    tasks = [Task(0, 0, rows, width, 0, 0, 0) for rows, width in shapes]
    assert [blocks for task in tasks for blocks, _ in launches(Call("encode", "int8"), [task])] == [
        1,
        1,
        2,
        2,
        1,
        2,
    ]


def install(monkeypatch, *versions):
    """Each with the architectures of the real library, less those that no test here asks for."""
    known = {
        (12, 6): [50, 70, 90],
        (12, 8): [50, 70, 90, 100, 120],
        (13, 0): [75, 90, 100, 103, 120],
    }
    found = [SimpleNamespace(version=version, architectures=known[version]) for version in versions]
    monkeypatch.setattr(nvrtc, "_installed", lambda: found)


def test_the_first_nvrtc_that_knows_the_gpu_is_chosen(monkeypatch):
    install(monkeypatch, (12, 8), (13, 0))
    assert [nvrtc.nvrtc_for(sm, 13).version[0] for sm in (70, 100, 103)] == [12, 12, 13]


@pytest.mark.parametrize(
    ("versions", "architecture", "driver", "message"),
    [
        ([(12, 6)], 100, 12, "sm_100: NVRTC 12.6 is too old for it. .* nvidia-cuda-nvrtc-cu12`"),
        ([(12, 8)], 103, 13, "sm_103: NVRTC 12.8 is too old for it. .* nvidia-cuda-nvrtc`"),
        ([(13, 0)], 70, 13, "NVRTC 13.0 starts at sm_75. .* nvidia-cuda-nvrtc-cu12`"),
        ([(13, 0)], 90, 12, "NVRTC 13.0 is too new for a driver for CUDA 12. .*-cu12`"),
        ([(12, 8)], 90, 11, "the driver is for CUDA 11, and qcomm needs CUDA 12"),
    ],
)
def test_an_unfit_nvrtc_says_what_to_install(monkeypatch, versions, architecture, driver, message):
    install(monkeypatch, *versions)
    with pytest.raises(RuntimeError, match=message):
        nvrtc.nvrtc_for(architecture, driver)


def test_the_cache_is_used_and_a_damaged_file_is_not(tmp_path, monkeypatch):
    source = 'extern "C" __global__ void kernel() {}'
    monkeypatch.setenv("QCOMM_CACHE_DIR", str(tmp_path))
    cubin = nvrtc.cubin_for(source, 80)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert nvrtc.cubin_for(source, 80) == cubin
    with pytest.raises(RuntimeError, match=r"sm_80: .*expected a declaration"):
        nvrtc.cubin_for("}", 80)
    monkeypatch.delattr(nvrtc.Nvrtc, "compile")
    assert nvrtc.cubin_for(source, 80) == cubin


@pytest.mark.parametrize("name", CHECKED_FORMATS)
def test_the_digests_are_those_of_the_cpu_kernels(name):
    assert not differences(run_on_cpu, name)


def test_formats_without_marks_have_the_digests_of_version_1():
    golden = json.loads(GOLDEN.with_name("kernel_digests.json").read_text())
    for case, (name, element, feedback) in cases().items():
        if name not in MARKING_FORMATS and not feedback:
            assert results_of(run_on_cpu, name, element, False, has_zeros=False) == golden[case]


@pytest.mark.parametrize(
    "selection",
    [
        ["kernels/cuda/on_stand_in.py", "-m", "not thorough"],
        pytest.param(["kernels/cuda/on_stand_in.py", "-m", "thorough"], marks=pytest.mark.thorough),
        pytest.param(
            ["codecs/test_codecs.py", "-p", "codecs_on_cuda", "-k", "not portable or kernels_and"],
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["kernels and launches", "the GPU benchmark", "the codec suite"],
)
def test_the_host_build(selection):
    environment = {"LD_LIBRARY_PATH": str(cuda_driver_folder())}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "--tb=short", *selection],
        cwd=ROOT / "tests",
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert re.search(r"^\d+ passed", done.stdout, re.MULTILINE)


@pytest.mark.skipif(find_library("cuda"), reason="this machine has a CUDA driver")
def test_kernels_that_cannot_load_say_why():
    with pytest.warns(UserWarning, match=r"uses much slower Paddle ops: .*(libcuda|driver)"):
        assert backends._load_cuda.__wrapped__(0)[0] is None


@pytest.mark.parametrize("script", ["tests/kernels/test_gpu.py", "benchmarks/speed/gpu_kernels.py"])
def test_the_gpu_scripts_need_only_numpy_and_say_why_they_skip(script):
    hide = "sys.modules.update(dict.fromkeys('paddle numba pydantic rich pytest cupy'.split()))"
    path = ROOT / script
    code = f"import sys, runpy; {hide}; sys.path[0] = '{path.parent}';"
    code += f"runpy.run_path('{path}', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "CuPy cannot be imported" in done.stdout + done.stderr
