"""Host memory for payloads, used again so that a steady step asks the system for none.

The chunks of a fast link outgrow it. A pool that held them too saved no time.
"""

from __future__ import annotations

import sys
import threading

import numpy as np

_SIZES = range(1 << 16, (1 << 22) + 1)
_MOST_BYTES = 16 << 20
_kept: list[np.ndarray] = []
_lock = threading.Lock()


def recycled_bytes(count: int) -> np.ndarray:
    """Uninitialized bytes, which are the caller's while it keeps a view or a tensor of them."""
    if count not in _SIZES:
        return np.empty(count, np.uint8)
    size = 1 << (count - 1).bit_length()
    with _lock:
        for at in range(len(_kept)):
            # Every view refers to its base. A free one has only this list and this call.
            if len(_kept[at]) == size and sys.getrefcount(_kept[at]) == 2:
                _kept.append(_kept.pop(at))
                break
        else:
            _kept.append(np.empty(size, np.uint8))
            while sum(map(len, _kept)) > _MOST_BYTES:
                del _kept[0]
        return _kept[-1][:count]
