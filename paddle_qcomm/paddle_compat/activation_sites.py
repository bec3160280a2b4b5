"""Tells by the call stack whether a collective carries the activations of a training step.

Every rank of a call runs the same code, so all find the same answer without a message.
"""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle import nn

from ..config.names import ACTIVATION_KINDS
from .collective_calls import kind_in

PIPELINE_MODULES = tuple(
    f"{package}.pp_utils.{module}"
    for package in ("paddle.distributed.fleet.meta_parallel", "paddlefleet.pipeline_parallel")
    for module in ("p2p_communication", "four_directions_p2p_communication")
)
"""The modules whose `_p2p_helper` makes all sends between stages."""

_PASSES = "forward", "backward"
_GATHERS_AND_SUMS = (
    # The end of a module's name, its functions beside `_PASSES`, and the kind. Their other
    # functions send logits, router weights or the gradients of weights.
    ("fleet.layers.mpu.mp_ops", "", "tensor"),
    ("fleet.layers.mpu.mp_layers", "", "tensor"),
    ("sequence_parallel_utils", "all_gather reduce_scatter", "tensor"),
    ("paddlefleet.tensor_parallel.layers", "", "tensor"),
    (
        "paddlefleet.tensor_parallel.mappings",
        "_reduce _gather_along_first_dim _reduce_scatter_along_first_dim",
        "tensor",
    ),
    ("moe.all_gather", "allgather_async reduce_scatter_async", "experts"),
    ("moe.moe_all_gather_layer", "allgather_async reduce_scatter_async", "experts"),
    (
        "paddlefleet.context_parallel_utils",
        "all_gather_balance reduce_scatter_any_axis reduce_scatter_any_axis_balance",
        "context",
    ),
)
_WITH_HEADS = "ring_flash_attention", "paddlefleet.context_parallel_utils"
"""The modules whose tensors of four axes are batch, sequence, heads and a head's width."""
_PLUMBING = (
    "paddle.distributed.communication.",
    "paddle_qcomm.hooks.",
    "paddle_qcomm.sync.traffic",
    "paddle_qcomm.cli.profile.profiler",
)
_EXACT_MODULES = re.compile(
    r"paddle(nlp|formers|fleet)\.(.*[._])?(gate|router|criterion|loss)([._]|$)"
)
_EXACT_LAYERS = re.compile(r"Gate$|Router|Criterion|Loss$|LossLayer$")
_NO_TRAINING = frozenset(["generate", "eval_batch", "prediction_step", "evaluation_loop"])
_EXACT_FUNCTIONS = _NO_TRAINING | {"a2a_fn"}
"""ERNIE's `a2a_fn` sends fp8 tokens and their scales, each of which multiplies 128 values."""
_UNREACHED = (
    (
        "experts",
        re.compile(r"DeepE[Pp]|HybridEP|FlexToken"),
        "DeepEP, which has kernels of its own. `moe_token_dispatcher_type: alltoall` avoids it",
    ),
    ("experts", re.compile(r"^paddle\.incubate\..*MoELayer"), "Paddle's own MoELayer"),
    ("tensor", re.compile(r"MC2"), "the fused MC2 layers"),
    (
        "tensor",
        re.compile(r"(ernie_pretrain|ernie4_5_moe_vl)\..*SequenceParallelLinear"),
        "ERNIE's own sequence parallel",
    ),
)
_MARK = "qcomm_is_exact"
_CONTEXT = paddle.base.core.eager.PyLayer


class Site(NamedTuple):
    """A place that sends activations."""

    kind: str
    """Empty for an all-to-all in code that we do not know."""
    has_heads: bool = False
    is_in_layer: bool = False
    """Whether a layer has told us that it trains. Otherwise only the model can tell."""

    def width_of(self, shape: list[int]) -> int:
        """The values of one token."""
        return shape[-1] * (shape[-2] if self.has_heads and len(shape) == 4 else 1)


