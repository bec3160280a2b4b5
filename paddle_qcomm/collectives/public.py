"""The public collectives: `all_reduce`, `reduce`, `reduce_scatter` and `all_gather`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.packers import Packer, ceiling_for, packer_for, standalone_packer
from ..codecs.pieces import Matrix
from ..comm import exact
from ..comm.tasks import Finished, task_for
from ..config import ConfigLike
from ..paddle_compat import tensors
from .calls import Request
from .gather import gather_quantized
from .hierarchy import hosts_of, sum_to_all, sum_to_owners
from .pipeline import Job, run_pipelined
from .plans.bucket_size import bucket_size_for, chunk_tiles_for
from .plans.chunks import Chunk, plan_chunks
from .plans.memory_budget import budget_for_single_calls


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    sync_op: bool = True,
    *,
    codec: ConfigLike = "int8",
) -> Finished:
    """`paddle.distributed.all_reduce`, quantized. A bool tensor travels as int32.

    Args:
        tensor: Replaced by the result, which has the same bits on all ranks.
        op: SUM and AVG of fp32, fp16 and bf16 are quantized. All else is exact.
        group: The process group. By default, all ranks.
        sync_op: If false, the task can be polled. Later ops on this stream see the result anyway.
        codec: A codec's name, or any other form of a config.

    Returns:
        A task with `wait()`, `synchronize()` and `is_completed()`.

    Raises:
        TypeError: If `tensor` is no Paddle tensor.
        ValueError: If the config is bad or differs between ranks.

    Example:
        >>> qcomm.all_reduce(gradient, dist.ReduceOp.AVG, codec="int4")
    """
    return run_all_reduce(Request("all_reduce", tensor, op, group, codec), tensor, op, sync_op)


def run_all_reduce(request: Request, tensor: Tensor, op: Any, sync_op: bool) -> Finished:
    if request.transport is None:
        return Finished()
    with tensors.plain_ops():
        if request.codec is None:
            exact.exact_all_reduce(tensor, op, request.transport)
        else:
            with tensors.dense_in_place(tensor) as work:
                packer, matrix = packer_for(request.codec, [work]), Matrix.flat(work)
                sum_to_all(packer, [matrix], request.transport, request.factor, request.config)
    return task_for(tensor, sync_op)


def reduce(
    tensor: Tensor,
    dst: int,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    sync_op: bool = True,
    *,
    codec: ConfigLike = "int8",
) -> Finished:
    """`paddle.distributed.reduce`, quantized.

    Args:
        tensor: Replaced by the result on `dst`, and left as it is on the other ranks.
        dst: A global rank.
        op: SUM and AVG of fp32, fp16 and bf16 are quantized. All else is exact.
        group: The process group. By default, all ranks.
        sync_op: If false, the task can be polled. Later ops on this stream see the result anyway.
        codec: A codec's name, or any other form of a config.

    Returns:
        A task with `wait()`, `synchronize()` and `is_completed()`.

    Raises:
        TypeError: If `tensor` is no Paddle tensor.
        ValueError: If the config is bad or differs between ranks, or `dst` is not in the group.

    Example:
        >>> qcomm.reduce(gradient, dst=0)
    """
    request = Request("reduce", tensor, op, group, codec)
    if request.is_member and dst not in request.ranks:
        raise ValueError(f"dst is a global rank in the group, one of {request.ranks}, not {dst!r}")
    if request.transport is None:
        return Finished()
    transport, root = request.transport, request.ranks.index(dst)
    with tensors.plain_ops():
        if request.codec is None:
            exact.exact_reduce(tensor, root, op, transport)
        else:
            with tensors.dense_in_place(tensor) as work:
                packer, matrix = packer_for(request.codec, [work]), Matrix.flat(work)
                sum_to_owners(packer, [matrix], [root], transport, request.factor, request.config)
    return task_for(tensor, sync_op)


def reduce_scatter(
    tensor: Tensor,
    tensor_list: Sequence[Tensor] | Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    sync_op: bool = True,
    *,
    codec: ConfigLike = "int8",
) -> Finished:
    """`paddle.distributed.reduce_scatter`, quantized.

    Args:
        tensor: Receives this rank's part of the result.
        tensor_list: One part for each rank, or one tensor that holds them all.
        op: SUM and AVG of fp32, fp16 and bf16 are quantized. All else is exact.
        group: The process group. By default, all ranks.
        sync_op: If false, the task can be polled. Later ops on this stream see the result anyway.
        codec: A codec's name, or any other form of a config.

    Returns:
        A task with `wait()`, `synchronize()` and `is_completed()`.

    Raises:
        TypeError: If `tensor` is no Paddle tensor.
        ValueError: If the config is bad or differs between ranks, or a part has the wrong size.

    Example:
        >>> qcomm.reduce_scatter(shard, gradient)
    """
    request = Request("reduce_scatter", tensor, op, group, codec)
    if not request.is_member:
        return Finished()
    with tensors.plain_ops():
        whole = tensors.dense(tensor_list) if isinstance(tensor_list, Tensor) else tensor_list
        parts = _one_for_each_rank(whole, tensor, len(request.ranks))
        if request.transport is None:
            _fill([tensor], parts[:1])
        elif request.codec is None:
            exact.exact_reduce_scatter(tensor, parts, op, request.transport)
        elif hosts_of(request.transport, request.config):
            for result, *runs in exact.in_runs([tensor], parts):
                _scatter_between_hosts(request, runs, result)
        else:
            _scatter(request, parts, tensor)
    return task_for(tensor, sync_op)


def all_gather(
    tensor_list: list[Tensor] | Tensor,
    tensor: Tensor,
    group: Any = None,
    sync_op: bool = True,
    *,
    codec: ConfigLike = "int8",
) -> Finished:
    """`paddle.distributed.all_gather`, with floats quantized: also each rank's own entry.

    Args:
        tensor_list: An empty list, a tensor for each rank, or one tensor that holds them all.
        tensor: This rank's values.
        group: The process group. By default, all ranks.
        sync_op: If false, the task can be polled. Later ops on this stream see the result anyway.
        codec: A codec's name, or any other form of a config.

    Returns:
        A task with `wait()`, `synchronize()` and `is_completed()`.

    Raises:
        TypeError: If `tensor` is no Paddle tensor.
        ValueError: If the config is bad or differs between ranks, or a part has the wrong size.

    Example:
        >>> qcomm.all_gather(parts := [], activations)
    """
    request = Request("all_gather", tensor, ReduceOp.SUM, group, codec)
    if not request.is_member:
        return Finished()
    with tensors.plain_ops(), ExitStack() as stack:
        if isinstance(tensor_list, Tensor):
            tensor_list = stack.enter_context(tensors.dense_in_place(tensor_list))
        elif tensor_list == []:
            count = tensors.count_of(tensor)
            tensor_list += [
                tensors.empty(count, tensor.dtype, tensor).reshape(tensor.shape)
                for _ in request.ranks
            ]
        parts = _one_for_each_rank(tensor_list, tensor, len(request.ranks))
        if request.transport is None:
            _fill(parts[:1], [tensor])
        elif request.codec is None:
            for *runs, own in exact.in_runs(parts, [tensor]):
                _fill(runs, exact.exact_all_gather(own, request.transport))
        else:
            shards = [stack.enter_context(tensors.dense_in_place(part)) for part in parts]
            how = request.codec, request.transport, _chunks_of(request, tensor)
            jobs = gather_quantized(tensors.dense(tensor), shards, *how, decodes_own=True)
            run_pipelined(jobs, 3, request.transport.blocks)
    return task_for(tensor, sync_op)


def _scatter_between_hosts(request: Request, parts: Sequence[Tensor], result: Tensor) -> None:
    codec, transport = request.codec, request.transport
    assert codec is not None and transport is not None
    values = [tensors.dense(part) for part in parts]
    values[transport.rank] = own = tensors.copy_of(values[transport.rank])
    matrices, owners = [Matrix.flat(own)] * transport.size, range(transport.size)
    packer = packer_for(codec, values)
    sum_to_owners(packer, matrices, owners, transport, request.factor, request.config)
    _fill([result], [own])


def _scatter(request: Request, parts: Sequence[Tensor], result: Tensor) -> None:
    """Send each rank its part's payload, and store the sum of those that arrive."""
    codec, transport, factor = request.codec, request.transport, request.factor
    assert codec is not None and transport is not None
    senders = [standalone_packer(codec, [tensors.dense(part)]) for part in parts]

    def job(chunk: Chunk, receiver: Packer) -> Job:
        outgoing = paddle.concat([sender.encode(chunk.pieces, chunk.nbytes) for sender in senders])
        yield
        incoming, task = transport.all_to_all(outgoing)
        yield task
        receiver.decode(chunk.pieces, incoming, transport.size, factor, ceiling_for(factor))

    with tensors.dense_in_place(result) as work:
        receiver = standalone_packer(codec, [work])
        jobs = [job(chunk, receiver) for chunk in _chunks_of(request, result)]
        run_pipelined(jobs, 3, transport.blocks)


