"""Times the work in the current stream, by events where Paddle can compare them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from .streams import finish_current_stream

_MOST_SPANS = 1024
"""Bounds the memory in a long evaluation. A device has long passed a span that old."""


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
        self._spans: deque[tuple[Any, Any]] = deque()
        self._seconds = 0.0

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
        if len(self._spans) > _MOST_SPANS:
            self._add_oldest_span()

    def seconds(self) -> float:
        """It waits until the device has reached the end of the last span."""
        while self._spans:
            self._add_oldest_span()
        return self._seconds

    def _add_oldest_span(self) -> None:
        if self.uses_events:
            start_event, end_event = self._spans.popleft()
            end_event.synchronize()
            self._seconds += start_event.elapsed_time(end_event) / 1e3
        else:
            start, end = self._spans.popleft()
            self._seconds += end - start

    def _now(self) -> Any:
        if self.uses_events:
            return timed_event()
        if self._on_device:
            finish_current_stream()
        return time.perf_counter()
