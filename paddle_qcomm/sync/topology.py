"""What `fleet.init` has arranged beside data parallel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils import hybrid_parallel_util

from ..collectives.transport import ranks_of
from ..hooks.distributed import swapped
from ..paddle_compat.versions import require


def hybrid_groups() -> Any:
    return getattr(fleet.fleet, "_hcg", None)


def model_is_split() -> bool:
    """Whether ranks hold different parts of the model, under tensor or pipeline parallel."""
    groups = hybrid_groups()
    return groups is not None and (
        groups.get_model_parallel_world_size() > 1 or groups.get_pipe_parallel_world_size() > 1
    )


def is_pipelined() -> bool:
    groups = hybrid_groups()
    return groups is not None and groups.get_pipe_parallel_world_size() > 1


def is_sharded() -> bool:
    groups = hybrid_groups()
    return groups is not None and groups.get_sharding_parallel_world_size() > 1


def refuse_unsupported(model: nn.Layer, group: Any) -> None:
    """Where averaging whole gradients over `group` would give a wrong result."""
    groups = hybrid_groups()
    wrappers = [type(layer).__name__ for layer in model.sublayers(include_self=True)]
    if is_sharded() or any(name.startswith("GroupSharded") for name in wrappers):
        raise NotImplementedError(
            "GradSync cannot be used with sharding, which qcomm compresses in a Trainer only"
        )
    if groups is not None and groups.get_sep_parallel_world_size() > 1:
        raise NotImplementedError("GradSync cannot be used with sep parallel, which sums gradients")
    if group is None and model_is_split():
        raise ValueError(
            "under tensor or pipeline parallel, ranks hold different parts of the model. "
            "So pass the data-parallel `group`."
        )


def refuse_with_diloco() -> None:
    if is_sharded() or model_is_split():
        mode = "sharding" if is_sharded() else "tensor or pipeline parallel"
        raise NotImplementedError(
            f"diloco needs the whole model and optimizer on each rank, and this job uses {mode}. "
            "Turn that off, or remove `diloco`."
        )


def data_group() -> Any:
    """The ranks that hold the same part of the model as this one. None stands for all ranks."""
    return hybrid_groups().get_data_parallel_group() if model_is_split() else None


def copies_in_other_data_groups(model: nn.Layer) -> set[int]:
    """The ids of parameters that are tied across stages, or whole on each tensor-parallel rank.

    Such copies stay equal only while their gradients do, which two quantized sums cannot ensure.
    """
    if not model_is_split():
        return set()
    pipelines = [
        one for one in model.sublayers(include_self=True) if isinstance(one, PipelineLayer)
    ]
    tied = [layer for pipeline in pipelines for layer in pipeline.shared_layers.values()]
    copies = [weight for layer in tied for weight in layer.parameters()]
    if hybrid_groups().get_model_parallel_world_size() > 1:
        copies += [weight for weight in model.parameters() if not weight.is_distributed]
    return set(map(id, copies))


@contextmanager
def redirect_data_all_reduce(
    group: Any, ours: Iterable[Tensor], instead: Callable[[], None]
) -> Iterator[None]:
    """Keep our parameters out of Paddle's manual all-reduce over `group`.

    Trainers call it with recompute, master gradients, experts or hybrid parallel. Their helper is
    a closure, but every path ends in this function.
    """
    name, our_ids = "fused_allreduce_gradients_with_group", set(map(id, ours))
    require(hybrid_parallel_util, name)
    stock, our_ranks = getattr(hybrid_parallel_util, name), ranks_of(group)

    def all_but_ours(parameter_list: Iterable[Any], group: Any, *args: Any, **kwargs: Any) -> None:
        if ranks_of(group) == our_ranks:
            instead()
            if getattr(hybrid_parallel_util, name) is not stock:  # `instead` may have ended this.
                parameter_list = [one for one in parameter_list if id(one) not in our_ids]
        if parameter_list:  # Paddle 2.6 fails on an empty list.
            stock(parameter_list, group, *args, **kwargs)

    with swapped(hybrid_parallel_util, name, all_but_ours):
        yield
