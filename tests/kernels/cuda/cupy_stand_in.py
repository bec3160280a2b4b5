"""The part of CuPy that the GPU benchmark uses, on NumPy and the stand-in for CUDA's driver."""

import ctypes
import time
from types import SimpleNamespace

import numpy as np
from numpy import array_equal, uint8, uint32  # noqa: F401


class Array(np.ndarray):
    @property
    def data(self):
        def copy_from(source, nbytes):
            ctypes.memmove(self.ctypes.data, source.ptr, nbytes)

        return SimpleNamespace(ptr=self.ctypes.data, copy_from_device_async=copy_from)

    def get(self):
        return np.array(self)


def asarray(array):
    return np.array(array).view(Array)


def zeros(count, dtype):
    return asarray(np.zeros(count, dtype))


class Event:
    def record(self):
        self.seconds = time.process_time()

    def synchronize(self):
        pass


class Module:
    def load(self, image):
        self.source = image.decode()

    def get_function(self, name):
        assert f" {name}(const Launch launch)" in self.source
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)

        def launch(grid, block, arguments):
            (struct,) = arguments
            pointers = ctypes.byref(ctypes.c_void_p(struct.ctypes.data))
            driver.cuCtxPushCurrent_v2(context)
            assert not driver.cuLaunchKernel(
                driver[name], *grid, 1, 1, *block, 1, 1, 0, None, pointers, None
            )
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

        return launch


cuda = SimpleNamespace(
    Event=Event,
    get_elapsed_time=lambda start, end: 1e3 * (end.seconds - start.seconds),
    compiler=SimpleNamespace(compile_using_nvrtc=lambda source, options: (source.encode(), None)),
    function=SimpleNamespace(Module=Module),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1, getDeviceProperties=lambda device: {"name": b"Stand-in"}
    ),
)