def _chunks_of(request: Request, part: Tensor) -> list[Chunk]:
    """One rank's part, cut so that a chunk from every rank fills a bucket."""
    codec, transport, matrix = request.codec, request.transport, Matrix.flat(part)
    assert codec is not None and transport is not None
    problem = packer_for(codec, [part]), [matrix] * transport.size, request.config, transport
    bucket_mb = bucket_size_for(*problem, budget_for_single_calls(transport)).mb
    tiles = max(1, chunk_tiles_for(codec, transport, bucket_mb, transport.size) // transport.size)
    return plan_chunks((matrix,), codec, tiles, 1, 0)


def _one_for_each_rank(given: Sequence[Tensor] | Tensor, like: Tensor, ranks: int) -> list[Tensor]:
    count = tensors.count_of(like)
    if isinstance(given, Tensor):
        if tensors.count_of(given) != ranks * count or given.dtype != like.dtype:
            raise ValueError(
                f"tensor_list must hold {ranks} x {count} values of {like.dtype}, not "
                f"{tensors.count_of(given)} of {given.dtype}"
            )
        return tensors.cut(given.reshape([ranks * count]), [count] * ranks) if count else []
    if not isinstance(given, (list, tuple)) or not all(isinstance(one, Tensor) for one in given):
        raise TypeError(
            "tensor_list is a list of Paddle tensors, or one tensor that holds them all"
        )
    found = [(tensors.count_of(tensor), tensor.dtype) for tensor in given]
    if found != [(count, like.dtype)] * ranks:
        raise ValueError(
            f"tensor_list must have {ranks} tensors, each with {count} values of {like.dtype}, "
            f"not {', '.join(f'{size} of {dtype}' for size, dtype in found) or 'none'}"
        )
    return list(given)


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        if tensors.count_of(target):
            paddle.assign(source.reshape(target.shape), target)
