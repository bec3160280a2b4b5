"""Replaces an attribute until a block ends, in whatever way and order the blocks end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..paddle_compat.versions import require


@dataclass(eq=False)
class _Patch:
    """One replacement of an attribute, on top of the original or of an earlier one."""

    below: Any
    was_own: bool
    """Whether the owner held `below` itself, and did not inherit it."""
    value: Any = None
    is_open: bool = True


_PATCHES: dict[tuple[int, str], list[_Patch]] = {}
"""The open patches, oldest first, by the owner's id and the attribute's name."""


def swapped(owner: object, name: str, replacement: object) -> AbstractContextManager[None]:
    """Gives the attribute another value. Of several open blocks, the latest counts."""
    return _patched(owner, name, lambda patch: replacement)


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turns each call of the attribute into `wrapper(stock, *args, **kwargs)`."""

    def function_for(patch: _Patch) -> Callable[..., Any]:
        @functools.wraps(patch.below)
        def call(*args: Any, **kwargs: Any) -> Any:
            if patch.is_open:
                return wrapper(patch.below, *args, **kwargs)
            return patch.below(*args, **kwargs)  # For whoever has kept a reference.

        return call

    return _patched(owner, name, function_for, keeps_later_value=True)


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function like the attribute, which calls `wrapper(stock, *args, **kwargs)`."""
    require(owner, name)
    stock = getattr(owner, name)
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def wrap_for_good(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps the attribute as `wrapped` does, but for the life of the process."""
    setattr(owner, name, around(owner, name, wrapper))


@contextmanager
def _patched(
    owner: object, name: str, value_for: Callable[[_Patch], Any], keeps_later_value: bool = False
) -> Iterator[None]:
    """Patches an attribute. With `keeps_later_value`, what others have since put there stays."""
    require(owner, name)
    patch = _Patch(getattr(owner, name), name in vars(owner))
    patch.value = value_for(patch)
    setattr(owner, name, patch.value)
    patches = _PATCHES.setdefault((id(owner), name), [])
    patches.append(patch)
    try:
        yield
    finally:
        patch.is_open, position = False, patches.index(patch)
        del patches[position]
        if position < len(patches):
            if (above := patches[position]).below is patch.value:
                above.below, above.was_own = patch.below, patch.was_own
        elif vars(owner).get(name) is patch.value or not keeps_later_value:
            if patch.was_own:
                setattr(owner, name, patch.below)
            else:
                delattr(owner, name)
        if not patches:
            del _PATCHES[id(owner), name]


class SharedHook:
    """A hook that stays installed while it has a listener. Their blocks may end in any order."""

    def __init__(self, install: Callable[[], AbstractContextManager[Any]]) -> None:
        self._install, self._undo = install, ExitStack()
        self.listeners: list[Any] = []

    @contextmanager
    def listening(self, listener: Any, goes_first: bool = False) -> Iterator[None]:
        if not self.listeners:
            self._undo.enter_context(self._install())
        self.listeners.insert(0 if goes_first else len(self.listeners), listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)
            if not self.listeners:
                self._undo.close()
