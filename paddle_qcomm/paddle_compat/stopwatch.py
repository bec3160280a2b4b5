"""Times the work in the current stream, by events where Paddle can compare them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from .streams import finish_current_stream


def has_timed_events() -> bool:
    """Paddle 2.6's events all give 0 ms, and a custom device's give nothing."""
    is_gpu = paddle.get_device().startswith("gpu")
    return is_gpu and hasattr(paddle.base.core.CUDAEvent, "elapsed_time")


def timed_event() -> Any:
    event = paddle.device.Event(enable_timing=True)
    event.record()
    return event


class Stopwatch:
    """Adds up spans. On a device without timed events, it waits for the stream around each."""

    def __init__(self, on_device: bool) -> None:
        self._on_device, self._is_running = on_device, False
        self.uses_events = on_device and has_timed_events()
        self._spans: list[tuple[Any, Any]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._is_running:
            yield
            return
        start, self._is_running = self._now(), True
        try:
            yield
        finally:
            self._is_running = False
        self._spans.append((start, self._now()))

    def seconds(self) -> float:
        """It waits until the device has reached the end of the last span."""
        if not self.uses_events:
            return sum(end - start for start, end in self._spans)
        milliseconds = 0.0
        for start_event, end_event in self._spans:
            end_event.synchronize()
            milliseconds += start_event.elapsed_time(end_event)
        return milliseconds / 1e3

    def _now(self) -> Any:
        if self.uses_events:
            return timed_event()
        if self._on_device:
            finish_current_stream()
        return time.perf_counter()
