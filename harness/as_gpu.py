"""Lets the test device pass for an NVIDIA GPU, whose driver is our stand-in, or for an XPU."""

import ctypes
import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import paddle

from paddle_qcomm.codecs import backends
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.sync.sharded import weight_overlap


def device_library():
    return ctypes.CDLL(f"{os.environ['CUSTOM_DEVICE_ROOT']}/testdev.so")


@contextmanager
def as_gpu(has_kernels=True):
    """Without kernels, it is the GPU of a user who lacks the extra `cuda`."""
    device = device_library()
    ctypes.CDLL("libcuda.so.1").use_streams(device.testdev_enqueue)
    stand_ins = {
        "cuda_device": lambda tensor: 0,
        "cuda_stream": lambda device: paddle.device.current_stream().stream_base.raw_stream,
        "cuda_tensor": lambda array, device: paddle.to_tensor(array),
    }
    if not has_kernels:
        stand_ins["_load_cuda"] = lambda device: (None, "no NVRTC")
    device.testdev_use_a_pool_for_each_stream(not paddle.__version__.startswith("2."))
    try:
        with patch.multiple(backends, **stand_ins):
            yield
    finally:
        device.testdev_use_a_pool_for_each_stream(False)


def host_kernels():
    """Give the device the CPU's kernels, until the result is closed. Its memory is the host's.

    They run at once and not in a stream's order, so a second stream is ruled out.
    """
    stack = ExitStack()
    stack.enter_context(patch.object(backends, "kernels_for", lambda tensor: run_on_cpu))
    stack.enter_context(
        patch.object(weight_overlap, "why_no_background", lambda *_: "host kernels")
    )
    return stack


@contextmanager
def as_xpu():
    """As under Paddle 2.6, which refuses to make a stream or an event for an XPU."""

    def refuse(*args, **kwargs):
        raise TypeError("device should be gpu, xpu, testdev")

    name = paddle.get_device().replace("testdev", "xpu")
    missing = dict.fromkeys(["Stream", "Event", "current_stream", "stream_guard"], refuse)
    with patch.object(paddle, "get_device", lambda: name), patch.multiple(paddle.device, **missing):
        yield
