"""Takes over the places where Paddle's sharding sends gradients, and no others.

Paddle's own code keeps running around them, so parameters, norms and flags travel as in stock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from paddle import Tensor, nn

from ..compression.parameters import gradient_of
from ..config import Config
from ..paddle_compat.sharding_buffers import (
    Gradient,
    fused_members,
    in_fused_buffer,
    in_storage,
    index_of,
)
from ..paddle_compat.versions import paddle_module, require
from ..sync.sharded.strategy import ShardedStrategy
from ..sync.topology import redirect_data_all_reduce
from .dist_proxy import BatchingProxy, DistProxy, Stage3Proxy
from .distributed import swapped

_FLEET = "paddle.distributed.fleet"


def take_over(
    model: nn.Layer, wrapped: nn.Layer, optimizer: Any, config: Config
) -> ShardedStrategy:
    """Until the result's `undo` is closed."""
    kinds = {kind.__name__ for one in (wrapped, *_nested(optimizer)) for kind in type(one).__mro__}
    for kind, (layout, install) in _MODES.items():
        if kind in kinds:
            sync = ShardedStrategy(model, config, layout)
            with ExitStack() as on_error:
                on_error.callback(sync.undo.close)
                install(sync, wrapped, optimizer)
                _store_maxima_before_the_update(sync, optimizer)
                on_error.pop_all()
            return sync
    raise NotImplementedError(
        f"qcomm does not know how {type(wrapped).__name__} and {type(optimizer).__name__} shard, "
        "so it cannot take over their gradient sync"
    )


