"""Launches the kernels through the CUDA driver.

It uses ctypes, since NVIDIA's bindings have one version for each major version of CUDA, and
Paddle's and PyTorch's wheels pin different ones.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_void_p

from ..tasks import Call, Task
from .nvrtc import cubin_for, nvrtc_for
from .source import DEFAULT_VARIANT, THREADS, entry_point, launches, source_of

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class CudaKernels:
    """Queues kernels on the stream that `current_stream` names, and never waits for them."""

    def __init__(
        self, device: int, current_stream: Callable[[], int], variant: str = DEFAULT_VARIANT
    ) -> None:
        self._current_stream, self._variant = current_stream, variant
        # No function has argtypes, which would slow each call. So every handle must be a c_void_p.
        self._driver = driver = ctypes.CDLL("libcuda.so.1")
        version, handle, major, minor = (c_int() for _ in range(4))
        self._check(driver.cuInit(0))
        self._check(driver.cuDriverGetVersion(byref(version)))
        self._check(driver.cuDeviceGet(byref(handle), device))
        self._check(driver.cuDeviceGetAttribute(byref(major), _CAPABILITY_MAJOR, handle))
        self._check(driver.cuDeviceGetAttribute(byref(minor), _CAPABILITY_MINOR, handle))
        self.architecture = 10 * major.value + minor.value
        self._nvrtc = nvrtc_for(self.architecture, version.value // 1000)
        # Paddle uses CUDA's runtime, whose memory and streams belong to the primary context.
        self._context = c_void_p()
        self._check(driver.cuDevicePrimaryCtxRetain(byref(self._context), handle))
        self._modules: dict[str, c_void_p] = {}
        self._functions: dict[tuple[str, str, bool], c_void_p] = {}

    def __call__(self, call: Call, tasks: Sequence[Task]) -> None:
        driver = self._driver
        # This thread may have no current context, or that of another device.
        self._check(driver.cuCtxPushCurrent_v2(self._context))
        try:
            function = self._functions.get(call[:3]) or self._load(call)
            stream = c_void_p(self._current_stream())
            for blocks, launch in launches(call, tasks):
                # The driver copies the argument before it returns.
                arguments = byref(c_char_p(launch))
                shape = blocks, 1, 1, THREADS, 1, 1
                self._check(driver.cuLaunchKernel(function, *shape, 0, stream, arguments, None))
        finally:
            driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _load(self, call: Call) -> c_void_p:
        if call.format not in self._modules:
            module, source = c_void_p(), source_of(call.format, variant=self._variant)
            cubin = cubin_for(source, self.architecture, self._nvrtc)
            self._check(self._driver.cuModuleLoadData(byref(module), cubin))
            self._modules[call.format] = module
        function, name = c_void_p(), entry_point(call, self._variant).encode()
        module = self._modules[call.format]
        self._check(self._driver.cuModuleGetFunction(byref(function), module, name))
        self._functions[call[:3]] = function
        return function

    def _check(self, status: int) -> None:
        if status:
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"CUDA reported {name.value.decode() if name.value else status}")
