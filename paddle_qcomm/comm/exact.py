"""Exact collectives, for dtypes and ops that some CCL cannot take as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..paddle_compat import tensors
from .transport import Transport

Item = TypeVar("Item")

# Some CCLs have no bool, and Gloo exits the process on int16.
_SENT_AS = {paddle.bool: paddle.int32, paddle.int16: paddle.int32}
# Gloo's fp16 arithmetic returns inf.
_REDUCED_AS = {**_SENT_AS, paddle.float16: paddle.float32, paddle.bfloat16: paddle.float32}
# For all tensors together. It is fixed, since a CCL's order of adding may depend on the size.
_RUN_VALUES = 1 << 23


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


def in_runs(targets: Sequence[Tensor], sources: Sequence[Tensor] = ()) -> Iterator[list[Tensor]]:
    """The same run of values of each tensor, so that a copy of a run is small.

    The tensors are of one size. What is written to a target's run reaches the target.
    """
    count, most = tensors.count_of(targets[0]), _RUN_VALUES // len([*targets, *sources])
    if count <= most:
        yield [*targets, *sources]
        return
    with ExitStack() as stack:
        dense = [stack.enter_context(tensors.dense_in_place(target)) for target in targets]
        flat = [tensor.reshape([-1]) for tensor in (*dense, *map(tensors.dense, sources))]
        for start in range(0, count, most):
            yield [tensors.narrow(tensor, start, min(start + most, count)) for tensor in flat]


def exact_all_reduce(tensor: Tensor, op: Any, transport: Transport) -> None:
    for (run,) in in_runs([tensor]) if tensor.dtype in _REDUCED_AS else [[tensor]]:
        with sendable(run, _REDUCED_AS) as work:
            transport.all_reduce(work, _op_on_wire(op, tensor.dtype))
            _finish_average(work, op, tensor.dtype, transport.size)


def exact_reduce(tensor: Tensor, root: int, op: Any, transport: Transport) -> None:
    for (run,) in in_runs([tensor]):
        # On a copy, since a CCL may leave partial sums on the other ranks.
        work = tensors.copy_of(_widened(run, _REDUCED_AS))
        transport.reduce(work, root, _op_on_wire(op, tensor.dtype))
        if transport.rank == root:
            _finish_average(work, op, tensor.dtype, transport.size)
            paddle.assign(work.astype(tensor.dtype), run)


def exact_reduce_scatter(
    tensor: Tensor, parts: Sequence[Tensor], op: Any, transport: Transport
) -> None:
    for result, *runs in in_runs([tensor], parts):
        whole = paddle.concat([_widened(run, _REDUCED_AS).reshape([-1]) for run in runs])
        shard = transport.reduce_scatter(whole, _op_on_wire(op, tensor.dtype))
        _finish_average(shard, op, tensor.dtype, transport.size)
        paddle.assign(shard.astype(tensor.dtype).reshape(result.shape), result)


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
    values: Sequence[Tensor],
    op: Any,
    transport: Transport,
    bucket_mb: float,
    all_reduce: Callable[[Tensor, Any, Transport], None] = exact_all_reduce,
) -> None:
    for dtype in dict.fromkeys(tensor.dtype for tensor in values):
        alike = [tensor for tensor in values if tensor.dtype == dtype]
        for bucket in in_batches(alike, map(tensors.nbytes_of, alike), bucket_mb * 2**20):
            if len(bucket) == 1:
                all_reduce(bucket[0], op, transport)
                continue
            fused = paddle.concat([tensor.reshape([-1]) for tensor in bucket])
            all_reduce(fused, op, transport)
            for tensor, run in zip(bucket, tensors.cut(fused, list(map(tensors.count_of, bucket)))):
                paddle.assign(run.reshape(tensor.shape), tensor)


def in_batches(items: Iterable[Item], sizes: Iterable[int], limit: float) -> Iterator[list[Item]]:
    """The items in order, in batches that pass the limit only if they hold a single one."""
    batch: list[Item] = []
    filled = 0
    for item, size in zip(items, sizes):
        if batch and filled + size > limit:
            yield batch
            batch, filled = [], 0
        batch.append(item)
        filled += size
    yield batch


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
