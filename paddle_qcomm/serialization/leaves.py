"""Tensors and arrays to payloads and back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..config.names import WITH_A_BUDGET
from ..paddle_compat import tensors

QUANTIZED_DTYPES = ("float32", "float16", "bfloat16")
_ADDED_TO_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_NOT_IN_PADDLE = ("uint16", "uint32", "uint64")


@dataclass(frozen=True, eq=False)
class Encoded:
    """A tensor as `unpack(data, exchange_format="raw")` returns it. `pack` takes it as it is."""

    codec: str
    dtype: str
    shape: tuple[int, ...]
    payload: np.ndarray = field(repr=False)
    """The encoded bytes as flat uint8. For the codec `none`, the tensor's own."""
    bits: float = 4.0
    """The budget, for a codec that has one."""


def encode(value: Tensor | np.ndarray, codec: FlatCodec, bits: float) -> Encoded:
    """Encodes floats that the codec makes smaller, and keeps any other values exact."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("pack would lose the mask of a masked array")
    if isinstance(value, Tensor):
        is_ready = value.is_dense() and (tensors.has_memory(value) or 0 in value.shape)
        if not is_ready:
            raise TypeError("pack takes dense tensors that hold values, not sparse or lazy ones")
        dtype, itemsize = str(value.dtype).removeprefix("paddle."), value.element_size()
    else:
        if value.dtype.kind != "V":
            value = value.astype(value.dtype.newbyteorder("="), copy=False)
        dtype, itemsize = value.dtype.name, value.itemsize
    _numpy_dtype(dtype)
    shape, count = tuple(value.shape), math.prod(value.shape)
    if dtype not in QUANTIZED_DTYPES or codec.nbytes(count) >= count * itemsize:
        return Encoded("none", dtype, shape, _bytes_of(value))
    payload = codec.encode(value if isinstance(value, Tensor) else _on_cpu(value))
    budget = bits if codec.name in WITH_A_BUDGET else Encoded.bits
    return Encoded(codec.name, dtype, shape, payload.numpy(), budget)


def to_numpy(encoded: Encoded) -> np.ndarray:
    octets = encoded.payload
    if encoded.codec != "none":
        codec, payload = get_codec(encoded.codec, bits=encoded.bits), _on_cpu(octets)
        octets = _bytes_of(codec.decode(payload, encoded.shape, encoded.dtype))
    return octets.view(_numpy_dtype(encoded.dtype)).reshape(encoded.shape)


def to_paddle(encoded: Encoded) -> Tensor:
    """Decodes to a tensor on Paddle's current device."""
    if encoded.dtype in _NOT_IN_PADDLE:
        raise TypeError(f"Paddle has no {encoded.dtype}. Unpack with exchange_format='numpy'.")
    array = to_numpy(encoded)
    if encoded.dtype.startswith("float8"):
        return paddle.to_tensor(array.astype(np.float32)).astype(encoded.dtype)
    return paddle.to_tensor(_as_paddle_reads_it(array))


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _ADDED_TO_NUMPY:
        return np.dtype(getattr(ml_dtypes, name))
    if not name.startswith(("bool", "int", "uint", "float", "complex")) or "_" in name:
        raise TypeError(f"pack takes arrays of numbers, not of {name}")
    return np.dtype(name)


def _bytes_of(value: Tensor | np.ndarray) -> np.ndarray:
    array = tensors.dense(value.detach()).numpy() if isinstance(value, Tensor) else value
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _on_cpu(array: np.ndarray) -> Tensor:
    return tensors.from_numpy(_as_paddle_reads_it(np.require(array, requirements=["C", "A", "W"])))


def _as_paddle_reads_it(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
