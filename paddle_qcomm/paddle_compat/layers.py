"""A model's parameters and buffers, and where their gradients live."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .versions import require


def gradient_of(parameter: Tensor) -> Tensor | None:
    """The master gradient where the parameter keeps one, else the plain one."""
    master = getattr(parameter, "main_grad", None)
    return parameter.grad if master is None else master


def widen_gradient(parameter: Tensor) -> None:
    """Casts the gradient to fp32, as `amp.decorate(master_grad=True)` does after each pass."""
    require(paddle.base.core.eager, "set_master_grads")
    paddle.base.core.eager.set_master_grads([parameter])


def inside_wrapper(wrapper: nn.Layer) -> nn.Layer:
    """The model in a `paddle.DataParallel`, or in one of fleet's wrappers."""
    require(wrapper, "_layers")
    return wrapper._layers


def is_never_synced(tensor: Tensor) -> bool:
    return getattr(tensor, "no_sync", False)


def is_expert(tensor: Tensor) -> bool:
    """Whether only some ranks hold the tensor. Sharding gives such a weight a group of its own."""
    color = getattr(tensor, "color", None)
    return is_never_synced(tensor) or (isinstance(color, dict) and "group" in color)


def shared_state(model: nn.Layer) -> dict[str, Tensor]:
    """The parameters and saved buffers that all ranks must start from, each once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model._obtain_parameters_buffers().items():
        if not is_expert(tensor):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def expert_lists(model: nn.Layer) -> list[str]:
    """The names of the lists of layers in which each rank holds other experts.

    Both trainers leave the experts of other ranks as None there.
    """
    return [
        name
        for name, layer in model.named_sublayers()
        if any(child is None for child in layer._sub_layers.values())
        and all(key.isdigit() for key in layer._sub_layers)
    ]


def last_stages(model: nn.Layer) -> list[nn.Layer]:
    """The pipelines in the model of which this rank holds the end."""
    return [
        layer
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, PipelineLayer) and layer._stage_id == layer._num_stages - 1
    ]


def parameters_by_every_name(layer: nn.Layer, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields each parameter under each name, where `named_parameters` names a tied weight once."""
    for name, tensor in layer._parameters.items():
        yield prefix + name, tensor
    for name, child in layer._sub_layers.items():
        if child is not None:
            yield from parameters_by_every_name(child, f"{prefix}{name}.")


def sparse_weights(model: nn.Layer) -> dict[str, Tensor]:
    """The trained weights of `Embedding(sparse=True)`, by their layers' names."""
    layers = model.named_sublayers(include_self=True)
    sparse = {name: layer.weight for name, layer in layers if getattr(layer, "_sparse", False)}
    return {name: weight for name, weight in sparse.items() if not weight.stop_gradient}
