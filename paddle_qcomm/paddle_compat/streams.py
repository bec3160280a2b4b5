"""What a device's streams can be used for."""

from __future__ import annotations

import paddle

from .versions import switches_allocator_with_stream


def has_streams() -> bool:
    """Whether qcomm may ask the current device for a stream or an event.

    Paddle 2.6 has neither on an XPU. Paddle 3 has, but there the collectives share the compute
    stream, and an event would block the host.
    """
    return paddle.get_device().partition(":")[0] not in ("cpu", "xpu")


def finish_current_stream() -> None:
    """Wait on the host for all work that is queued there."""
    if has_streams():
        paddle.device.current_stream().synchronize()
    elif paddle.get_device() != "cpu":
        paddle.device.synchronize()


def why_streams_share_memory() -> str:
    """Why Paddle may hand out freed memory that another stream still uses. Empty if it does not.

    Paddle keeps a pool for each stream only in its stream-safe allocator and in CUDA's own.
    """
    if not switches_allocator_with_stream():
        return "Paddle 2.6 reuses memory across streams"
    flags = paddle.base.core.globals()
    if (strategy := flags["FLAGS_allocator_strategy"]) != "auto_growth":
        return f"FLAGS_allocator_strategy={strategy} reuses memory across streams"
    if flags["FLAGS_use_system_allocator"]:
        return "FLAGS_use_system_allocator keeps no memory pool for each stream"
    is_async = flags["FLAGS_use_cuda_malloc_async_allocator"]
    if not (flags["FLAGS_use_stream_safe_cuda_allocator"] or is_async):
        return "FLAGS_use_stream_safe_cuda_allocator is off"
    return ""
