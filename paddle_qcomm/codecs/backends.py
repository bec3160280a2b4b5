"""Which kernels serve a tensor: Numba's, CUDA's, or none, which leaves it to Paddle ops."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.cpu import run_on_cpu
from ..kernels.cuda.driver import CudaKernels
from ..kernels.formats import FP32, TILE, TILE_BYTES
from ..kernels.tasks import Call, Kernels, Task
from ..paddle_compat import tensors

_last_layout: list[tuple[np.ndarray, Tensor]] = []


def kernels_for(tensor: Tensor) -> Kernels | None:
    if tensors.runs_on_numba(tensor):
        return run_on_cpu
    device = cuda_device(tensor)
    return None if device is None else _load_cuda(device)[0]


def run(call: Call, tasks: Sequence[Task], device_of: Tensor) -> None:
    kernels = kernels_for(device_of)
    assert kernels is not None
    kernels(call, tasks)


def cuda_problem(tensor: Tensor) -> str:
    """Why a GPU has no fused kernels. Empty if it has them, or if this is no GPU."""
    device = cuda_device(tensor)
    return "" if device is None else _load_cuda(device)[1]


def name_for(tensor: Tensor) -> str:
    if tensors.runs_on_numba(tensor):
        return "Numba kernels"
    return "CUDA kernels" if kernels_for(tensor) else "Paddle ops"


def cuda_device(tensor: Tensor) -> int | None:
    return tensor.place.gpu_device_id() if tensor.place.is_gpu_place() else None


def cuda_stream(device: int) -> int:
    return paddle.device.current_stream(f"gpu:{device}").stream_base.cuda_stream


def cuda_tensor(array: np.ndarray, device: int) -> Tensor:
    return paddle.to_tensor(array, place=f"gpu:{device}")


def layout_on_device() -> object:
    """What holds the latest layout's memory, for a caller whose kernels run on a second stream."""
    return list(_last_layout)


def layout_address(layout: np.ndarray | None, device_of: Tensor) -> int:
    """Where the kernels for `device_of` find a layout, until another bucket's is asked for."""
    if layout is None or device_of.place.is_cpu_place():
        return 0 if layout is None else layout.ctypes.data
    whole = layout if layout.base is None else layout.base
    if not _last_layout or _last_layout[0][0] is not whole:
        # Paddle reuses freed memory in stream order, so queued kernels still find the old one.
        _last_layout[:] = [(whole, tensors.to_device(whole, device_of))]
    return _last_layout[0][1].data_ptr() + layout.ctypes.data - whole.ctypes.data


@cache
def _load_cuda(device: int) -> tuple[Kernels | None, str]:
    if os.environ.get("QCOMM_CUDA_KERNELS") == "0":
        return None, "QCOMM_CUDA_KERNELS=0 turns them off"
    try:
        if paddle.is_compiled_with_rocm():
            raise RuntimeError("this Paddle is built for ROCm")
        kernels = CudaKernels(device, lambda: cuda_stream(device))
        _compare_with_cpu(kernels, device)
        return kernels, ""
    except ImportError as error:
        problem = f'{error}. Run `pip install ".[cuda]"` in a clone of paddle_qcomm'
    except (RuntimeError, OSError) as error:
        problem = " ".join(str(error).split())[:600]
    warnings.warn(
        f"qcomm's CUDA kernels cannot load, so it uses much slower Paddle ops: {problem}",
        stacklevel=2,
    )
    return None, problem


def _compare_with_cpu(kernels: Kernels, device: int) -> None:
    """Raises unless a small trial matches the CPU, so that no driver fault reaches a gradient."""
    values, nbytes = np.sin(np.arange(40 * TILE) ** 2).astype(np.float32), 40 * TILE_BYTES["int8"]
    payloads = []
    for kernel, put in [
        (run_on_cpu, tensors.from_numpy),
        (kernels, lambda x: cuda_tensor(x, device)),
    ]:
        source, payload = put(values), put(np.zeros(nbytes, np.uint8))
        task = Task(source.data_ptr(), FP32, 1, len(values), values.nbytes, 4, payload.data_ptr())
        kernel(Call("encode", "int8"), [task])
        payloads.append(tensors.to_host(payload))
    if not np.array_equal(payloads[0], payloads[1]):
        raise RuntimeError("in a trial, their result differed from that of the CPU kernels")
