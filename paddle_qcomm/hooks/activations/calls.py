"""Reads the calls on a process group that can carry activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ...collectives.tokens import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, Exchange
from ...paddle_compat import tensors
from ...paddle_compat.activation_sites import Site, site_of_collective

_SUM = paddle.base.core.ReduceOp.SUM


class _Arguments(NamedTuple):
    operation: str
    target: Any
    source: Any
    """A tensor or a list of tensors, as is `target`."""
    is_sync: bool
    op: Any = _SUM
    received: Sequence[int] = ()
    sent: Sequence[int] = ()


class ActivationCall(NamedTuple):
    site: Site
    exchange: Exchange
    width: int
    is_sync: bool
    is_ragged: bool
    """Whether the tensors of a list differ in their width."""


def _all_reduce(tensor: Any, op: Any = _SUM, sync_op: bool = True) -> _Arguments:
    return _Arguments(ALL_REDUCE, tensor, tensor, sync_op, op)


def _all_gather(out: Any, source: Any, sync_op: bool = True) -> _Arguments:
    return _Arguments(ALL_GATHER, out, source, sync_op)


def _either_all_gather(first: Any, second: Any, sync_op: bool | None = None) -> _Arguments:
    """With two arguments, Paddle takes the input first, and only starts the call."""
    if sync_op is None:
        return _all_gather(second, first, False)
    return _all_gather(first, second, sync_op)


def _reduce_scatter(out: Any, source: Any, op: Any, sync_op: bool = True) -> _Arguments:
    return _Arguments(REDUCE_SCATTER, out, source, sync_op, op)


def _all_to_all(out: Any, source: Any, sync_op: bool = True) -> _Arguments:
    return _Arguments(ALL_TO_ALL, out, source, sync_op)


def _all_to_all_single(
    out: Any, source: Any, out_sizes: Sequence[int], in_sizes: Sequence[int], sync_op: bool = True
) -> _Arguments:
    return _Arguments(ALL_TO_ALL, out, source, sync_op, _SUM, out_sizes, in_sizes)


_Reader = Callable[..., _Arguments]
_ON_EITHER_STREAM: dict[str, _Reader] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter,
    "all_to_all": _all_to_all,
    "all_to_all_tensor": _all_to_all,
    "all_to_all_single": _all_to_all_single,
}
METHODS: dict[str, _Reader] = {
    **{f"{name}_on_calc_stream": reader for name, reader in _ON_EITHER_STREAM.items()},
    **_ON_EITHER_STREAM,
    "all_gather": _either_all_gather,
}


def activation_call(
    method: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> ActivationCall | None:
    """What a call of one of the `METHODS` sends, if that is the activations of a training step."""
    given = METHODS[method](*args, **kwargs)
    sources = given.source if isinstance(given.source, (list, tuple)) else [given.source]
    if not sources or sources[0].dtype not in tensors.ELEMENTS or given.op != _SUM:
        return None
    targets = given.target if isinstance(given.target, (list, tuple)) else [given.target]
    # A rank without tokens may pass a tensor that lacks their axes.
    shapes = (one.shape for one in (*sources, *targets))
    shape: list[int] = next((one for one in shapes if one not in ([], [0])), [])
    if len(shape) < 2 or not (site := site_of_collective(given.operation == ALL_TO_ALL)):
        return None
    if not (width := site.width_of(shape)):
        return None
    if bool(len(given.sent)) != bool(len(given.received)):
        raise ValueError("under `activations`, an all-to-all needs both lists of splits or neither")
    sent = received = list[int]()
    if len(given.sent):
        per_row = math.prod(shape[1:]) // width
        sent = [per_row * rows for rows in map(int, given.sent)]
        received = [per_row * rows for rows in map(int, given.received)]
        inputs, outputs = [(sources[0], sum(sent))], [(targets[0], sum(received))]
    else:
        inputs, outputs = _tokens_in(sources, width), _tokens_in(targets, width)
        if given.operation == ALL_TO_ALL and len(sources) > 1:
            sent, received = ([count for _, count in parts] for parts in (inputs, outputs))
    exchange = Exchange(given.operation, inputs, outputs, sent, received)
    listed = (one for parts in (sources, targets) if len(parts) > 1 for one in parts)
    is_ragged = any(tensors.count_of(one) and site.width_of(one.shape) != width for one in listed)
    return ActivationCall(site, exchange, width, given.is_sync, is_ragged)


def _tokens_in(parts: Sequence[Tensor], width: int) -> list[tuple[Tensor, int]]:
    return [(part, tensors.count_of(part) // width) for part in parts]
