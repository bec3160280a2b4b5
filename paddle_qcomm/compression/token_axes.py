"""Finds the matrices that have a row or a column for each token: embeddings and output heads."""

from __future__ import annotations

from paddle import Tensor, nn

from ..paddle_compat.layers import last_stages


def token_axes(model: nn.Layer) -> dict[int, int]:
    """The axis that tokens lie along, by the id of each such weight.

    A pipeline's last stage holds no embedding to compare its head with, and numbers its layers
    instead of naming them. There, a head is known by its class or by its position.
    """
    layers = model.sublayers(include_self=True)
    embeddings = [layer.weight for layer in layers if _is_embedding(layer)]
    vocabulary = max((weight.shape[0] for weight in embeddings), default=0)
    widths = {weight.shape[1] for weight in embeddings}
    axes: dict[int, int] = {}
    for name, weight in model.named_parameters():
        if weight.ndim != 2:
            continue
        rows, columns = weight.shape
        is_named = "lm_head" in name
        if rows in widths and (columns == vocabulary or (is_named and columns > rows)):
            axes[id(weight)] = 1
        elif columns in widths and is_named and rows > columns:
            axes[id(weight)] = 0
    for stage in last_stages(model):
        for layer in list(filter(_has_matrix, stage.sublayers()))[-1:]:
            if layer.weight.shape[1] > layer.weight.shape[0]:
                axes[id(layer.weight)] = 1
    for layer in filter(_is_head, layers):
        for weight in layer.parameters(include_sublayers=False):
            if weight.ndim == 2 and (axis := _axis_in_head(weight, layer)) is not None:
                axes[id(weight)] = axis
    return axes | {id(weight): 0 for weight in embeddings}


def _axis_in_head(weight: Tensor, head: nn.Layer) -> int | None:
    """A head's token axis. Under tensor parallel, it may be no longer than the hidden one."""
    rows, columns = weight.shape
    if rows == columns:
        return getattr(weight, "split_axis", None)
    hidden_size = getattr(getattr(head, "config", None), "hidden_size", None)
    if hidden_size not in (rows, columns):
        hidden_size = min(rows, columns)
    return 1 if rows == hidden_size else 0


def _is_head(layer: nn.Layer) -> bool:
    """Whether its class or a base is named like `LlamaLMHead`, or PaddleFormers' `LMHead`."""
    return any(kind.__name__.endswith("LMHead") for kind in type(layer).__mro__)


def _is_embedding(layer: nn.Layer) -> bool:
    # By name too, since VocabParallelEmbedding and its like do not derive from nn.Embedding.
    named = isinstance(layer, nn.Embedding) or type(layer).__name__.endswith("Embedding")
    return named and _has_matrix(layer)


def _has_matrix(layer: nn.Layer) -> bool:
    return getattr(getattr(layer, "weight", None), "ndim", 0) == 2
