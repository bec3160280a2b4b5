"""Takes over the places where Paddle's sharding sends gradients and weights, and no others.

Paddle's own code keeps running around them, so norms and flags travel as in stock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from ...paddle_compat.layers import gradient_of
from ...paddle_compat.optimizers import nested_optimizers, sharding_optimizer_in
from ...paddle_compat.sharding_buffers import (
    Gradient,
    fused_members,
    in_fused_buffer,
    in_storage,
    index_of,
)
from ...paddle_compat.versions import paddle_module, require
from ...serialization.schemas import Layout
from ..swap import wrapped
from .dist_proxy import BatchingProxy, DistProxy, Sender, Stage2Proxy, Stage3Proxy, proxy_for_model
from .weight_adapters import (
    broadcasts_counted,
    broadcasts_taken_over,
    buffer_gathers_taken_over,
    layer_gathers_taken_over,
)

_FLEET = "paddle.distributed.fleet"


class Adapter(NamedTuple):
    layout: str
    title: str
    """The mode's name in the line at the start."""
    install: Callable[[Sender, Any, Any], None]
    """Hooks the sharded model and optimizer, and leaves their removal in the sender's `undo`."""
    gathers_layers: bool = False
    """Whether ranks keep only their own weights, and gather the others for each layer."""


def adapter_for(model: nn.Layer, optimizer: Any) -> Adapter:
    kinds = {
        kind.__name__
        for wrapper in (model, *nested_optimizers(optimizer))
        for kind in type(wrapper).__mro__
    }
    for kind, adapter in _ADAPTERS.items():
        if kind in kinds:
            return adapter
    raise NotImplementedError(
        f"qcomm does not know how {type(model).__name__} and {type(optimizer).__name__} shard, "
        "so it cannot take over their gradient sync"
    )


