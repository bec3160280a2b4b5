"""Small agreements between ranks, sent as int32 and uint8."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..paddle_compat import tensors
from .rank_names import name_ranks
from .transport import Transport


def any_rank(flag: bool, group: Any = None) -> bool:
    """Combine a flag over the ranks, as int32. Every rank of the group must call it.

    Args:
        flag: This rank's answer.
        group: The process group. By default, all ranks.

    Returns:
        Whether `flag` is true on at least one rank.

    Raises:
        RuntimeError: If a job of several ranks has not called `init_parallel_env()`.

    Example:
        >>> stop = qcomm.any_rank(time.time() > deadline)
    """
    return bool(largest([bool(flag)], Transport.of(group))[0])


def all_ranks(flag: bool, group: Any = None) -> bool:
    """Combine a flag over the ranks, as int32. Every rank of the group must call it.

    Args:
        flag: This rank's answer.
        group: The process group. By default, all ranks.

    Returns:
        Whether `flag` is true on every rank.

    Raises:
        RuntimeError: If a job of several ranks has not called `init_parallel_env()`.

    Example:
        >>> can_resume = qcomm.all_ranks(checkpoint.exists())
    """
    return not any_rank(not flag, group)


def largest(numbers: Sequence[int], transport: Transport | None, *more: Tensor) -> list[int]:
    """The maximum of each number over the ranks. `more` are further int32 values, on the device."""
    if transport is None:
        return list(numbers)
    return largest_of(np.asarray(numbers, np.int32), transport, *more).tolist()


def largest_of(numbers: np.ndarray, transport: Transport, *more: Tensor) -> np.ndarray:
    parts = [tensors.to_device(numbers.astype(np.int32))] if len(numbers) else []
    mine = paddle.concat([*parts, *(part.reshape([-1]) for part in more)]) if more else parts[0]
    transport.all_reduce(mine, ReduceOp.MAX)
    return tensors.to_host(mine)


def largest_bytes(mine: Tensor, transport: Transport) -> np.ndarray:
    """The maximum of each byte over the ranks."""
    if transport.backend in ("gloo", "nccl"):
        transport.all_reduce(mine, ReduceOp.MAX)
        return tensors.to_host(mine)
    # Other CCLs move bytes, but may not compute with them.
    count, ranks = mine.shape[0], transport.size
    outgoing = tensors.padded(mine, -(-count // (4 * ranks)) * 4 * ranks)
    incoming, task = transport.all_to_all(outgoing)
    task.wait()
    shard = incoming.astype("float32").reshape([ranks, -1]).max(axis=0).astype("uint8")
    whole, task = transport.all_gather(shard)
    task.wait()
    return tensors.to_host(whole)[:count]


def gather_json(value: Any, transport: Transport) -> list[Any]:
    """Each rank's value, in rank order."""
    text = json.dumps(value).encode()
    (size,) = largest([len(text)], transport)
    mine = tensors.to_device(np.frombuffer(text.ljust(size), np.uint8))
    gathered, task = transport.all_gather(mine)
    task.wait()
    return [json.loads(row.tobytes()) for row in tensors.to_host(gathered).reshape(-1, size)]


def same_on_all_ranks(values: Iterable[Tensor], transport: Transport) -> bool:
    return len(set(gather_json(checksum_of(values), transport))) == 1


def checksum_of(values: Iterable[Tensor], prefix: bytes = b"") -> int:
    checksum = zlib.crc32(prefix)
    for tensor in values:
        checksum = zlib.crc32(tensors.to_host(tensor).tobytes(), checksum)
    return checksum


def by_rank(statements: Sequence[str], ranks: Sequence[int]) -> str:
    """Each distinct statement once, after the ranks that made it. Empty ones are left out."""
    groups: dict[str, list[int]] = {}
    for rank, statement in zip(ranks, statements):
        if statement:
            groups.setdefault(statement, []).append(rank)
    return "; ".join(f"{name_ranks(members)}: {statement}" for statement, members in groups.items())
