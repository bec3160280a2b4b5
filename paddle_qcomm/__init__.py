"""Quantized gradient sync for Paddle. The Trainer's names are in `paddle_qcomm.paddlenlp`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._requirements import require_paddle
from ._version import __version__

if TYPE_CHECKING:
    from .codecs.base import Codec
    from .codecs.catalog import get_codec, register_codec
    from .collectives.all_reduce import all_reduce
    from .collectives.flags import all_ranks, any_rank
    from .collectives.one_way import all_gather, reduce, reduce_scatter
    from .config import Config
    from .hooks.distributed import patch
    from .serialization.state import pack, unpack
    from .sync.grad_sync import GradSync

__all__ = [
    "Codec",
    "Config",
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

# Names load on first use, so that importing the package does not import Paddle.
_HOMES = {
    "Codec": "codecs.base",
    "Config": "config",
    "GradSync": "sync.grad_sync",
    "all_gather": "collectives.one_way",
    "all_ranks": "collectives.flags",
    "all_reduce": "collectives.all_reduce",
    "any_rank": "collectives.flags",
    "get_codec": "codecs.catalog",
    "pack": "serialization.state",
    "patch": "hooks.distributed",
    "reduce": "collectives.one_way",
    "reduce_scatter": "collectives.one_way",
    "register_codec": "codecs.catalog",
    "unpack": "serialization.state",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "Config":
        require_paddle()
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
