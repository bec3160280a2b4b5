"""Words the line about the parameters that have got a finer codec."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rich.filesize import decimal

_MOST_NAMES = 6


class Protected(NamedTuple):
    """A parameter that travels in a finer codec than the config's."""

    name: str
    coarse: str
    error: float
    """The per-weight error that the coarse codec would give it."""
    fine: str
    extra_bytes: int
    """What the fine codec adds to each payload of the whole parameter."""


def describe_protected(protected: Sequence[Protected], what: str, usual_bytes: int) -> str:
    """The line for one kind of traffic, whose payloads would take `usual_bytes` unprotected."""
    worst = sorted(protected, key=lambda one: -one.error)
    names = [f"{one.name} ({one.error:.2g}, now {one.fine})" for one in worst[:_MOST_NAMES]]
    more = f" and {len(worst) - len(names)} more" if len(worst) > len(names) else ""
    extra, plural = sum(one.extra_bytes for one in worst), "s" if len(worst) > 1 else ""
    return (
        f"protected the {what} of {len(worst)} parameter{plural} from too large a per-weight error "
        f"in {worst[0].coarse}: {', '.join(names)}{more}. That costs {decimal(extra)} in each "
        f"sync, or {extra / max(usual_bytes, 1):.1%} more bytes"
    )