def site_of_collective(is_all_to_all: bool) -> Site | None:
    """The site of the collective that is being called. None if it must stay exact.

    Activations travel in an autograd function. Any all-to-all there counts. A gather or a sum may
    as well be a loss's, so only the known ones count.
    """
    frame = _first_caller()
    site = _place(frame.f_globals.get("__name__", ""), frame.f_code.co_name, is_all_to_all)
    return _in_training(frame, site, needs_autograd=True) if site else None


def site_of_ring() -> Site | None:
    """The site of a batch of sends, if ring attention makes it."""
    frame = _first_caller()
    if not frame.f_globals.get("__name__", "").endswith("ring_flash_attention"):
        return None
    return _in_training(frame, Site("context", has_heads=True), needs_autograd=False)


def site_of_pipeline() -> Site | None:
    return None if _evaluates(sys._getframe()) else Site("pipeline")


def unreached_paths(model: nn.Layer) -> list[tuple[str, str]]:
    """The kind and the name of each way in which the model sends activations past our hooks."""
    layers = model.sublayers(include_self=True)
    kinds = {type(part) for layer in layers for part in (layer, *vars(layer).values())}
    names = [f"{kind.__module__}.{kind.__name__}" for kind in kinds]
    found = [(kind, path) for kind, known, path in _UNREACHED if any(map(known.search, names))]
    if any(getattr(layer, "_use_dualpipev", False) for layer in layers):
        found.append(("pipeline", "DualPipeV, which orders its sends by DeepEP's events"))
    return found


def _first_caller() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame


@lru_cache(maxsize=1024)
def _place(module: str, function: str, is_all_to_all: bool) -> Site | None:
    has_heads = module.endswith(_WITH_HEADS)
    if is_all_to_all and not module.startswith("paddle_qcomm."):
        kind = kind_in(module, function)
        # Megatron's all-to-all serves experts too, so its group tells the kind.
        return Site(kind if kind in ACTIVATION_KINDS and kind != "tensor" else "", has_heads)
    for ending, functions, kind in _GATHERS_AND_SUMS:
        if module.endswith(ending) and function in (*_PASSES, *functions.split()):
            return Site(kind, has_heads)
    return None


def _in_training(frame: FrameType | None, site: Site, needs_autograd: bool) -> Site | None:
    """The site, unless it is in a router, a loss or an evaluation.

    Only the frames inside the nearest layer tell of routers and losses, since recompute repeats no
    others. A backward pass has none of them, so the forward pass leaves it a mark.
    """
    contexts: list[Any] = []
    is_exact = is_in_layer = is_differentiated = False
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        is_exact = is_exact or _is_exact_module(module) or code.co_name in _EXACT_FUNCTIONS
        if code.co_name in _PASSES and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, _CONTEXT):
                is_recompute = "recompute" in module
                is_differentiated = is_differentiated or not is_recompute
                if code.co_name == "backward":
                    is_exact = is_exact or getattr(owner, _MARK, False)
                    break
                contexts += [] if is_recompute else [owner]  # It repeats other calls too.
            elif isinstance(owner, nn.Layer):
                is_exact = is_exact or not owner.training or _is_exact_layer(type(owner).__name__)
                is_exact, is_in_layer = is_exact or _evaluates(frame), True
                break
        frame = frame.f_back
    if is_exact:
        for context in contexts:
            setattr(context, _MARK, True)
    if is_exact or (needs_autograd and not is_differentiated):
        return None
    return Site(site.kind, site.has_heads, is_in_layer)


def _evaluates(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in _NO_TRAINING:
        frame = frame.f_back
    return frame is not None


@lru_cache(maxsize=1024)
def _is_exact_module(module: str) -> bool:
    return bool(_EXACT_MODULES.match(module))


@lru_cache(maxsize=1024)
def _is_exact_layer(name: str) -> bool:
    return bool(_EXACT_LAYERS.search(name))
