"""Replaces an attribute until a block ends, in whatever way it ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from ..paddle_compat.versions import require


@contextmanager
def swapped(owner: object, name: str, replacement: object) -> Iterator[None]:
    require(owner, name)
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function like the attribute, which calls `wrapper(stock, *args, **kwargs)`."""
    require(owner, name)
    stock = getattr(owner, name)
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return swapped(owner, name, around(owner, name, wrapper))


class SharedHook:
    """Stays installed while it has a listener. Their blocks may end in any order."""

    def __init__(self, install: Callable[[], AbstractContextManager[Any]]) -> None:
        self._install, self._undo = install, ExitStack()
        self.listeners: list[Any] = []

    @contextmanager
    def listening(self, listener: Any) -> Iterator[None]:
        if not self.listeners:
            self._undo.enter_context(self._install())
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)
            if not self.listeners:
                self._undo.close()
