"""Exact collectives, for dtypes and ops that some CCL cannot take as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..paddle_compat import tensors
from .transport import Transport

# Some CCLs have no bool, and Gloo exits the process on int16.
_SENT_AS = {paddle.bool: paddle.int32, paddle.int16: paddle.int32}
# Gloo's fp16 arithmetic returns inf.
_REDUCED_AS = {**_SENT_AS, paddle.float16: paddle.float32, paddle.bfloat16: paddle.float32}


@contextmanager
def sendable(tensor: Tensor, wire_dtypes: dict[Any, Any] = _SENT_AS) -> Iterator[Tensor]:
    """A form of the tensor that every CCL takes, whose changes reach the tensor."""
    if tensor.dtype in wire_dtypes:
        wide = _widened(tensor, wire_dtypes)
        yield wide
        paddle.assign(wide.astype(tensor.dtype), tensor)
    else:
        with tensors.dense_in_place(tensor) as work:
            yield work


def exact_all_reduce(tensor: Tensor, op: Any, transport: Transport) -> None:
    with sendable(tensor, _REDUCED_AS) as work:
        transport.all_reduce(work, _op_on_wire(op, tensor.dtype))
        _finish_average(work, op, tensor.dtype, transport.size)


def exact_reduce(tensor: Tensor, root: int, op: Any, transport: Transport) -> None:
    # On a copy, since a CCL may leave partial sums on the other ranks.
    work = tensors.copy_of(_widened(tensor, _REDUCED_AS))
    transport.reduce(work, root, _op_on_wire(op, tensor.dtype))
    if transport.rank == root:
        _finish_average(work, op, tensor.dtype, transport.size)
        paddle.assign(work.astype(tensor.dtype), tensor)


def exact_reduce_scatter(
    tensor: Tensor, parts: Sequence[Tensor], op: Any, transport: Transport
) -> None:
    whole = paddle.concat([_widened(part, _REDUCED_AS).reshape([-1]) for part in parts])
    shard = transport.reduce_scatter(whole, _op_on_wire(op, tensor.dtype))
    _finish_average(shard, op, tensor.dtype, transport.size)
    paddle.assign(shard.astype(tensor.dtype).reshape(tensor.shape), tensor)


def exact_all_gather(tensor: Tensor, transport: Transport) -> list[Tensor]:
    """Each rank's values, flat."""
    part = _widened(tensor, _SENT_AS).reshape([-1])
    whole, task = transport.all_gather(part)
    task.wait()
    whole = whole.astype(tensor.dtype)
    return [transport.shard(whole, rank) for rank in range(transport.size)]


def exact_broadcast(tensor: Tensor, transport: Transport) -> None:
    if tensors.count_of(tensor):
        with sendable(tensor) as work:
            transport.broadcast(work)


def reduce_in_buckets(
    values: Sequence[Tensor], op: Any, transport: Transport, bucket_mb: float
) -> None:
    for bucket in _buckets(values, bucket_mb * 2**20):
        if len(bucket) == 1:
            exact_all_reduce(bucket[0], op, transport)
            continue
        fused = paddle.concat([tensor.reshape([-1]) for tensor in bucket])
        exact_all_reduce(fused, op, transport)
        start = 0
        for tensor in bucket:
            stop = start + tensors.count_of(tensor)
            paddle.assign(tensors.narrow(fused, start, stop).reshape(tensor.shape), tensor)
            start = stop


def _buckets(values: Sequence[Tensor], limit: float) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in values):
        bucket: list[Tensor] = []
        filled = 0
        for tensor in (tensor for tensor in values if tensor.dtype == dtype):
            size = tensors.nbytes_of(tensor)
            if bucket and filled + size > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += size
        yield bucket


def _widened(tensor: Tensor, wire_dtypes: dict[Any, Any]) -> Tensor:
    return tensors.dense(tensor).astype(wire_dtypes.get(tensor.dtype, tensor.dtype))


def _op_on_wire(op: Any, dtype: Any) -> Any:
    if dtype == paddle.bool:
        return ReduceOp.MIN if op in (ReduceOp.MIN, ReduceOp.PROD) else ReduceOp.MAX
    return ReduceOp.SUM if op == ReduceOp.AVG else op  # Gloo and BKCL have no AVG.


def _finish_average(total: Tensor, op: Any, dtype: Any, ranks: int) -> None:
    if op != ReduceOp.AVG or dtype == paddle.bool:
        return
    if total.is_floating_point() or total.is_complex():
        total.scale_(1 / ranks)
    else:
        paddle.assign(total // ranks, total)
