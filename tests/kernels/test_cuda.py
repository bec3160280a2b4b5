"""The CUDA kernels without a GPU: compiled by NVRTC, and run in a host build."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library

import pytest
from builds import TESTS, cuda_driver_folder
from kernel_checks import GOLDEN, cases, expected, non_finite_survives, results_of

from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.cuda import nvrtc
from paddle_qcomm.kernels.cuda.source import FORMATS, calls_of, entry_point, source_of
from paddle_qcomm.kernels.formats import CHANGES, MARKING_FORMATS


@pytest.mark.parametrize("name", [*FORMATS, CHANGES])
def test_nvrtc_compiles_every_kernel(name):
    with ThreadPoolExecutor(2) as pool:
        cubins = list(pool.map(nvrtc.cubin_for, [source_of(name)] * 3, [70, 80, 90]))
    assert len(set(cubins)) == 3
    for cubin in cubins:
        assert all(f".text.{entry_point(call)}\0".encode() in cubin for call in calls_of(name))


def test_the_cache_is_used_and_a_damaged_file_is_not(tmp_path, monkeypatch):
    source = 'extern "C" __global__ void kernel() {}'
    monkeypatch.setenv("QCOMM_CACHE_DIR", str(tmp_path))
    cubin = nvrtc.cubin_for(source, 80)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert nvrtc.cubin_for(source, 80) == cubin
    with pytest.raises(RuntimeError, match=r"sm_80: .*expected a declaration"):
        nvrtc.cubin_for("}", 80)
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.cubin_for(source, 80) == cubin


@pytest.mark.parametrize("case", cases())
def test_the_digests_are_those_of_the_cpu_kernels(case):
    name = cases()[case][0]
    assert results_of(run_on_cpu, *cases()[case]) == expected(case)
    assert name == "level" or non_finite_survives(run_on_cpu, name)


def test_formats_without_marks_have_the_digests_of_version_1():
    golden = json.loads(GOLDEN.with_name("kernel_digests.json").read_text())
    for case, (name, element, feedback) in cases().items():
        if name not in MARKING_FORMATS and not feedback:
            assert results_of(run_on_cpu, name, element, False, has_zeros=False) == golden[case]


@pytest.mark.parametrize(
    "selection",
    [
        ["kernels/cuda/on_stand_in.py"],
        pytest.param(
            ["codecs/test_codecs.py", "-p", "codecs_on_cuda", "-k", "not portable or kernels_and"],
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["kernels and launches", "the codec suite"],
)
def test_the_host_build(selection):
    environment = {"LD_LIBRARY_PATH": str(cuda_driver_folder())}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "--tb=short", *selection],
        cwd=TESTS,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert re.search(r"^\d\d+ passed", done.stdout, re.MULTILINE)


@pytest.mark.skipif(find_library("cuda"), reason="this machine has a CUDA driver")
def test_kernels_that_cannot_load_say_why(monkeypatch):
    with pytest.warns(UserWarning, match=r"uses much slower Paddle ops: .*(libcuda|driver)"):
        assert backends._load_cuda.__wrapped__(0)[0] is None
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(UserWarning, match=r'pip install "\.\[cuda\]"'):
        backends._load_cuda.__wrapped__(0)


@pytest.mark.parametrize("script", ["tests/kernels/test_gpu.py", "benchmarks/gpu_kernels.py"])
def test_the_gpu_scripts_need_only_numpy_and_say_why_they_skip(script):
    hide = "sys.modules.update(dict.fromkeys('paddle numba pydantic rich pytest cupy'.split()))"
    path = TESTS.parent / script
    code = f"import sys, runpy; {hide}; sys.path[0] = '{path.parent}';"
    code += f"runpy.run_path('{path}', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "CuPy cannot be imported" in done.stdout + done.stderr
