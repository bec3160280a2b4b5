"""Quantized gradient sync for Paddle. The Trainer's names are in `paddle_qcomm.paddlenlp`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .requirements import require_paddle
from .version import __version__

if TYPE_CHECKING:
    from .api import *
    from .config import Config

__all__ = [
    "Codec",
    "Config",
    "DataParallel",
    "GradSync",
    "__version__",
    "all_gather",
    "all_ranks",
    "all_reduce",
    "any_rank",
    "get_codec",
    "pack",
    "patch",
    "reduce",
    "reduce_scatter",
    "register_codec",
    "unpack",
]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that importing the package does not import Paddle."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "Config":
        require_paddle()
        import_module("paddle")  # First, since under `qcomm run` that imports our modules.
    return getattr(import_module(".config" if name == "Config" else ".api", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