def _stage_1(sync: ShardedStrategy, wrapped: Any, optimizer: Any) -> None:
    sharding = next(one for one in _nested(optimizer) if hasattr(type(one), "reduce_gradients"))
    require(sharding, "_rank2params", "_parameter_list")
    stock = sharding.reduce_gradients
    members = fused_members(sharding)

    def reduce_gradients(parameter_list: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        done = 0

        def locate(tensor: Tensor) -> list[Gradient]:
            nonlocal done
            # Paddle goes through them in order. For one without a gradient, 2.6 sends nothing, and
            # later versions send zeros that are not its gradient.
            done += index_of(tensor, islice(parameter_list, done, None)) or 0
            parameter, done = parameter_list[done], done + 1
            if not parameter.stop_gradient:
                tensor = gradient_of(parameter)
            found = members.get(id(parameter), [(parameter, 0)])
            return [Gradient(one, tensor.contiguous(), offset) for one, offset in found]

        batching = BatchingProxy(sync, locate)
        with batching.everywhere():
            stock(parameter_list, *args, **kwargs)
        batching.flush()

    sync.undo.enter_context(swapped(sharding, "reduce_gradients", reduce_gradients))
    _fused_buffers(sync, sharding._parameter_list)


def _split_param(sync: ShardedStrategy, wrapped: Any, optimizer: Any) -> None:
    sharding = next(one for one in _nested(optimizer) if hasattr(type(one), "reduce_gradients"))
    require(sharding, "_comm_buffer_list", "_slice_params")
    for buffer in sharding._comm_buffer_list:
        require(buffer, "_sharding_param_grad_view")
        if getattr(buffer, "_free_grads_in_comm", False):
            raise NotImplementedError("qcomm cannot be used with `free_grads_in_comm`")
    _fused_buffers(sync, [*sharding._parameter_list, *sharding._slice_params.values()])


def _fused_buffers(sync: ShardedStrategy, optimized: Sequence[Tensor]) -> None:
    """`split_param` and each overlap option of stage 1 send their gradients in these."""
    kind = paddle_module(f"{_FLEET}.utils.tensor_fusion_helper").FusedCommBuffer
    require(kind, "_comm_grads", "_record_addr")
    ours = [*(parameter.tensor for parameter in sync.channel.parameters), *optimized]
    stock, our_ids = kind._comm_grads, set(map(id, ours))

    def comm_grads(buffer: Any) -> None:
        with ExitStack() as stack:
            if id(buffer._params[0]) in our_ids and buffer._comm_group.nranks > 1:
                locate = functools.partial(in_fused_buffer, buffer)
                stack.enter_context(DistProxy(sync, locate).everywhere())
            stock(buffer)

    sync.undo.enter_context(swapped(kind, "_comm_grads", comm_grads))
    if sync.data_transport:
        sync.remembers_received = True
        shared = [tensor for tensor in ours if not getattr(tensor, "no_sync", False)]
        group = sync.data_transport.group
        sync.undo.enter_context(redirect_data_all_reduce(group, shared, sync.average_received))


def _stage_2(sync: ShardedStrategy, wrapped: Any, optimizer: Any) -> None:
    require(wrapped, "_grad_storages", "_all_params", "_offload", "_get_reduce_fn")
    by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for parameter in wrapped._all_params:
        by_shape.setdefault(tuple(parameter.shape), []).append(parameter)

    def locate(tensor: Tensor) -> list[Gradient]:
        storages = [one for by_rank in wrapped._grad_storages.values() for one in by_rank.values()]
        if any(storage.buffer is tensor for storage in storages):
            return in_storage(storages, tensor)
        candidates = by_shape.get(tuple(tensor.shape), [])
        if (index := index_of(tensor, candidates)) is None:
            raise RuntimeError(
                f"qcomm cannot tell whose gradient of shape {tensor.shape} Paddle is sending"
            )
        return [Gradient(candidates[index], tensor.contiguous(), 0)]

    # With offload, the owner moves its sum to the host as soon as the call returns.
    _stand_in(sync, "stage2", DistProxy(sync, locate, may_overlap=not wrapped._offload))
    _refuse_maxima(sync, "offload", lambda parameter: wrapped._offload)


def _stage_3(sync: ShardedStrategy, wrapped: Any, optimizer: Any) -> None:
    require(wrapped, "_grad_storages", "_task_flow", "_group", "_offload", "_get_allreduce_fn")
    _stand_in(sync, "stage3", Stage3Proxy(sync, wrapped))
    _refuse_maxima(sync, "offload", lambda parameter: wrapped._offload)
    _refuse_maxima(sync, "stage 3's slicing", lambda parameter: hasattr(parameter, "fw_storage"))


_MODES = {
    "GroupShardedStage3": ("sharding stage 3", _stage_3),
    "GroupShardedStage2": ("sharding stage 2", _stage_2),
    "DygraphShardingOptimizerV2": ("split_param", _split_param),
    "DygraphShardingOptimizer": ("sharding stage 1", _stage_1),
}


def _stand_in(sync: ShardedStrategy, stage: str, collectives: DistProxy) -> None:
    module = paddle_module(f"{_FLEET}.meta_parallel.sharding.group_sharded_{stage}")
    require(module, "dist")
    sync.undo.enter_context(swapped(module, "dist", collectives))


def _refuse_maxima(sync: ShardedStrategy, reason: str, applies: Callable[[Tensor], bool]) -> None:
    for name, maximum in sync.channel.maxima.items():
        if applies(maximum.parameter.tensor):
            raise NotImplementedError(f"the rule fp32_max_grad for {name} cannot go with {reason}")


def _store_maxima_before_the_update(sync: ShardedStrategy, optimizer: Any) -> None:
    if not sync.channel.maxima:
        return
    *_, innermost = _nested(optimizer)
    require(innermost, "_apply_optimize")
    stock = innermost._apply_optimize

    def apply_optimize(*args: Any, **kwargs: Any) -> Any:
        sync.store_maxima()
        return stock(*args, **kwargs)

    sync.undo.enter_context(swapped(innermost, "_apply_optimize", apply_optimize))


def _nested(optimizer: Any) -> Iterator[Any]:
    """An optimizer, and each one that it wraps."""
    while optimizer is not None:
        yield optimizer
        inner = vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim")
        optimizer = None if inner is optimizer else inner
