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
"""The tested pairs of Paddle's version and a trainer's, by the trainer's package."""


def padding_in(gradient_storage: Any) -> dict[str, int]:
    """How many values pad each parameter's gradient, by name. Paddle 2.6 misspells the field."""
    fields = vars(gradient_storage)
    return fields["_parm2align" if "_parm2align" in fields else "_param2align"]


def switches_allocator_with_stream() -> bool:
    """Whether each GPU stream has its own memory. Paddle 2.6 reuses what another still uses."""
    return not _installed("paddle").startswith("2.")


@functools.cache
def can_compute_on_views() -> bool:
    """Whether ops take tensors that are not contiguous. In Paddle 2.6, a custom device's fail."""
    custom_devices = paddle_module("paddle").device.get_all_custom_device_type()
    return not (_installed("paddle").startswith("2.") and custom_devices)


@functools.cache
def can_widen_views() -> bool:
    """Whether a tensor can be viewed as a dtype with more bytes, on which Paddle 2.6 crashes."""
    return not _installed("paddle").startswith("2.")


def paddle_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise _missing(name) from error


def require(owner: Any, *names: str) -> None:
    """Raises if an internal is missing, so that it shows now and not in the middle of a step."""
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
