"""Encodes the activations in a process group's collectives, and in ring attention's sends."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from ...codecs.tokens import TokenCodec
from ...collectives.pipeline import Job
from ...collectives.tokens import Started
from ...comm.tasks import AllOf, Finished
from ...compression.activation_channel import ActivationChannel
from ...paddle_compat import tensors
from ...paddle_compat.activation_sites import site_of_ring
from .calls import activation_call
from .sender import Sender


def collective(
    sender: Sender,
    method: str,
    stock: Callable[..., Any],
    process_group: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands in for one of a process group's `METHODS`."""
    call = activation_call(method, args, kwargs)
    transport = call and sender.transport_for(process_group, method.endswith("calc_stream"))
    if not (call and transport and (channel := sender.channel_for(call.site, transport.group))):
        return stock(process_group, *args, **kwargs)
    if call.is_ragged:  # Other ranks may not see that, so this one cannot fall back to stock.
        raise ValueError(
            f"{method} got tensors whose last axes differ, so they are no tokens of one width. "
            f"Set `activations` to none for the kind `{channel.kind}`."
        )
    exchange, dtype = call.exchange, call.exchange.inputs[0][0].dtype
    codec = channel.codec_for(call.width, dtype, None if exchange.sent else exchange.tokens)
    if not (codec and channel.is_worth_it(transport, codec, exchange.inputs)):
        channel.note_sent_by_stock(
            exchange.bytes_sent(call.width * tensors.size_of(dtype), transport)
        )
        return stock(process_group, *args, **kwargs)
    task = channel.start(exchange, codec, transport)
    if task and not call.is_sync:
        return sender.follow(task)
    if task:
        task.wait()
    return Finished()


def batch_of_sends(sender: Sender, stock: Callable[..., Any], p2p_op_list: Sequence[Any]) -> Any:
    """Stands in for `batch_isend_irecv`, in which each rank of a ring passes on keys and values."""
    site = site_of_ring()
    transport = site and sender.transport_for(p2p_op_list[0].group.process_group, False)
    if not (site and transport and (channel := sender.channel_for(site, transport.group))):
        return stock(p2p_op_list)
    codecs, parts = [], []
    for op in p2p_op_list:
        width = site.width_of(op.tensor.shape)
        parts.append((op.tensor, tensors.count_of(op.tensor) // width))
        codecs.append(channel.codec_for(width, op.tensor.dtype, parts[-1][1]))
    usable = [codec for codec in codecs if codec]
    if len(usable) < len(codecs) or not channel.is_worth_it(transport, usable[0], parts[:1]):
        sends = (op.tensor for op in p2p_op_list if op.op is dist.isend)
        channel.note_sent_by_stock(sum(map(tensors.nbytes_of, sends)))
        return stock(p2p_op_list)
    return [sender.follow(Started(_ring(channel, stock, p2p_op_list, usable)))]


def _ring(
    channel: ActivationChannel,
    stock: Callable[..., Any],
    ops: Sequence[Any],
    codecs: Sequence[TokenCodec],
) -> Job:
    encoded, arrivals = list(map(copy.copy, ops)), []
    for op, codec in zip(encoded, codecs):
        tensor, count = op.tensor, tensors.count_of(op.tensor) // codec.width
        if op.op is dist.isend:
            channel.note([(tensor, count)], codec, count * codec.nbytes, tensors.nbytes_of(tensor))
            op.tensor = codec.encode([(tensor, count)], count * codec.nbytes)
        else:
            op.tensor = tensors.empty(count * codec.nbytes, paddle.uint8, tensor)
            arrivals.append((codec, op.tensor, [(tensor, count)]))
    yield
    yield AllOf(stock(encoded))
    for codec, payload, parts in arrivals:
        codec.decode(payload, parts)
