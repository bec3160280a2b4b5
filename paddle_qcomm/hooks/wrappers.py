"""Tells of each wrapper by which a loop without a Trainer asks Paddle to sync."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import SimpleNamespace
from typing import Any, Protocol

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from ..comm.tasks import Finished
from ..paddle_compat.layers import inside_wrapper
from ..paddle_compat.topology import Topology
from ..paddle_compat.versions import paddle_module
from .backward.forward_outputs import tensors_in
from .swap import swapped, wrap_for_good, wrapped

_FLEET = "paddle.distributed.fleet"
_wants_stock = SimpleNamespace(wrapper=None)


class WrapperListener(Protocol):
    def reducer_for(self, wrapper: Any) -> Any: ...
    def on_hybrid_model(self, model: nn.Layer) -> None: ...
    def after_hybrid_step(self, optimizer: Any) -> None: ...
    def on_sharded_model(
        self, model: nn.Layer, wrapper: nn.Layer, optimizer: Any, topology: Topology
    ) -> None: ...


class ReducerWrapper(paddle.DataParallel):
    """A `DataParallel` whose reducer a subclass supplies."""

    def use_reducer(self, reducer: Any) -> None:
        _give_reducer(self, reducer)


def _give_reducer(wrapper: Any, reducer: Any) -> None:
    # Paddle would tell it only of the outputs in lists, tuples and dicts.
    wrapper._reducer, wrapper._find_tensor = reducer, tensors_in


def give_stock_reducer(wrapper: Any) -> Any:
    """Builds Paddle's own reducer for a wrapper that has had ours, and returns it."""
    del wrapper._find_tensor
    with swapped(_wants_stock, "wrapper", wrapper):
        wrapper.init_reducer()
    return wrapper._reducer


def watch_wrappers(listener: WrapperListener) -> None:
    """Reports each wrapper from now on. Where `reducer_for` returns None, Paddle builds its own."""

    def init_reducer(stock: Callable[[Any], None], wrapper: Any) -> None:
        if wrapper is _wants_stock.wrapper or (reducer := listener.reducer_for(wrapper)) is None:
            return stock(wrapper)
        _give_reducer(wrapper, reducer)

    def init_hybrid_model(stock: Any, wrapper: Any, layers: Any, *args: Any, **kwargs: Any) -> None:
        stock(wrapper, layers, *args, **kwargs)
        listener.on_hybrid_model(layers)

    def update(stock: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(optimizer, *args, **kwargs)
        listener.after_hybrid_step(optimizer)
        return result

    def init_sharded_model(stock: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        stock(wrapper, *args, **kwargs)
        listener.on_sharded_model(*sharded_parts(wrapper))

    sharding = f"{_FLEET}.meta_parallel.sharding.group_sharded_stage"
    optimizers = paddle_module(f"{_FLEET}.meta_optimizers.dygraph_optimizer")
    wrap_for_good(paddle.DataParallel, "init_reducer", init_reducer)
    wrap_for_good(MetaParallelBase, "__init__", init_hybrid_model)
    wrap_for_good(optimizers.HybridParallelOptimizer, "step", update)
    wrap_for_good(optimizers.HybridParallelOptimizer, "minimize", update)
    wrap_for_good(paddle_module(f"{sharding}2").GroupShardedStage2, "__init__", init_sharded_model)
    wrap_for_good(paddle_module(f"{sharding}3").GroupShardedStage3, "__init__", init_sharded_model)


def is_group_sharded(model: nn.Layer) -> bool:
    return any(kind.__name__.startswith("GroupShardedStage") for kind in type(model).__mro__)


def sharded_parts(wrapper: Any) -> tuple[nn.Layer, nn.Layer, Any, Topology]:
    """The model, wrapper, optimizer and groups of what `group_sharded_parallel` returns."""
    optimizer = vars(wrapper).get("_optim") or wrapper._sharding_optimizers[0]
    group, replicas = wrapper._group, wrapper._dp_group
    groups = {"sharding": group.nranks, "sharding_group": group, "data_group": replicas}
    topology = Topology(**groups, data=replicas.nranks if replicas else 1)
    return wrapper._layer, wrapper, optimizer, topology.beside(Topology.current())


def model_inside(wrapper: nn.Layer) -> nn.Layer:
    """The model inside any of fleet's wrappers."""
    is_wrapped = isinstance(wrapper, (MetaParallelBase, paddle.DataParallel))
    return inside_wrapper(wrapper) if is_wrapped else wrapper


def around_updates(optimizer: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    stack = ExitStack()
    for name in ("step", "minimize"):
        stack.enter_context(wrapped(optimizer, name, wrapper))
    return stack


def pipeline_all_reduces_turned_off(model: nn.Layer) -> AbstractContextManager[Any]:
    """Stops the all-reduces that a pipeline with `dp_comm_overlap` makes in the backward pass."""
    stack = ExitStack()
    if getattr(model, "_dp_comm_overlap", False):
        for buffers in model._chunk_2_comm_buffers.values():
            for buffer in buffers:
                stack.enter_context(swapped(buffer, "_comm_grads", Finished))
                stack.enter_context(swapped(buffer, "scale_grads", buffer._reset_params_checked_in))
    return stack
