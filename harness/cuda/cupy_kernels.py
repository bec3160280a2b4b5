"""Runs our CUDA kernels through CuPy, for the GPU test and benchmark, which need no Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from paddle_qcomm.kernels.cuda import source
from paddle_qcomm.kernels.tasks import Call, Task

_LAUNCH = np.dtype([("words", np.int64, source.LAUNCH_BYTES // 8)])


def why_no_gpu() -> str:
    try:
        import cupy

        return "" if cupy.cuda.runtime.getDeviceCount() else "there is no GPU"
    except ImportError as error:
        return f"CuPy cannot be imported: {error}"
    except RuntimeError as error:
        return f"there is no usable GPU: {error}"


class GpuBuffer:
    def __init__(self, array: np.ndarray) -> None:
        import cupy

        self.array = cupy.asarray(array)
        self.address = self.array.data.ptr

    def get(self) -> np.ndarray:
        return self.array.get()


def run_with_cupy(call: Call, tasks: Sequence[Task], variant: str = source.DEFAULT_VARIANT) -> None:
    kernel = _kernel(
        source.source_of(call.format, variant=variant), source.entry_point(call, variant)
    )
    for blocks, launch in source.launches(call, tasks):
        # CuPy passes a NumPy array of one item by value.
        kernel((blocks,), (source.THREADS,), (np.frombuffer(launch, _LAUNCH).copy(),))


@cache
def _kernel(code: str, entry_point: str) -> Any:
    return _module(code).get_function(entry_point)


@cache
def _module(code: str) -> Any:
    import cupy

    # Not RawModule, which adds -ftz=true: that flushes tiny values to zero, and changes the bits.
    image = cupy.cuda.compiler.compile_using_nvrtc(code, source.OPTIONS)
    module = cupy.cuda.function.Module()
    module.load(image[0] if isinstance(image, tuple) else image)
    return module
