"""Which weights a rank's optimizer updates under sharding stage 1, and where it keeps them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from paddle import Tensor

from . import tensors
from .optimizers import sharding_optimizer_in
from .sharding_buffers import fused_members
from .versions import require


class OptimizerShard(NamedTuple):
    """A run of one weight's flat values."""

    weight: Tensor
    start: int
    stop: int
    holder: Tensor
    """What the optimizer takes for a parameter: the weight, a slice of it, or a buffer of many."""
    offset: int = 0
    """Where the run starts in the holder, and in the holder's master weights."""

    @classmethod
    def whole(cls, weight: Tensor) -> OptimizerShard:
        return cls(weight, 0, tensors.count_of(weight), weight)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def shape(self) -> list[int]:
        is_whole = self.size == tensors.count_of(self.weight)
        return list(self.weight.shape) if is_whole else [self.size]


def own_shards(optimizer: Any) -> list[OptimizerShard]:
    """The runs of weights that this rank updates. `optimizer` is as fleet has wrapped it."""
    sharding = sharding_optimizer_in(optimizer)
    if "_slice_params" in vars(sharding):
        return list(_slices(sharding))
    require(sharding, "_rank2params", "_sharding_rank", "tensor_fusion", "fuse_optimizer")
    rank = sharding._sharding_rank
    if not (sharding.tensor_fusion and sharding.fuse_optimizer):
        return list(map(OptimizerShard.whole, sharding._rank2params[rank]))
    members = fused_members(sharding)
    return [
        OptimizerShard(weight, 0, tensors.count_of(weight), fused, offset)
        for fused in sharding._rank2fused[rank]
        for weight, offset in members.get(id(fused), [])
    ]


def _slices(sharding: Any) -> Iterator[OptimizerShard]:
    """Yields this rank's shards under `split_param`, without the padding that may end a slice."""
    for buffer in sharding._comm_buffer_list:
        for weight in buffer._params:
            view = buffer._sharding_param_grad_view[weight.name]
            holder = sharding._slice_params[weight.name]
            require(view, "_index", "_param_begin", "_param_end", "fill_slice_param")
            start = int(view._param_begin) - int(view._index)
            stop = min(int(view._param_end) - int(view._index), tensors.count_of(weight))
            if start < stop and not weight.stop_gradient:
                view.fill_slice_param(holder)  # Paddle does so only in its first step.
                yield OptimizerShard(weight, start, stop, holder)
