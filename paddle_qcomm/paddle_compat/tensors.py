"""Tensor helpers that step around Paddle's traps."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..kernels import arrays, formats
from .recycling import recycled_bytes
from .versions import can_compute_on_views, can_widen_views

ELEMENTS = {
    paddle.float32: formats.FP32,
    paddle.float16: formats.FP16,
    paddle.bfloat16: formats.BF16,
}
"""The dtypes that codecs take, and their names in the kernels."""

# Paddle reads a uint16 array as bf16.
_IN_NUMPY = {paddle.uint8: "u1", paddle.float32: "f4", paddle.float16: "f2", paddle.bfloat16: "u2"}
_IN_NUMPY[paddle.int32] = "i4"
_CPU = paddle.CPUPlace()
_VIEWS = "FLAGS_use_stride_kernel"
_CONSTANTS: dict[Hashable, Tensor] = {}


def runs_on_numba(tensor: Tensor) -> bool:
    return tensor.place.is_cpu_place()


def count_of(tensor: Tensor) -> int:
    # Tensor.numel() would return a tensor.
    return math.prod(tensor.shape)


def nbytes_of(tensor: Tensor) -> int:
    return count_of(tensor) * tensor.element_size()


def size_of(dtype: Any) -> int:
    """The bytes of one value in one of the `ELEMENTS`."""
    return 4 if dtype == paddle.float32 else 2


def has_memory(tensor: Tensor) -> bool:
    return bool(tensor._is_initialized())


def keep_gradient(parameter: Tensor) -> None:
    """Make the next backward pass add to the gradient. Paddle takes one that it has zeroed for
    empty until a pass reaches it, and would overwrite the average that we have stored there."""
    parameter._unset_fake_empty()


def narrow(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A view along the first axis, whether or not Paddle's views are on."""
    view = _blank()
    view.get_tensor()._share_data_with(tensor.get_tensor()._slice(start, stop))
    return view


def alias(tensor: Tensor) -> Tensor:
    """A view of the whole, which keeps the memory when Paddle takes it from the tensor."""
    view = _blank()
    view.get_tensor()._share_data_with(tensor.get_tensor())
    return view


def flat(tensor: Tensor) -> Tensor:
    """The values along one axis. A reshape that changes nothing would take as long as any other."""
    return tensor if tensor.ndim == 1 else tensor.reshape([-1])


def _blank() -> Tensor:
    """A new tensor without memory. In Paddle 3.3.1 the constructor leaks a list at each call, and
    with it `Tensor._slice` and `paddle.to_tensor`."""
    return paddle._C_ops.empty([0], paddle.uint8, _CPU)


