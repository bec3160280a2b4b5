"""The safetensors container, with a format version and a checksum. See docs/formats.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

VERSION = 2
"""The newest format version. It may hold marked tiles, which a reader of 1 would decode wrongly."""
_KEY = "paddle_qcomm"
_BLANK = "0" * 64
_HEADER_START = 8
_NOT_OURS = "the data was not written by paddle_qcomm.pack, or its header is altered"


def seal(description: Any, blobs: Sequence[np.ndarray], may_have_marks: bool) -> bytes:
    """The container's bytes, for a JSON `description` and flat uint8 `blobs`."""
    version = VERSION if may_have_marks else 1
    # One key, since safetensors writes several in any order.
    note = json.dumps({"version": version, "sha256": _BLANK, "state": description})
    data = save({str(number): blob for number, blob in enumerate(blobs)}, {_KEY: note})
    at, view = data.index(_BLANK.encode()), memoryview(data)
    return b"".join([view[:at], _checksum(data, at).encode(), view[at + len(_BLANK) :]])


def unseal(data: bytes) -> tuple[Any, list[np.ndarray]]:
    note, end = _read_header(data)
    version, checksum = note["version"], note["sha256"]
    if version > VERSION:
        raise ValueError(
            f"the data has format version {version}, which is newer than this release of "
            f"paddle_qcomm reads (up to {VERSION}). Upgrade paddle_qcomm."
        )
    if len(data) < end:
        raise ValueError(f"the data is truncated: it has {len(data):,} of {end:,} bytes")
    if _checksum(data, data.find(checksum.encode())) != checksum:
        raise ValueError("the data is altered: it does not match its checksum")
    try:
        blobs = load(data)
        return note["state"], [blobs[str(number)] for number in range(len(blobs))]
    except (SafetensorError, KeyError):
        raise ValueError(_NOT_OURS) from None


def _read_header(data: bytes) -> tuple[dict[str, Any], int]:
    """Our note, and the size that the data should have."""
    start = _HEADER_START + int.from_bytes(data[:_HEADER_START], "little")
    if data[_HEADER_START : _HEADER_START + 1] not in (b"{", b""):
        raise ValueError(_NOT_OURS)
    if len(data) < start:
        raise ValueError(f"the data is truncated: it ends in its header, after {len(data):,} bytes")
    try:
        entries = json.loads(data[_HEADER_START:start])
        note = json.loads(entries.pop("__metadata__")[_KEY])
        end = start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        return {**note, "version": int(note["version"]), "sha256": str(note.get("sha256"))}, end
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError(_NOT_OURS) from None


def _checksum(data: bytes, at: int) -> str:
    """The SHA-256 of all the bytes, with zeros in place of the checksum itself."""
    digest, view = hashlib.sha256(), memoryview(data)
    for part in (view[:at], _BLANK.encode(), view[at + len(_BLANK) :]):
        digest.update(part)
    return digest.hexdigest()
