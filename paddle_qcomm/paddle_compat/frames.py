"""Finds on the call stack the Trainer or model that calls us without handing itself over."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_trainer(callback: object) -> tuple[Any, FrameType]:
    """The Trainer that is calling `callback`, and the frame that it calls from."""
    for frame in _callers(sys._getframe()):
        owner = frame.f_locals.get("self")
        handler = getattr(owner, "__dict__", {}).get("callback_handler")
        if handler is not None and callback in handler.callbacks:
            return owner, frame
    raise RuntimeError("QCommCallback works only when a Trainer calls it")


def trainer_in_train() -> Any:
    """The Trainer whose `train` method has called the caller, or None."""
    frame = sys._getframe(2)
    owner = frame.f_locals.get("self") if frame.f_code.co_name == "train" else None
    return owner if hasattr(owner, "callback_handler") else None


def is_running(frame: FrameType) -> bool:
    return any(frame in _callers(top) for top in sys._current_frames().values())


def object_of_caller() -> Any:
    """The `self` of the method, or of the method's closure, that has called the caller."""
    return sys._getframe(2).f_locals.get("self")
