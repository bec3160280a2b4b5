"""Run by test_cuda.py, in a process whose CUDA driver is our stand-in."""

import ctypes
import threading

import changes_checks
import numpy as np
import paddle
import pytest
from kernel_checks import FORMATS, cases, expected, non_finite_survives, results_of

from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.cuda.driver import CudaKernels

KERNELS = CudaKernels(0, lambda: 0)


@pytest.mark.parametrize("case", cases())
def test_the_same_bits_as_the_cpu_kernels(case):
    assert results_of(KERNELS, *cases()[case]) == expected(case)


@pytest.mark.parametrize("name", changes_checks.ELEMENTS)
def test_the_changes_of_weights(name):
    found = changes_checks.results_of(KERNELS, changes_checks.ELEMENTS[name])
    assert found == changes_checks.expected(name)


@pytest.mark.parametrize("name", FORMATS)
def test_cpu_kernels_decode_the_payloads(name):
    case = f"{name} of fp32"
    assert results_of(KERNELS, *cases()[case], decoder=run_on_cpu) == expected(case)


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"level"}))
def test_non_finite_values(name):
    assert non_finite_survives(KERNELS, name)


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
