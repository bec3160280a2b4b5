"""Run by test_cuda.py, in a process whose CUDA driver is our stand-in."""

import ctypes
import re
import runpy
import sys
import threading

import cupy_stand_in
import numpy as np
import paddle
import pytest

from harness import ROOT
from harness.cuda import changes_checks, cupy_kernels
from harness.cuda.kernel_checks import (
    FORMATS,
    HostBuffer,
    cases,
    differences,
    expected,
    noise,
    non_finite_survives,
    results_of,
)
from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.cuda import driver, nvrtc
from paddle_qcomm.kernels.cuda.driver import CudaKernels
from paddle_qcomm.kernels.cuda.source import FAST_FORMATS, calls_of
from paddle_qcomm.kernels.formats import BF16, FP16, FP32
from paddle_qcomm.kernels.tasks import Call, Task

KERNELS = CudaKernels(0, lambda: 0)


@pytest.fixture
def fast(monkeypatch):
    """The stand-in ignores machine code, and test_cuda.py compiles the variants."""
    monkeypatch.setattr(driver, "cubin_for", lambda *_: b"\x7fELF")
    return CudaKernels(0, lambda: 0, "fast")


@pytest.fixture
def benchmark(monkeypatch):
    """Runs it as a program, in this process."""
    monkeypatch.setitem(sys.modules, "cupy", cupy_stand_in)
    options = "--codecs int4 --mib 0.0625 --repeats 1 --launches 1"
    monkeypatch.setattr(sys, "argv", ["gpu_kernels.py", *options.split()])
    return lambda: runpy.run_path(
        str(ROOT / "benchmarks/speed/gpu_kernels.py"), run_name="__main__"
    )


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_bits_as_the_cpu_kernels(name):
    assert not differences(KERNELS, name)


@pytest.mark.parametrize("name", FAST_FORMATS)
def test_the_fast_paths_give_the_same_bits(fast, name):
    """Here `fast6` is the same code, since a host has no bound on registers."""
    assert not differences(fast, name)


@pytest.mark.parametrize("steps", [(128, 1), (1, 32)], ids=["contiguous", "transposed"])
@pytest.mark.parametrize("element", [FP32, BF16, FP16])
def test_the_fast_paths_take_whole_tiles_of_fp32_and_bf16(fast, element, steps):
    left = ctypes.c_longlong.in_dll(ctypes.CDLL("libcuda.so.1"), "threads_past_fast_paths")
    values = np.resize(noise(8, 0, element), 32 * 128)
    buffers = [HostBuffer(values), *(HostBuffer(np.zeros(32 * 132, np.uint8)) for _ in range(3))]
    tensor, payload, residual, out = (buffer.address for buffer in buffers)
    window = tensor, element, 32, 128, *(step * values.itemsize for step in steps)
    for call in calls_of("int8"):
        left.value = 0
        fast(call, [Task(*window, payload, 0, residual, out)])
        assert left.value == (256 if element == FP16 and call.kernel != "merge" else 0), call


@pytest.mark.thorough
def test_the_benchmark_checks_and_times_every_variant(benchmark, capsys):
    benchmark()
    printed = capsys.readouterr().out
    for variant in ("general", "fast", "fast6"):
        assert f"int4 {variant}: the CPU's bits" in printed
        assert (
            len(re.findall(rf"^int4 .* {variant} (?: *\d+%[ !]){{6}}", printed, re.MULTILINE)) == 5
        )
        assert re.search(rf"^{variant}: \d+ of 24 targets met", printed, re.MULTILINE)
    assert len(re.findall(r"^changes .*(?: *\d+%[ !]){4}", printed, re.MULTILINE)) == 3


@pytest.mark.thorough
def test_the_benchmark_fails_on_wrong_bits(benchmark, monkeypatch):
    def lazy(call, tasks, variant="general"):
        if call.kernel != "decode" or (call.format, variant) == ("int4", "general"):
            run_on_cpu(call, tasks)

    monkeypatch.setattr(cupy_kernels, "run_with_cupy", lazy)
    with pytest.raises(SystemExit) as failure:
        benchmark()
    for part in (
        "int4 fast: int4 of bf16",
        "int4 fast6: bf16 head",
        "changes: 16 bits",
        "changes: 2%",
    ):
        assert part in str(failure.value)
    assert "general" not in str(failure.value)


@pytest.mark.parametrize("name", changes_checks.ELEMENTS)
def test_the_changes_of_weights(name):
    found = changes_checks.results_of(KERNELS, changes_checks.ELEMENTS[name])
    assert found == changes_checks.expected(name)


@pytest.mark.parametrize("name", FORMATS)
def test_cpu_kernels_decode_the_payloads(name):
    case = f"{name} of fp32"
    assert results_of(KERNELS, *cases()[case], decoder=run_on_cpu) == expected(case)


def test_each_launch_takes_the_current_stream_also_on_a_new_thread():
    last_stream = ctypes.CDLL("libcuda.so.1").stream_of_last_launch
    last_stream.restype, streams = ctypes.c_longlong, [0x7F12_3456_7890]
    kernels = CudaKernels(0, lambda: streams[-1])
    for _ in range(2):
        streams.append(streams[-1] + 16)
        thread = threading.Thread(target=non_finite_survives, args=(kernels, "int8"))
        thread.start()
        thread.join()
        assert last_stream() == streams[-1]


def test_kernels_that_fail_their_trial_are_not_used(monkeypatch):
    monkeypatch.setattr(backends, "cuda_stream", lambda device: 0)
    monkeypatch.setattr(backends, "cuda_tensor", lambda array, device: paddle.to_tensor(array))
    assert backends._load_cuda.__wrapped__(0)[1] == ""
    monkeypatch.setattr(
        backends, "cuda_tensor", lambda array, _: paddle.to_tensor(np.flip(array).copy())
    )
    with pytest.warns(UserWarning, match="differed from that of the CPU kernels"):
        assert backends._load_cuda.__wrapped__(0)[0] is None


def test_a_missing_nvrtc_names_the_extra(monkeypatch):
    monkeypatch.setattr(nvrtc, "_installed", list)
    with pytest.warns(
        UserWarning, match=r'NVRTC 12 or 13 is not installed.*pip install "\.\[cuda\]"'
    ):
        assert backends._load_cuda.__wrapped__(0)[0] is None


def test_an_error_of_the_driver_is_named_and_leaves_no_context_behind():
    with pytest.raises(RuntimeError, match="CUDA reported CUDA_ERROR_NOT_FOUND"):
        KERNELS(Call("merge", "residual"), [])
    assert ctypes.CDLL("libcuda.so.1").cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
