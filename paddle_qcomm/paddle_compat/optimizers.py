"""An optimizer's parameters, master weights and state."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from paddle import Tensor
from paddle.optimizer import Optimizer


def parameters_in(optimizer: Any) -> Iterator[Tensor]:
    for entry in optimizer._parameter_list:
        yield from entry["params"] if isinstance(entry, dict) else [entry]


def live_optimizers() -> list[Any]:
    """All optimizers that have parameters. Paddle keeps no list, so this searches all objects."""
    found = (one for one in gc.get_objects() if issubclass(type(one), Optimizer))
    return [optimizer for optimizer in found if vars(optimizer).get("_parameter_list")]


def nested_optimizers(optimizer: Any) -> Iterator[Any]:
    """An optimizer, and each one that it wraps."""
    while optimizer is not None:
        yield optimizer
        inner = vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim")
        optimizer = None if inner is optimizer else inner


def sharding_optimizer_in(optimizer: Any) -> Any:
    """The wrapper that reduces gradients under stage 1 or `split_param`."""
    return next(
        one for one in nested_optimizers(optimizer) if hasattr(type(one), "reduce_gradients")
    )


def unfused_parameters_in(optimizer: Any) -> list[Tensor]:
    """The optimizer's parameters, also where stage 1's tensor fusion lists buffers instead."""
    for wrapper in nested_optimizers(optimizer):
        if "_origin_parameter_list" in vars(wrapper):
            return list(wrapper._origin_parameter_list)
    return list(parameters_in(optimizer))


def master_weight(optimizer: Any, parameter: Tensor, create: bool = False) -> Tensor | None:
    if create:
        optimizer._create_master_weight(parameter)
    return getattr(optimizer, "_master_weights", {}).get(parameter.name)


def state_without_masters(optimizer: Any) -> dict[str, Any]:
    # Paddle 2.6 leaves out what has been loaded but not yet used.
    unused = {} if optimizer._accumulators else optimizer._accumulators_holder
    state = {**unused, **optimizer.state_dict()}
    return {key: value for key, value in state.items() if key != "master_weights"}
