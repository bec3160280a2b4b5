"""How much memory the current device has, and how much of it the job has used."""

from __future__ import annotations

import paddle
from paddle.base import core

_DRIVERS_SHARE = 1 / 32
"""The share that its driver and CCL are taken to hold of a device that tells only its total."""


def capacity() -> int | None:
    """The bytes that Paddle's allocator can get in all. None if the device does not tell.

    On a GPU and an XPU, that leaves out the driver, the communicators and other processes.
    """
    kind, number = _current_device()
    if kind == "gpu":
        return core.gpu_memory_available() + _reserved(number)
    if kind == "xpu" and hasattr(core, "get_xpu_device_total_memory"):
        free = core.get_xpu_device_total_memory(number) - core.get_xpu_device_used_memory(number)
        return free + _reserved(number)
    if kind in ("cpu", "xpu") or not hasattr(core, "get_device_properties"):
        return None
    # A plugin that does not fill in the properties leaves the total at 0.
    total = core.get_device_properties(kind, number).total_memory
    return int(total * (1 - _DRIVERS_SHARE)) or None


def spare_bytes() -> int | None:
    """The bytes that were still free when the job's tensors took the most.

    What the allocator only caches counts as free, since it gives that up before it fails.
    """
    if (total := capacity()) is None:
        return None
    return max(0, total - core.device_memory_stat_peak_value("Allocated", _current_device()[1]))


def _reserved(number: int) -> int:
    return core.device_memory_stat_current_value("Reserved", number)


def _current_device() -> tuple[str, int]:
    kind, _, number = paddle.get_device().partition(":")
    return kind, int(number or 0)
