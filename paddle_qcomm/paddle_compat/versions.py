"""The tested versions of Paddle and its trainers, and all that differs between them."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from importlib.metadata import PackageNotFoundError, version
from typing import Any

TESTED = {
    "paddlenlp": [("3.3.1", "3.0.0b4"), ("2.6.2", "2.8.1")],
    "paddleformers": [("3.3.1", "1.2.0")],
}
"""For each trainer package: (Paddle's version, its own)."""


def padding_in(gradient_storage: Any) -> dict[str, int]:
    """The values after each parameter's gradient. Paddle 2.6 misspells the name."""
    fields = vars(gradient_storage)
    return fields["_parm2align" if "_parm2align" in fields else "_param2align"]


def switches_allocator_with_stream() -> bool:
    """On a GPU. Paddle 2.6 hands freed memory out again while another stream still uses it."""
    return not _installed("paddle").startswith("2.")


@functools.cache
def can_compute_on_views() -> bool:
    """On a custom device, each op of Paddle 2.6 fails on a tensor that is not contiguous."""
    custom_devices = paddle_module("paddle").device.get_all_custom_device_type()
    return not (_installed("paddle").startswith("2.") and custom_devices)


@functools.cache
def can_widen_views() -> bool:
    """Paddle 2.6 crashes on a view as a dtype with more bytes."""
    return not _installed("paddle").startswith("2.")


def paddle_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise _missing(name) from error


def require(owner: Any, *names: str) -> None:
    """Name an internal that is missing now, and not in the middle of a step."""
    for name in names:
        if not hasattr(owner, name):
            raise _missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


@functools.cache
def warn_if_untested(trainer_package: str | None = None) -> None:
    found = _installed("paddle")
    if trainer_package is None:
        tested = sorted({f"Paddle {release}" for pairs in TESTED.values() for release, _ in pairs})
        mine = f"Paddle {found}"
    else:
        pairs = [(found, _installed(trainer_package)), *TESTED[trainer_package]]
        mine, *tested = (
            f"Paddle {release} with {trainer_package} {other}" for release, other in pairs
        )
    if mine not in tested:
        warnings.warn(
            f"qcomm is untested on {mine}, and relies on internals. It is tested on "
            f"{', and on '.join(tested)}. Compare a short run's loss with stock.",
            stacklevel=2,
        )


def _installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # Paddle's builds have many names, and a clone has none.
        return str(getattr(sys.modules.get(package), "__version__", "of an unknown version"))


def _missing(name: str) -> RuntimeError:
    found = [
        f"{package} {_installed(package)}"
        for package in ("paddle", *TESTED)
        if package in sys.modules
    ]
    return RuntimeError(
        f"qcomm needs {name}, which is missing here ({', '.join(found)}). "
        "docs/support.md lists the versions that work."
    )