def _stage_1(sync: Sender, model: Any, optimizer: Any) -> None:
    sharding = sharding_optimizer_in(optimizer)
    require(sharding, "_rank2params", "_parameter_list")
    members = fused_members(sharding)

    def reduce_gradients(
        stock: Any, parameter_list: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> None:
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
            return [Gradient(member, tensor.contiguous(), offset) for member, offset in found]

        batching = BatchingProxy(sync, locate)
        with batching.everywhere():
            stock(parameter_list, *args, **kwargs)
        batching.flush()

    sync.undo.enter_context(wrapped(sharding, "reduce_gradients", reduce_gradients))
    _fused_buffers(sync, sharding._parameter_list)
    methods = "_sharding_sync_parameters", ["step", "minimize"]
    sync.undo.enter_context(broadcasts_taken_over(sync.weights, sharding, *methods))


def _split_param(sync: Sender, model: Any, optimizer: Any) -> None:
    sharding = sharding_optimizer_in(optimizer)
    require(sharding, "_comm_buffer_list", "_slice_params")
    if getattr(sharding, "_grad_comm_backend", None) is not None:
        raise NotImplementedError("qcomm cannot be used beside another back end for gradients")
    for buffer in sharding._comm_buffer_list:
        require(buffer, "_sharding_param_grad_view")
        if getattr(buffer, "_free_grads_in_comm", False):
            raise NotImplementedError("qcomm cannot be used with `free_grads_in_comm`")
    _fused_buffers(sync, [*sharding._parameter_list, *sharding._slice_params.values()])
    sync.undo.enter_context(wrapped(sharding, "reduce_gradients", _waiting_only_at_the_end))
    sync.undo.enter_context(buffer_gathers_taken_over(sync.weights, sharding, _buffer_class()))


def _muon(sync: Sender, model: Any, optimizer: Any) -> None:
    """Takes over Muon's sharding: whole matrices go to one owner each, and the rest is split.

    The matrices come back as in stock. Paddle copies them into a new buffer in each step, in which
    no rank has earlier weights to compare with.
    """
    sharding = sharding_optimizer_in(optimizer)
    if getattr(sharding, "use_group_call_opt", False):
        raise NotImplementedError("qcomm cannot be used with `comm_group_call_opt`")

    def reduce_matrices(stock: Any, matrices: Sequence[Tensor], *args: Any) -> None:
        left = iter(matrices)  # Paddle sends one gradient for each, in order.
        batching = BatchingProxy(
            sync, lambda tensor: [Gradient(next(left), tensor.contiguous(), 0)]
        )
        with batching.everywhere():
            stock(matrices, *args)
        batching.flush()

    _split_param(sync, model, optimizer)
    sync.undo.enter_context(wrapped(sharding, "_reduce_2d_grads", reduce_matrices))
    sync.undo.enter_context(broadcasts_counted(sync.weights, sharding, "_sharding_sync_parameters"))


def _waiting_only_at_the_end(reduce_gradients: Any, *args: Any, **kwargs: Any) -> None:
    """Starts all buffers before it waits. Paddle waits for each, which leaves the link idle."""
    waits: list[Callable[[], None]] = []

    def scale_grads(stock: Any, buffer: Any) -> None:
        waits.append(functools.partial(stock, buffer))

    with wrapped(_buffer_class(), "scale_grads", scale_grads):
        reduce_gradients(*args, **kwargs)
    with paddle.no_grad():
        for wait in waits:
            wait()


def _buffer_class() -> type:
    return paddle_module(f"{_FLEET}.utils.tensor_fusion_helper").FusedCommBuffer


def _fused_buffers(sync: Sender, optimized: Sequence[Tensor]) -> None:
    """Takes over the buffers in which `split_param` and stage 1's overlaps send gradients."""
    kind = _buffer_class()
    require(kind, "_comm_grads", "_record_addr", "scale_grads")
    ours = [*(parameter.tensor for parameter in sync.channel.policy.parameters), *optimized]
    our_ids = set(map(id, ours))

    def comm_grads(stock: Any, buffer: Any) -> None:
        with ExitStack() as stack:
            if id(buffer._params[0]) in our_ids and buffer._comm_group.nranks > 1:
                locate = functools.partial(in_fused_buffer, buffer)
                stack.enter_context(DistProxy(sync, locate).everywhere())
            stock(buffer)

    sync.undo.enter_context(wrapped(kind, "_comm_grads", comm_grads))
    sync.average_over_data_group_later(ours)


def _stage_2(sync: Sender, model: Any, optimizer: Any) -> None:
    require(model, "_grad_storages", "_all_params", "_offload", "_sharding_optimizers")
    by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for parameter in model._all_params:
        by_shape.setdefault(tuple(parameter.shape), []).append(parameter)

    def locate(tensor: Tensor) -> list[Gradient]:
        storages = [
            storage for by_rank in model._grad_storages.values() for storage in by_rank.values()
        ]
        if any(storage.buffer is tensor for storage in storages):
            return in_storage(storages, tensor)
        candidates = by_shape.get(tuple(tensor.shape), [])
        if (index := index_of(tensor, candidates)) is None:
            raise RuntimeError(
                f"qcomm cannot tell whose gradient of shape {tensor.shape} Paddle is sending"
            )
        return [Gradient(candidates[index], tensor.contiguous(), 0)]

    # With offload, the owner moves its sum to the host as soon as the call returns.
    _install_proxy(sync, "stage2", model, Stage2Proxy(sync, locate, not model._offload))
    for sharding in model._sharding_optimizers:
        hooks = broadcasts_taken_over(sync.weights, sharding, "_broadcast_params", ["_step"])
        sync.undo.enter_context(hooks)
        sync.undo.callback(setattr, sharding, "_comm_task", None)  # Ours would keep our memory.
    _refuse_maxima(sync, "offload", lambda parameter: model._offload)


def _stage_3(sync: Sender, model: Any, optimizer: Any) -> None:
    require(model, "_grad_storages", "_task_flow", "_group", "_offload", "_get_allreduce_fn")
    module = _install_proxy(sync, "stage3", model, Stage3Proxy(sync, model))
    sync.undo.enter_context(layer_gathers_taken_over(sync.weights, model, module))
    _refuse_maxima(sync, "offload", lambda parameter: model._offload)
    _refuse_maxima(sync, "stage 3's slicing", lambda parameter: hasattr(parameter, "fw_storage"))


_ADAPTERS = {
    "GroupShardedStage3": Adapter(Layout.STAGE_3, "sharding stage 3", _stage_3, True),
    "GroupShardedStage2": Adapter(Layout.STAGE_2, "sharding stage 2", _stage_2),
    "MuonShardingOptimizer": Adapter(Layout.MUON, "Muon's sharding", _muon),
    "DygraphShardingOptimizerV2": Adapter(Layout.SPLIT_PARAM, "split_param", _split_param),
    "DygraphShardingOptimizer": Adapter(Layout.STAGE_1, "sharding stage 1", _stage_1),
}
"""The adapters, by the name of Paddle's class. The first that fits counts."""


def _install_proxy(sync: Sender, stage: str, model: Any, collectives: DistProxy) -> Any:
    module = paddle_module(f"{_FLEET}.meta_parallel.sharding.group_sharded_{stage}")
    sync.undo.enter_context(proxy_for_model(module, model, collectives))
    return module


def _refuse_maxima(sync: Sender, reason: str, applies: Callable[[Tensor], bool]) -> None:
    for name, maximum in sync.channel.policy.maxima.items():
        if applies(maximum.parameter.tensor):
            raise NotImplementedError(f"the rule fp32_max_grad for {name} cannot go with {reason}")
