"""What our public collectives share: checking a call, and choosing whether to quantize it."""

from __future__ import annotations

import warnings
from typing import Any

import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.formats.cast import LOSSLESS_FOR
from ..codecs.pieces import Matrix
from ..comm.transport import Transport, ranks_of
from ..config import Config, ConfigLike, to_config
from ..config.names import canonical_name
from ..paddle_compat import tensors
from .same_setup import agree_on_config, agree_on_kernels

_NEED_GRAD_SYNC = {
    "warmup_steps": 0,
    "rules": (),
    "error_feedback": None,
    "diloco": None,
    "weights": None,
    "activations": "none",
}


class Request:
    """One checked call. If a `patch` makes it, `block` is its config, which ranks then compare."""

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        op: Any,
        group: Any,
        config: ConfigLike,
        block: Config | None = None,
    ) -> None:
        self.config = stateless_config(config)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} takes a Paddle tensor, not {type(tensor).__name__}")
        transport, count = Transport.of(group), tensors.count_of(tensor)
        self.ranks = ranks_of(group)
        self.is_member = dist.get_rank() in self.ranks
        if not self.is_member:
            warnings.warn(f"rank {dist.get_rank()} is not in the group {group.name}", stacklevel=3)
        self.transport = transport if count else None
        """The group to send over. None if nothing needs to travel."""
        wanted = get_codec(self.config.codec, bits=self.config.bits)
        is_sum = op in (ReduceOp.SUM, ReduceOp.AVG)
        # At any size, since the codec decides which sizes travel exact.
        if self.transport and (block or (is_sum and tensor.dtype in tensors.ELEMENTS)):
            agree_on_config(block or self.config, self.transport)
        self.codec = choose_codec(wanted, tensor, Matrix(1, count)) if is_sum else None
        if self.transport and self.codec:
            agree_on_kernels(tensor, self.transport)
        self.factor = factor_for(op, len(self.ranks))


def factor_for(op: Any, ranks: int) -> float:
    """What a sum over that many ranks is multiplied by."""
    return 1 / ranks if op == ReduceOp.AVG else 1.0


def choose_codec(wanted: FlatCodec, tensor: Tensor, matrix: Matrix) -> FlatCodec | None:
    """The codec that carries a sum, or None for the CCL's own exact all-reduce.

    A tensor that `wanted` would not make smaller travels without loss.
    """
    if tensor.dtype not in tensors.ELEMENTS:
        return None
    exact_bytes = matrix.rows * matrix.width * tensor.element_size()
    if matrix.rows * wanted.nbytes(matrix.width) < exact_bytes:
        return wanted
    return LOSSLESS_FOR.get(tensor.dtype)


def stateless_config(source: ConfigLike) -> Config:
    """The config without the keys that need steps or names, which get a warning."""
    config = to_config(source)
    canonical_name(config.codec)  # Refuses `auto`.
    ignored = [key for key, off in _NEED_GRAD_SYNC.items() if (getattr(config, key) or off) != off]
    for key in ignored:
        warnings.warn(
            f"{key} has no effect on single collectives, which know neither steps nor names. "
            "GradSync and the Trainer honor it.",
            stacklevel=4,
        )
    return config.model_copy(update=_NEED_GRAD_SYNC) if ignored else config
