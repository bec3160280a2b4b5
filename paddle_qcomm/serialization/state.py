"""`pack` and `unpack`, which turn a state dict into quantized bytes and back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from paddle import Tensor

from ..codecs.catalog import get_codec
from ..config import ConfigLike, to_config
from ..config.names import MAX_GRAD, WITH_A_BUDGET, canonical_name, suggest
from ..config.rules import targets_for
from ..kernels.formats import MARKING_FORMATS
from . import container, leaves
from .leaves import Encoded

_FORMATS = ("paddle", "numpy", "raw")


def pack(state: Mapping[Any, Any], codec: ConfigLike = "int8") -> bytes:
    """Turn a state dict into bytes, with its floats quantized.

    Args:
        state: Paddle tensors, NumPy arrays and plain values, in dicts, lists and tuples.
        codec: Any form of a config. Its rules see each tensor's keys, joined with dots.

    Returns:
        A safetensors file with a version and a checksum.

    Raises:
        TypeError: For a value of another kind. The message gives its key.
        ValueError: If the config is bad.

    Example:
        >>> data = qcomm.pack(model.state_dict(), "int8")
    """
    config = to_config(codec)
    canonical_name(config.codec)  # Refuses `auto`.
    if not isinstance(state, Mapping):
        raise TypeError(
            f"pack takes a dict, such as model.state_dict(), not {type(state).__name__}"
        )
    found: list[tuple[str, Any, dict[str, Any]]] = []
    description = _describe(state, "", found)
    blobs: list[np.ndarray] = []
    targets = targets_for(config, [[path] for path, _, _ in found])
    for (path, value, entry), target in zip(found, targets):
        if not isinstance(value, Encoded):
            is_exact = target == MAX_GRAD or isinstance(value, np.generic)
            chosen = get_codec("none" if is_exact else target, bits=config.bits)
            with _naming(path):
                array = np.asarray(value) if isinstance(value, np.generic) else value
                value = leaves.encode(array, chosen, config.bits)
        entry.update(blob=len(blobs), codec=value.codec, dtype=value.dtype, shape=value.shape)
        entry.update({"bits": value.bits} if value.codec in WITH_A_BUDGET else {})
        blobs.append(value.payload)
    may_have_marks = any(entry["codec"] in MARKING_FORMATS for _, _, entry in found)
    return container.seal(description, blobs, may_have_marks)


def unpack(data: bytes, exchange_format: str = "paddle") -> dict[Any, Any]:
    """Restore what `pack` was given.

    Args:
        data: What `pack` returned.
        exchange_format: `paddle` for tensors, `numpy` for arrays, or `raw` to keep the payloads.

    Returns:
        The state dict.

    Raises:
        TypeError: If `data` is not bytes.
        ValueError: If it is truncated, altered or of a newer format.

    Example:
        >>> model.set_state_dict(qcomm.unpack(data))
    """
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise TypeError(f"unpack takes the bytes that pack returned, not {type(data).__name__}")
    form = str(exchange_format).strip().lower()
    if form not in _FORMATS:
        raise ValueError(f"unknown exchange_format {exchange_format!r}. {suggest(form, _FORMATS)}")
    description, blobs = container.unseal(bytes(data))
    return _restore(description, "", blobs, form)


def _describe(value: Any, path: str, found: list[tuple[str, Any, dict[str, Any]]]) -> Any:
    """The value as JSON. Each tensor leaves an empty entry, for `pack` to fill in."""
    if isinstance(value, (np.str_, np.bytes_)):
        value = value.item()
    if isinstance(value, (Tensor, np.ndarray, np.generic, Encoded)):
        found.append((path, value, {}))
        return {"scalar" if isinstance(value, np.generic) else "tensor": found[-1][2]}
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        pairs = [
            [_describe(key, path, found), _describe(item, _below(path, key), found)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, (list, tuple)):
        items = [_describe(item, _below(path, at), found) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(
        f"{path}: pack takes tensors, arrays, numbers, strings, bytes, None, dicts, lists and "
        f"tuples, not {type(value).__name__}"
    )


def _restore(node: Any, path: str, blobs: list[np.ndarray], form: str) -> Any:
    if isinstance(node, list):
        return [_restore(item, _below(path, at), blobs, form) for at, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "dict":
        pairs = ((_restore(key, path, blobs, form), item) for key, item in content)
        return {key: _restore(item, _below(path, key), blobs, form) for key, item in pairs}
    if kind == "tuple":
        return tuple(_restore(content, path, blobs, form))
    if kind in ("float", "bytes"):
        return float(content) if kind == "float" else bytes.fromhex(content)
    facts = content["codec"], content["dtype"], tuple(content["shape"])
    encoded = Encoded(*facts, blobs[content["blob"]], content.get("bits", Encoded.bits))
    with _naming(path):
        if kind == "scalar":
            return leaves.to_numpy(encoded)[()]
        if form == "raw" and encoded.dtype in leaves.QUANTIZED_DTYPES and encoded.payload.size:
            return encoded
        return leaves.to_paddle(encoded) if form == "paddle" else leaves.to_numpy(encoded)


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{path}: {error}") from error
