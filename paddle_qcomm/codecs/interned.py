"""Long tuples that are cheap keys, since each sum looks up its plans by many shapes and owners."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

Item = TypeVar("Item")


class _Interned(tuple[Any, ...]):
    def __init__(self, items: tuple[Any, ...]) -> None:
        self._hash = hash(items)

    def __hash__(self) -> int:
        return self._hash


_intern = lru_cache(maxsize=4096)(_Interned)


def interned(items: Iterable[Item]) -> tuple[Item, ...]:
    """The items as a tuple that knows its hash, and as a rule is the one object for these items.

    A lookup by it then takes the same time at any length.
    """
    return items if type(items) is _Interned else _intern(tuple(items))
