"""Records what Paddle's own calls send in one step, and how long the step waits for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..codecs.tokens import token_codec
from ..comm.tasks import TimedTask
from ..compression.activation_channel import is_worth_encoding
from ..compression.parameters import Parameter
from ..hooks.activations.calls import METHODS, activation_call
from ..paddle_compat import tensors
from ..paddle_compat.collective_calls import (
    Call,
    describe_call,
    group_of,
    kind_by_group,
    kind_of_caller,
)
from ..paddle_compat.stopwatch import Stopwatch


class Lane(NamedTuple):
    """One kind of traffic between some ranks, by one route."""

    kind: str
    ranks: tuple[int, ...]
    route: str
    """A `Call`'s route, or `reducer`, stage 3's `layers`, or a loop's sums `by hand`."""

    @classmethod
    def parse(cls, told: Sequence[Any]) -> Lane:
        """From the lists that JSON makes of it."""
        return cls(told[0], tuple(told[1]), told[2])


@dataclass
class Tokens:
    """The part of a flow that `activations: int8` would encode, and the largest of its calls."""

    sent: float = 0.0
    count: int = 0
    width: int = 0
    dtype: Any = None

    def add(self, sent: float, count: int, width: int, dtype: Any) -> None:
        if dtype in tensors.ELEMENTS and is_worth_encoding(
            token_codec("int8", width), dtype, count
        ):
            self.sent += sent
            if count * width > self.count * self.width:
                self.count, self.width, self.dtype = count, width, dtype


@dataclass
class Flow:
    """What a lane moves in a step, on this rank."""

    group: Any
    stopwatch: Stopwatch
    sent: float = 0.0
    values: float = 0.0
    """The values among the bytes sent."""
    dtype: Any = None
    tokens: Tokens = field(default_factory=Tokens)
    syncs: int = 0
    """The backward passes in which a reducer has sent."""


class StepTraffic:
    """One step's flows. It knows a loop's own sums by the gradients of `trained`."""

    def __init__(self, is_timed: bool, trained: Collection[Tensor] = ()) -> None:
        self._is_timed, self._trained = is_timed, trained
        self._addresses: set[int] = set()
        self._on_device = paddle.get_device() != "cpu"
        self.flows: dict[Lane, Flow] = {}
        self.backward = Stopwatch(self._on_device)
        """Times the backward passes in which the reducer sends."""

    def call(
        self, method: str, stock: Callable[..., Any], process_group: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Make a call on a process group, and record it unless it is one of qcomm's."""
        group, kind = _group_of(process_group), kind_of_caller()
        if group is None or group.nranks < 2 or kind == "qcomm":
            return stock(process_group, *args, **kwargs)
        call = describe_call(method, group.rank, group.nranks, [*args, *kwargs.values()])
        flow = self._flow(self._lane_of(call, kind, group), group)
        if call.tensor is not None:
            _add(flow, call.sent, call.tensor.dtype, call.tensor.element_size())
        if self._is_timed and call.tensor is not None:
            _add_tokens(flow.tokens, call, kind, method, args, kwargs)
        with self._timed(flow):
            task = stock(process_group, *args, **kwargs)
        # Gloo's calls return when they are done.
        is_pending = self._is_timed and self._on_device and task is not None
        return TimedTask(task, flow.stopwatch.running) if is_pending else task

    def reducing(self, group: Any, dtype: Any, nbytes: int) -> AbstractContextManager[None]:
        """A block around a hook of the reducer. Its first in a backward pass brings the bytes."""
        flow = self._flow(Lane("gradients", tuple(group.ranks), "reducer"), group)
        if nbytes:
            flow.syncs += 1
            sent = 2 * (group.nranks - 1) / group.nranks * nbytes
            _add(flow, sent, dtype, paddle.base.core.size_of_dtype(dtype))
        return self._timed(flow)

    def gathering_rows(self, group: Any, nbytes: int) -> AbstractContextManager[None]:
        """A block around the reducer's hook on a sparse gradient, whose rows go to every rank."""
        flow = self._flow(Lane("other", tuple(group.ranks), "shards"), group)
        flow.sent += (group.nranks - 1) * nbytes
        return self._timed(flow)

    def _timed(self, flow: Flow) -> AbstractContextManager[None]:
        return flow.stopwatch.running() if self._is_timed else nullcontext()

    def _flow(self, lane: Lane, group: Any) -> Flow:
        if lane not in self.flows:
            self.flows[lane] = Flow(group, Stopwatch(self._on_device))
        return self.flows[lane]

    def _lane_of(self, call: Call, kind: str, group: Any) -> Lane:
        ranks, route = tuple(group.ranks), call.route
        if kind == "layers":
            return Lane("weights", ranks, kind)
        if kind in ("gradients", "weights"):
            return Lane(kind, ranks, route if route == "all-reduce" else "shards")
        if call.peer is not None:
            pair = sorted([dist.get_rank(), ranks[call.peer]])
            return Lane(kind or "pipeline", tuple(pair), route)
        if not kind and route == "all-reduce" and self._is_gradient(call):
            return Lane("gradients", ranks, "by hand")
        return Lane(kind or kind_by_group(ranks, route), ranks, route)

    def _is_gradient(self, call: Call) -> bool:
        tensor = call.tensor
        if tensor is None or not tensor.ndim or not _is_dense(tensor):
            return False
        # A gradient that was freed comes back at another address.
        if tensor.data_ptr() not in self._addresses:
            alike = (weight for weight in self._trained if weight.shape == tensor.shape)
            gradients = (Parameter((), weight, None).gradient for weight in alike)
            self._addresses.update(
                one.data_ptr() for one in gradients if one is not None and _is_dense(one)
            )
        return tensor.data_ptr() in self._addresses


_group_of = lru_cache(maxsize=256)(group_of)


def _is_dense(tensor: Tensor) -> bool:
    return not tensor.is_selected_rows() and tensors.has_memory(tensor)


def _add(flow: Flow, sent: float, dtype: Any, element_size: int) -> None:
    if sent > flow.sent or flow.dtype is None:
        flow.dtype = dtype
    flow.sent += sent
    flow.values += sent / element_size


def _add_tokens(
    tokens: Tokens, call: Call, kind: str, method: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    assert call.tensor is not None
    shape, dtype = call.tensor.shape, call.tensor.dtype
    if method in METHODS and (found := activation_call(method, args, kwargs)):
        tokens.add(call.sent, found.exchange.tokens, found.width, dtype)
    # Here a stage's tensors come one by one. Those with four axes are masks, or else a ring's.
    elif call.route == "send" and len(shape) in {"pipeline": (2, 3), "context": (4,)}.get(kind, ()):
        width = math.prod(shape[2:]) if kind == "context" else shape[-1]
        tokens.add(call.sent, math.prod(shape) // width, width, dtype)
