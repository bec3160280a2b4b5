"""Encodes what pipeline stages send each other.

Paddle's helper gets payloads in place of the tensors, and a description of payloads to receive. So
it still orders the sends, and splits them over the tensor-parallel ranks.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel.pp_utils.utils import PADDLE_TO_NUMBER

from ...codecs.tokens import TokenCodec
from ...collectives.pipeline import Job, finish
from ...collectives.tokens import Started
from ...comm.tasks import AllOf
from ...compression.activation_channel import ActivationChannel
from ...paddle_compat import tensors
from ...paddle_compat.activation_sites import site_of_pipeline
from .sender import Sender

_DTYPES = {number: dtype for dtype, number in PADDLE_TO_NUMBER.items()}
_WORD = 4
"""Payloads travel as int32, since Paddle's description of a tensor has no uint8."""


class _Plan(NamedTuple):
    """How one tensor travels encoded."""

    codec: TokenCodec
    shape: list[int]
    dtype: Any
    tokens: int
    nbytes: int


def send_and_receive(
    sender: Sender,
    stock: Callable[..., Any],
    tensor_send_next: Any,
    tensor_send_prev: Any,
    recv_prev: bool,
    recv_next: bool,
    **options: Any,
) -> Any:
    """Stands in for `_p2p_helper`. It returns what came from each side, and in Paddle 3 tasks."""
    site, topology = site_of_pipeline(), sender.topology
    if not (site and (channel := sender.channel_for(site, topology.pipeline_group))):
        return stock(tensor_send_next, tensor_send_prev, recv_prev, recv_next, **options)
    stage, meta = _Stage(channel, sender), copy.copy(options["send_recv_meta"])
    plans: list[Sequence[_Plan | None]] = [[], []]
    if recv_prev:
        plans[0] = stage.expect(meta, "recv", meta.recv_stop_gradient)
    if recv_next:  # Gradients have the shapes that were sent, unless a message has told others.
        plans[1] = stage.expect(meta, "recv" if options.get("dynamic_shape") else "send", None)
    payloads = stage.encoded(tensor_send_next, False), stage.encoded(tensor_send_prev, True)
    result = list(stock(*payloads, recv_prev, recv_next, **{**options, "send_recv_meta": meta}))
    arrivals: list[tuple[_Plan, Tensor, Tensor]] = []
    for side, side_plans in enumerate(plans):
        if any(side_plans):
            result[side] = _to_be_decoded(result[side], side_plans, arrivals)
    tasks = result[2] if len(result) > 2 else None
    job = _decoding(tasks or [], arrivals, payloads)
    if tasks:
        # The sender does not follow it: a wait for the device must not wait for a later stage.
        result[2] = [Started(job)]
    else:
        finish(job)
    return tuple(result)


class _Stage:
    def __init__(self, channel: ActivationChannel, sender: Sender) -> None:
        self._channel = channel
        self._compresses = channel.compresses_on(sender.topology.pipeline_group)
        self._multiple = _WORD * sender.topology.tensor

    def encoded(self, sent: Any, are_gradients: bool) -> Any:
        if sent is None:
            return None
        parts, payloads = sent if isinstance(sent, tuple) else (sent,), []
        stops = None if are_gradients or parts is not sent else [one.stop_gradient for one in parts]
        plans = self._plans([one.shape for one in parts], [one.dtype for one in parts], stops)
        for tensor, plan in zip(parts, plans):
            if plan is None:
                self._channel.note_sent_by_stock(tensors.nbytes_of(tensor))
                payloads.append(tensor)
                continue
            tokens = [(tensor.detach(), plan.tokens)]
            self._channel.note(tokens, plan.codec, plan.nbytes, tensors.nbytes_of(tensor))
            payloads.append(tensors.viewed_as(plan.codec.encode(tokens, plan.nbytes), paddle.int32))
        return tuple(payloads) if parts is sent else payloads[0]

    def expect(self, meta: Any, prefix: str, stops: Any) -> list[_Plan | None]:
        """Make `meta` describe the payloads of the tensors that it describes under that prefix."""
        names = f"{prefix}_shape_message", f"{prefix}_dtype_message"
        shapes, numbers = (getattr(meta, name) for name in names)
        if not (is_tuple := isinstance(shapes, tuple)):
            shapes, numbers, stops = [shapes], [numbers], None
        plans = self._plans(shapes, [_DTYPES[number] for number in numbers], stops)
        described = [
            ([plan.nbytes // _WORD], PADDLE_TO_NUMBER[paddle.int32]) if plan else (shape, number)
            for plan, shape, number in zip(plans, shapes, numbers)
        ]
        for name, values in zip(names, zip(*described)):
            setattr(meta, name, values if is_tuple else values[0])
        return plans

    def _plans(
        self, shapes: Sequence[list[int]], dtypes: Sequence[Any], stops: Sequence[bool] | None
    ) -> list[_Plan | None]:
        """Plans for the hidden states: the first tensor with a gradient, and those as wide.

        The others are masks, positions, router logits and losses. Both ends know all this.
        """
        plans: list[_Plan | None] = []
        width = 0
        for shape, dtype, stop in zip(shapes, dtypes, stops or [False] * len(shapes)):
            plans.append(None)
            if stop or len(shape) < 2 or not self._compresses or width not in (0, shape[-1]):
                continue
            width, tokens = shape[-1], math.prod(shape[:-1])
            if codec := self._channel.codec_for(width, dtype, tokens):
                nbytes = -(-tokens * codec.nbytes // self._multiple) * self._multiple
                plans[-1] = _Plan(codec, list(shape), dtype, tokens, nbytes)
        return plans


def _to_be_decoded(
    received: Any, plans: Sequence[_Plan | None], arrivals: list[tuple[_Plan, Tensor, Tensor]]
) -> Any:
    """What the stage gets in place of the payloads. Adds each to `arrivals`."""
    parts = list(received) if isinstance(received, tuple) else [received]
    for at, (payload, plan) in enumerate(zip(parts, plans)):
        if plan:
            parts[at] = tensor = paddle.empty(plan.shape, plan.dtype)
            tensor.stop_gradient, payload.stop_gradient = payload.stop_gradient, True
            if hasattr(payload, "key"):
                tensor.key = payload.key
            arrivals.append((plan, payload, tensor))
    return tuple(parts) if isinstance(received, tuple) else parts[0]


def _decoding(
    tasks: Sequence[Any], arrivals: Sequence[tuple[_Plan, Tensor, Tensor]], held: object
) -> Job:
    """Decodes once the tasks have ended. Until then it keeps what is `held` alive."""
    yield
    yield AllOf(tasks)
    for plan, payload, tensor in arrivals:
        plan.codec.decode(tensors.viewed_as(payload, paddle.uint8), [(tensor, plan.tokens)])