def cut(buffer: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Views that follow each other from the buffer's start."""
    return [narrow(buffer, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


def moved_to(tensor: Tensor, place: Any) -> Tensor:
    return tensor._copy_to(place, True)


def cpu_as_default() -> AbstractContextManager[None]:
    return paddle.base.framework._dygraph_place_guard(paddle.CPUPlace())


def empty(count: int, dtype: Any, device_of: Tensor) -> Tensor:
    if count and device_of.place.is_cpu_place() and dtype in _IN_NUMPY:
        # Paddle maps fresh pages for each large tensor, and touching those takes longer than
        # our kernels do.
        element = np.dtype(_IN_NUMPY[dtype])
        return from_numpy(recycled_bytes(count * element.itemsize).view(element))
    # paddle.empty would use the default device, which need not be the tensor's.
    return paddle._C_ops.empty([count], dtype, device_of.place)


def from_numpy(array: np.ndarray) -> Tensor:
    """A CPU tensor that shares the array's memory and keeps it alive."""
    tensor = _blank()
    tensor.get_tensor().set(array, _CPU, True)
    return tensor


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A flat, writable view of a contiguous CPU tensor, which the caller must keep alive."""
    memory = (ctypes.c_char * nbytes_of(tensor)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), _IN_NUMPY[tensor.dtype])


def to_host(tensor: Tensor) -> np.ndarray:
    _finish_gpu_stream(tensor.place)
    return tensor.numpy()


def on_host(tensor: Tensor) -> Tensor:
    """A copy in the host's memory."""
    is_there = tensor.place.is_cpu_place()
    return tensor.detach().clone() if is_there else moved_to(tensor, paddle.CPUPlace())


def to_device(array: np.ndarray, device_of: Tensor | None = None) -> Tensor:
    """A copy where `device_of` is, or else on the current device."""
    place = paddle.framework._current_expected_place() if device_of is None else device_of.place
    _finish_gpu_stream(place)
    return moved_to(from_numpy(array), place)


def _finish_gpu_stream(place: Any) -> None:
    # On a GPU, Paddle's copies to and from NumPy are ordered with its default stream only.
    if isinstance(place, paddle.CUDAPlace) or getattr(place, "is_gpu_place", lambda: False)():
        paddle.device.current_stream().synchronize()


def constant(key: Hashable, make: Callable[[], Any], device_of: Tensor) -> Tensor:
    """The fp32 values that `make` returns, copied to each device once."""
    slot = key, str(device_of.place)
    if slot not in _CONSTANTS:
        _CONSTANTS[slot] = to_device(np.asarray(make(), np.float32), device_of)
    return _CONSTANTS[slot]


def scalar(value: float, device_of: Tensor) -> Tensor:
    """A cached int32 or fp32 tensor of one value. Most ops would fill a new one for a number."""
    slot = type(value).__name__, value, str(device_of.place)
    if slot not in _CONSTANTS:
        dtype = np.int32 if isinstance(value, int) else np.float32
        _CONSTANTS[slot] = to_device(np.array([value], dtype), device_of)
    return _CONSTANTS[slot]


def largest_magnitudes(rows: Tensor) -> Tensor:
    """Each row's largest magnitude, as a column."""
    # Paddle's public norm takes two ops and a large temporary.
    return paddle._C_ops.p_norm(rows, math.inf, 1, 0.0, True, False)


def all_finite(tensor: Tensor) -> bool | Tensor:
    """Whether all values are finite: a bool on the CPU, and a tensor on a device, to not wait."""
    if not runs_on_numba(tensor) or tensor.dtype not in ELEMENTS:
        # One pass, and no temporary. Only values near the largest float could overflow the sum.
        return tensor.sum(dtype="float32") * 0.0 < 1
    if tensor.dtype == paddle.float32:
        peak = np.empty(1, np.float32)
        arrays.block_peaks(as_numpy(tensor), count_of(tensor), peak)
        return math.isfinite(peak[0])
    infinity = 0x7C00 if tensor.dtype == paddle.float16 else 0x7F80
    return arrays.all_finite_16(as_numpy(tensor).view(np.uint16), infinity)


def zeros(count: int, dtype: Any, device_of: Tensor) -> Tensor:
    if count and device_of.place.is_cpu_place() and dtype in _IN_NUMPY:
        return from_numpy(np.full(count, 0, _IN_NUMPY[dtype]))
    return paddle._C_ops.full([count], 0, dtype, device_of.place)


def filled(count: int, value: float, device_of: Tensor) -> Tensor:
    """An fp32 tensor of `count` times one value."""
    return paddle._C_ops.full([count], value, paddle.float32, device_of.place)


def one_int32(number: int) -> Tensor:
    """A tensor of one int32 on the default device, without the slow checks of paddle.full."""
    return paddle._C_ops.full([1], number, paddle.int32, paddle.framework._current_expected_place())


def cast(values: Tensor, dtype: Any) -> Tensor:
    """The values as `dtype`, with no copy if they have it already. 16 bits go through fp32."""
    if values.dtype == dtype:
        return values
    is_direct = paddle.float32 in (values.dtype, dtype)
    return (values if is_direct else values.astype("float32")).astype(dtype)


def cast_within(values: Tensor, dtype: Any, ceiling: float) -> Tensor:
    """fp32 values as `dtype`. In fp16, magnitudes below `ceiling` stay finite."""
    if dtype == paddle.float16 and ceiling:
        clamped = values.clip(-formats.FP16_LARGEST, formats.FP16_LARGEST)
        values = paddle.where(values.abs() < min(ceiling, formats.BF16_LARGEST), clamped, values)
    return cast(values, dtype)


def copy_into(target: Tensor, source: Tensor) -> None:
    """Copy bytes into a slice, in stream order."""
    target.copy_(source, False)


def padded(values: Tensor, count: int) -> Tensor:
    """A flat tensor, with zeros added to make `count` values."""
    missing = count - values.shape[0]
    return paddle.concat([values, zeros(missing, values.dtype, values)]) if missing else values


def with_zeros_between(parts: Sequence[Tensor], starts: Sequence[int], count: int) -> list[Tensor]:
    """What to concatenate for `count` values, in which each flat part lies at its start."""
    ends = [start + part.shape[0] for start, part in zip(starts, parts)]
    gaps = [start - end for end, start in zip([0, *ends], [*starts, count])]
    if not any(gaps):
        return list(parts)
    filler, filled = zeros(max(gaps), parts[0].dtype, parts[0]), []
    for number, gap in enumerate(gaps):
        filled += [narrow(filler, 0, gap)] if gap else []
        filled += parts[number : number + 1]
    return filled


def dense(tensor: Tensor) -> Tensor:
    """The tensor if it is contiguous, else a contiguous copy."""
    if tensor.is_contiguous():
        return tensor
    # contiguous() works in place, and would cut the caller's view loose from its base.
    return tensor.transpose(list(range(tensor.ndim))).contiguous()


@contextmanager
def dense_in_place(tensor: Tensor) -> Iterator[Tensor]:
    """A contiguous form of the tensor, whose changes reach the tensor."""
    work = dense(tensor)
    yield work
    if work is not tensor:
        paddle.assign(work, tensor)


def reinterpret(tensor: Tensor, dtype: Any) -> Tensor:
    """A copy of the same bytes as another dtype."""
    # view() miscomputes the offset of a slice, so it gets a tensor that has none.
    if tensor.dtype != paddle.uint8 or dtype == paddle.int8:
        return _view(copy_of(tensor), dtype)
    # A view as a wider dtype crashes Paddle 2.6, so the bytes go into a view of the result.
    size = np.dtype(_IN_NUMPY[dtype]).itemsize
    result = empty(count_of(tensor) // size, dtype, tensor)
    copy_into(_view(result, paddle.uint8), dense(tensor).reshape([-1]))
    return result.reshape([*tensor.shape[:-1], tensor.shape[-1] // size])


def viewed_as(tensor: Tensor, dtype: Any) -> Tensor:
    """`reinterpret` for a contiguous tensor, without the copy where Paddle allows it."""
    widens = tensor.dtype == paddle.uint8 and dtype != paddle.int8
    if tensor._offset() or (widens and not can_widen_views()):
        return reinterpret(tensor, dtype)
    return _view(tensor, dtype)


def _view(tensor: Tensor, dtype: Any) -> Tensor:
    with nullcontext() if has_views() else _views(True):
        return paddle._C_ops.view_dtype(tensor, dtype)  # Tensor.view takes over twice as long.


def copy_of(tensor: Tensor) -> Tensor:
    """A contiguous copy that starts its own memory. XPU has no clone() for bytes."""
    copy = empty(count_of(tensor), tensor.dtype, tensor)
    copy_into(copy, dense(tensor).reshape([-1]))
    return copy.reshape(tensor.shape)


@cache
def _flags() -> Any:
    """Paddle's table of flags, which always gives their present values."""
    return paddle.base.core.globals()


def has_views() -> bool:
    return bool(_flags()[_VIEWS])  # get_flags takes ten times as long.


@contextmanager
def _views(are_on: bool) -> Iterator[None]:
    if has_views() == are_on:
        yield
        return
    paddle.set_flags({_VIEWS: are_on})
    try:
        yield
    finally:
        paddle.set_flags({_VIEWS: not are_on})


def plain_ops() -> AbstractContextManager[None]:
    """Turn off autograd, and auto-cast, which would run a codec's arithmetic in 16 bits.

    Turn on views where they work, since launch scripts for XPUs and NPUs may turn them off.
    """
    return _PlainOps()


@contextmanager
def with_plain_ops() -> Iterator[None]:
    """`plain_ops` as a decorator."""
    with _PlainOps():
        yield


class _PlainOps:
    """Changes only what is not yet so, as every sum enters it."""

    def __enter__(self) -> None:
        self._had_gradients, self._undo = paddle.is_grad_enabled(), None
        casting = paddle.base.framework._dygraph_tracer()._amp_level != paddle.base.core.AmpLevel.O0
        if casting or has_views() != can_compute_on_views():
            self._undo = ExitStack()
            self._undo.enter_context(_views(can_compute_on_views()))
            if casting:
                self._undo.enter_context(paddle.amp.auto_cast(enable=False))
        if self._had_gradients:
            paddle.set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        if self._had_gradients:
            paddle.set_grad_enabled(True)
        if self._undo:
            self._undo.close()
