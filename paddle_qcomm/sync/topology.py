"""What tensor, pipeline and sep parallel mean for a strategy."""

from __future__ import annotations

from typing import Any

from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from ..comm.transport import ranks_of
from ..paddle_compat.layers import is_expert
from ..paddle_compat.topology import Topology


def refuse_unsupported(model: nn.Layer, topology: Topology, group: Any) -> None:
    """Where averaging whole gradients over `group` would give a wrong result."""
    wrappers = [type(layer).__name__ for layer in model.sublayers(include_self=True)]
    if topology.sharding > 1 or any(name.startswith("GroupSharded") for name in wrappers):
        raise NotImplementedError(
            "whole gradients cannot be averaged under sharding. Give GradSync the sharded model "
            "and its `optimizer=`, or use `qcomm run`."
        )
    if topology.sep > 1 and ranks_of(group) != ranks_of(topology.replica_group):
        raise ValueError("under sep parallel, pass the `group` from get_dp_sep_parallel_group()")
    if group is None and topology.splits_model:
        raise ValueError(
            "under tensor or pipeline parallel, ranks hold different parts of the model. "
            "So pass the data-parallel `group`."
        )


def refuse_with_diloco(topology: Topology) -> None:
    if topology.splits_model or topology.sep > 1:
        raise NotImplementedError(
            "diloco needs the whole model on each rank, and this job uses tensor, pipeline or sep "
            "parallel. Turn that off, or remove `diloco`."
        )


def copies_in_other_data_groups(model: nn.Layer, topology: Topology) -> set[int]:
    """The ids of parameters that are tied across stages, or whole on each tensor-parallel rank.

    Such copies stay equal only while their gradients do, which two quantized sums cannot ensure.
    """
    layers = model.sublayers(include_self=True) if topology.splits_model else []
    pipelines = [layer for layer in layers if isinstance(layer, PipelineLayer)]
    tied = [layer for pipeline in pipelines for layer in pipeline.shared_layers.values()]
    copies = [weight for layer in tied for weight in layer.parameters()]
    if topology.tensor > 1:
        shared = [weight for weight in model.parameters() if not is_expert(weight)]
        copies += [weight for weight in shared if not weight.is_distributed]
    return set(map(id, copies))
