"""The codec behind each name, and codecs that users add."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import paddle
from paddle import Tensor

from ..config import names, to_config
from ..paddle_compat import tensors
from .base import Codec, FlatCodec
from .formats.adaptive import Adaptive
from .formats.cast import Cast, Fp8, ScaledFp16
from .formats.codebooks import Blockwise8Bit, FourBitCodebook, Quantile8Bit, Uniform8Bit
from .formats.rotated import Int4, Int8

_CODECS: dict[str, FlatCodec] = {
    codec.name: codec
    for codec in (
        Cast("none", "fp32"),
        Cast("fp16"),
        Cast("bf16"),
        ScaledFp16("scaled-fp16"),
        Fp8("fp8"),
        Int8("int8"),
        Int4("int4"),
        Uniform8Bit(),
        Quantile8Bit(),
        Blockwise8Bit(),
        FourBitCodebook("float4"),
        FourBitCodebook("normfloat4"),
    )
}


def get_codec(name: str, *, bits: float = 4.0) -> FlatCodec:
    """Look up a built-in or registered codec.

    Args:
        name: Such as `int8`.
        bits: The budget of `adaptive`, which the others ignore.

    Returns:
        The codec, with `encode`, `decode` and `nbytes`.

    Raises:
        ValueError: For an unknown name. The message gives the nearest.

    Example:
        >>> codec = qcomm.get_codec("int8")
        >>> restored = codec.decode(codec.encode(tensor), tensor.shape)
    """
    name = names.canonical_name(name)
    return _adaptive(bits) if name == "adaptive" else {**_CODECS, **names.USER_CODECS}[name]


@cache
def _adaptive(bits: float) -> Adaptive:
    return Adaptive(to_config({"codec": "adaptive", "bits": bits}).bits)


def register_codec(codec: Codec) -> None:
    """Make a codec's name usable wherever one is named. Call it on every rank.

    Args:
        codec: An instance of your subclass of `Codec`.

    Returns:
        Nothing.

    Raises:
        TypeError: If `codec` is no `Codec`.
        ValueError: If its name is taken, or is not a lower-case word.

    Example:
        >>> qcomm.register_codec(Linear8())
        >>> sync = qcomm.GradSync(model, "linear8")
    """
    if not isinstance(codec, Codec):
        raise TypeError(f"register_codec takes an instance of a Codec subclass, not {codec!r}")
    name = getattr(codec, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(
            f"{type(codec).__name__} needs a `name` of lower-case letters, digits, - and _, "
            f"not {name!r}"
        )
    reserved = {*names.BUILT_IN, *names.ALIASES, *names.NOT_CODECS}
    reserved.update(names.OFF_WORDS, names.ON_WORDS)
    earlier = names.USER_CODECS.get(name)
    # The same class may come again, as when a notebook's cell is run twice.
    if name in reserved or (earlier and earlier.origin != type(codec).__qualname__):
        raise ValueError(f"the codec name {name!r} is taken")
    names.USER_CODECS[name] = _Registered(codec)


class _Registered(FlatCodec):
    """Gives a user's codec flat fp32 values only, and checks what it returns."""

    def __init__(self, codec: Codec) -> None:
        self.name, self.aligns_rows = codec.name, codec.aligns_rows
        self.origin = type(codec).__qualname__
        self._codec = codec

    def nbytes(self, count: int) -> int:
        return int(self._codec.nbytes(count)) if count else 0

    def encode_portable(self, values: Tensor) -> Tensor:
        payload = self._codec.encode(values.clone())
        return self._checked("encode", payload, paddle.uint8, self.nbytes(values.shape[0]))

    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        # A copy starts its own memory, without which Tensor.view() reads the wrong bytes.
        values = self._codec.decode(tensors.copy_of(payload), [count], "float32")
        return self._checked("decode", values, paddle.float32, count)

    def has_kernels(self, tensor: Tensor) -> bool:
        return False

    def _checked(self, method: str, result: Any, dtype: Any, count: int) -> Tensor:
        if not isinstance(result, Tensor):
            found = type(result).__name__
        elif result.dtype != dtype or tensors.count_of(result) != count:
            found = f"{tensors.count_of(result)} of {result.dtype}"
        else:
            return tensors.dense(result).reshape([count])
        raise ValueError(
            f"{self.origin}.{method} must return a tensor with {count} values of {dtype} here, "
            f"not {found}"
        )
