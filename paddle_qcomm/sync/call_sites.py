"""Takes over the places where Paddle's sharding sends gradients, and no others.

Paddle's own code keeps running around them, so parameters, norms and flags travel as in stock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, islice
from typing import Any

import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import ReduceOp

from ..codecs import tensors
from ..collectives.patching import swapped
from ..collectives.tasks import Finished
from ..config import Config
from ..versions import padding_in, paddle_module, require
from .gradients import gradient_of
from .sharded import Gradient, ShardedSync
from .topology import redirect_data_all_reduce

_FLEET = "paddle.distributed.fleet"
Locate = Callable[[Tensor], Sequence[Gradient]]


def take_over(model: nn.Layer, wrapped: nn.Layer, optimizer: Any, config: Config) -> ShardedSync:
    """Until the result's `undo` is closed."""
    kinds = {kind.__name__ for one in (wrapped, *_nested(optimizer)) for kind in type(one).__mro__}
    for kind, (layout, install) in _MODES.items():
        if kind in kinds:
            sync = ShardedSync(model, config, layout)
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


def _noting_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    """Paddle turns an exception in a backward hook into an error that hides the cause."""

    @functools.wraps(method)
    def noting(self: _Collectives, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self._sync.failure = self._sync.failure or error
            raise

    return noting


class _Collectives:
    """Stands in for `paddle.distributed`. `locate` tells which gradients a tensor holds."""

    def __init__(self, sync: ShardedSync, locate: Locate, may_overlap: bool = True) -> None:
        self._sync, self._locate, self._may_overlap = sync, locate, may_overlap

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @_noting_failure
    def reduce(
        self,
        tensor: Tensor,
        dst: int,
        op: Any = ReduceOp.SUM,
        group: Any = None,
        sync_op: bool = True,
    ) -> Any:
        owned = [(gradient, group.ranks.index(dst)) for gradient in self._locate(tensor)]
        return self._sync.reduce(owned, group, op, sync_op or not self._may_overlap)

    @_noting_failure
    def reduce_scatter(
        self, shard: Tensor, whole: Tensor, op: Any = ReduceOp.SUM, *, group: Any, sync_op: bool
    ) -> Any:
        return self._sync.reduce_scatter(self._locate(whole), group, op, sync_op)

    @_noting_failure
    def all_reduce(
        self, tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, sync_op: bool = True
    ) -> Any:
        self._sync.all_reduce(self._locate(tensor), group, op)
        return Finished()

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """For Paddle's code that spells out `paddle.distributed`."""
        with ExitStack() as stack:
            for name in ("reduce", "reduce_scatter", "all_reduce"):
                stack.enter_context(swapped(dist, name, getattr(self, name)))
            yield


class _Batching(_Collectives):
    """Holds back reduces, so that all owners are served at once and no link stands idle."""

    def __init__(self, sync: ShardedSync, locate: Locate) -> None:
        super().__init__(sync, locate)
        self._held: dict[tuple[Any, Any], list[tuple[Gradient, int]]] = {}

    @_noting_failure
    def reduce(
        self,
        tensor: Tensor,
        dst: int,
        op: Any = ReduceOp.SUM,
        group: Any = None,
        sync_op: bool = True,
    ) -> None:
        owned = [(gradient, group.ranks.index(dst)) for gradient in self._locate(tensor)]
        self._held.setdefault((group, op), []).extend(owned)

    def flush(self) -> None:
        for (group, op), owned in self._held.items():
            self._sync.reduce(owned, group, op, True)


class _Stage3(_Collectives):
    def __init__(self, sync: ShardedSync, model: Any) -> None:
        super().__init__(sync, lambda tensor: _in_storage(model._grad_storages.values(), tensor))
        self._model = model
        self._by_name = {one.tensor.name: one.tensor for one in sync.compressor.parameters}

    @_noting_failure
    def all_reduce(
        self, tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, sync_op: bool = True
    ) -> Any:
        names = [name for name, one in self._model._task_flow.full_grad.items() if one is tensor]
        if not names:  # The small parameters, which every rank updates.
            return super().all_reduce(tensor, op, group)
        # Paddle all-reduces the gradient of a sliced parameter, and then keeps one slice.
        gradients = [Gradient(self._by_name[names[0]], tensor, 0)]
        if group is self._model._group:
            return self._sync.reduce_scatter(gradients, group, op, True, copies=2)
        self._sync.all_reduce(gradients, group, op, own_shard_only=True)
        return Finished()


def _stage_1(sync: ShardedSync, wrapped: Any, optimizer: Any) -> None:
    sharding = next(one for one in _nested(optimizer) if hasattr(type(one), "reduce_gradients"))
    require(sharding, "_rank2params", "_parameter_list")
    stock = sharding.reduce_gradients
    members = _fused_members(sharding)

    def reduce_gradients(parameter_list: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        done = 0

        def locate(tensor: Tensor) -> list[Gradient]:
            nonlocal done
            # Paddle goes through them in order. For one without a gradient, 2.6 sends nothing, and
            # later versions send zeros that are not its gradient.
            done += _index_of(tensor, islice(parameter_list, done, None)) or 0
            parameter, done = parameter_list[done], done + 1
            if not parameter.stop_gradient:
                tensor = gradient_of(parameter)
            found = members.get(id(parameter), [(parameter, 0)])
            return [Gradient(one, tensor.contiguous(), offset) for one, offset in found]

        batching = _Batching(sync, locate)
        with batching.everywhere():
            stock(parameter_list, *args, **kwargs)
        batching.flush()

    sync.undo.enter_context(swapped(sharding, "reduce_gradients", reduce_gradients))
    _fused_buffers(sync, sharding._parameter_list)


def _split_param(sync: ShardedSync, wrapped: Any, optimizer: Any) -> None:
    sharding = next(one for one in _nested(optimizer) if hasattr(type(one), "reduce_gradients"))
    require(sharding, "_comm_buffer_list", "_slice_params")
    for buffer in sharding._comm_buffer_list:
        require(buffer, "_sharding_param_grad_view")
        if getattr(buffer, "_free_grads_in_comm", False):
            raise NotImplementedError("qcomm cannot be used with `free_grads_in_comm`")
    _fused_buffers(sync, [*sharding._parameter_list, *sharding._slice_params.values()])


def _fused_buffers(sync: ShardedSync, optimized: Sequence[Tensor]) -> None:
    """`split_param` and each overlap option of stage 1 send their gradients in these."""
    kind = paddle_module(f"{_FLEET}.utils.tensor_fusion_helper").FusedCommBuffer
    require(kind, "_comm_grads", "_record_addr")
    ours = [*(parameter.tensor for parameter in sync.compressor.parameters), *optimized]
    stock, our_ids = kind._comm_grads, set(map(id, ours))

    def comm_grads(buffer: Any) -> None:
        with ExitStack() as stack:
            if id(buffer._params[0]) in our_ids and buffer._comm_group.nranks > 1:
                locate = functools.partial(_in_fused_buffer, buffer)
                stack.enter_context(_Collectives(sync, locate).everywhere())
            stock(buffer)

    sync.undo.enter_context(swapped(kind, "_comm_grads", comm_grads))
    if sync.data_transport:
        sync.remembers_received = True
        shared = [tensor for tensor in ours if not getattr(tensor, "no_sync", False)]
        group = sync.data_transport.group
        sync.undo.enter_context(redirect_data_all_reduce(group, shared, sync.average_received))


def _stage_2(sync: ShardedSync, wrapped: Any, optimizer: Any) -> None:
    require(wrapped, "_grad_storages", "_all_params", "_offload", "_get_reduce_fn")
    by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for parameter in wrapped._all_params:
        by_shape.setdefault(tuple(parameter.shape), []).append(parameter)

    def locate(tensor: Tensor) -> list[Gradient]:
        storages = [one for by_rank in wrapped._grad_storages.values() for one in by_rank.values()]
        if any(storage.buffer is tensor for storage in storages):
            return _in_storage(storages, tensor)
        candidates = by_shape.get(tuple(tensor.shape), [])
        if (index := _index_of(tensor, candidates)) is None:
            raise RuntimeError(
                f"qcomm cannot tell whose gradient of shape {tensor.shape} Paddle is sending"
            )
        return [Gradient(candidates[index], tensor.contiguous(), 0)]

    # With offload, the owner moves its sum to the host as soon as the call returns.
    _stand_in(sync, "stage2", _Collectives(sync, locate, may_overlap=not wrapped._offload))
    _refuse_maxima(sync, "offload", lambda parameter: wrapped._offload)


def _stage_3(sync: ShardedSync, wrapped: Any, optimizer: Any) -> None:
    require(wrapped, "_grad_storages", "_task_flow", "_group", "_offload", "_get_allreduce_fn")
    _stand_in(sync, "stage3", _Stage3(sync, wrapped))
    _refuse_maxima(sync, "offload", lambda parameter: wrapped._offload)
    _refuse_maxima(sync, "stage 3's slicing", lambda parameter: hasattr(parameter, "fw_storage"))


_MODES = {
    "GroupShardedStage3": ("sharding stage 3", _stage_3),
    "GroupShardedStage2": ("sharding stage 2", _stage_2),
    "DygraphShardingOptimizerV2": ("split_param", _split_param),
    "DygraphShardingOptimizer": ("sharding stage 1", _stage_1),
}


def _stand_in(sync: ShardedSync, stage: str, collectives: _Collectives) -> None:
    module = paddle_module(f"{_FLEET}.meta_parallel.sharding.group_sharded_{stage}")
    require(module, "dist")
    sync.undo.enter_context(swapped(module, "dist", collectives))


def _refuse_maxima(sync: ShardedSync, reason: str, applies: Callable[[Tensor], bool]) -> None:
    for name, maximum in sync.compressor.maxima.items():
        if applies(maximum.parameter.tensor):
            raise NotImplementedError(f"the rule fp32_max_grad for {name} cannot go with {reason}")


def _store_maxima_before_the_update(sync: ShardedSync, optimizer: Any) -> None:
    if not sync.compressor.maxima:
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


def _index_of(tensor: Tensor, parameters: Iterable[Tensor]) -> int | None:
    """Of the parameter whose gradient the tensor is."""
    address = tensor.data_ptr()
    for index, gradient in enumerate(map(gradient_of, parameters)):
        if gradient is not None and gradient._is_initialized() and gradient.data_ptr() == address:
            return index
    return None


def _fused_members(sharding: Any) -> dict[int, list[tuple[Tensor, int]]]:
    """With tensor fusion, each of the optimizer's parameters holds many of the model's."""
    members: dict[int, list[tuple[Tensor, int]]] = {}
    for rank, fused_parameters in sharding._rank2fused.items():
        for fused in fused_parameters:
            for parameter in sharding._rank2params[rank]:
                offset = (parameter.data_ptr() - fused.data_ptr()) // fused.element_size()
                if parameter.trainable and 0 <= offset < fused.shape[0]:
                    members.setdefault(id(fused), []).append((parameter, offset))
    return members


def _in_fused_buffer(buffer: Any, tensor: Tensor) -> list[Gradient]:
    views = getattr(buffer, "_sharding_param_grad_view", None)

    def offset(name: str) -> int:
        if views:
            return int(views[name]._index)
        return (buffer._grads_to_addr[name] - tensor.data_ptr()) // tensor.element_size()

    return [Gradient(parameter, tensor, offset(parameter.name)) for parameter in buffer._params]


def _in_storage(storages: Any, tensor: Tensor) -> list[Gradient]:
    (storage,) = (one for one in storages if one.buffer is tensor)
    padding = padding_in(storage)
    sizes = [tensors.count_of(one) + int(padding[one.name]) for one in storage._params]
    offsets = accumulate(sizes, initial=0)
    return [Gradient(one, tensor, offset) for one, offset in zip(storage._params, offsets)]
