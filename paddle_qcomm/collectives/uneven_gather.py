"""Gives every rank each owner's payloads, whose sizes all ranks know."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from ..codecs.views import Run, Views
from ..comm.tasks import Finished
from ..comm.transport import Transport
from ..paddle_compat import tensors
from .pipeline import Job, run_pipelined
from .plans.chunks import divide_up

Pass = Callable[[Sequence[int], Views], None]
"""Takes the numbers of some payloads, and their bytes."""

_PADDING_SHARE = 1 / 32
_PADDING_BYTES = 256
"""Times the cube of the ranks: what their broadcasts, each around a whole ring, would cost."""


def gather_payloads(
    owners: Sequence[int],
    sizes: Sequence[int],
    encode: Pass,
    decode: Pass,
    transport: Transport,
    device_of: Tensor,
    round_bytes: int,
    limit: int,
) -> int:
    """`encode` fills this rank's payloads, which start as zeros, and `decode` gets the others'.

    Sizes are multiples of 4. A round holds about `round_bytes` from each owner. Padding never takes
    the total past `limit`. Returns the bytes of all owners, with that padding.
    """
    ranks, total, jobs = transport.size, sum(sizes), []
    for by_owner in _rounds(owners, sizes, ranks, round_bytes):
        widths = [sum(sizes[number] for number in numbers) for numbers in by_owner]
        padding = ranks * max(widths) - sum(widths)
        is_cheap = padding <= max(sum(widths) * _PADDING_SHARE, _PADDING_BYTES * ranks**3)
        if is_cheap and total + padding <= limit:
            widths, total = [max(widths)] * ranks, total + padding
        jobs.append(_job(by_owner, widths, sizes, encode, decode, transport, device_of))
    run_pipelined(jobs, 3, transport.blocks)
    return total


def _rounds(
    owners: Sequence[int], sizes: Sequence[int], ranks: int, round_bytes: int
) -> list[list[list[int]]]:
    """By round and owner, the payloads' numbers. Each owner spreads its own over all rounds."""
    totals, filled = [0] * ranks, [0] * ranks
    for owner, size in zip(owners, sizes):
        totals[owner] += size
    count = divide_up(max(totals), round_bytes)
    rounds: list[list[list[int]]] = [[[] for _ in range(ranks)] for _ in range(count)]
    for number, (owner, size) in enumerate(zip(owners, sizes)):
        rounds[(filled[owner] + size // 2) * count // totals[owner]][owner].append(number)
        filled[owner] += size
    return [by_owner for by_owner in rounds if any(by_owner)]


def _job(
    by_owner: list[list[int]],
    widths: list[int],
    sizes: Sequence[int],
    encode: Pass,
    decode: Pass,
    transport: Transport,
    device_of: Tensor,
) -> Job:
    """One all-gather carries as much as every owner has, and a broadcast each one's rest."""
    rank, common = transport.rank, min(widths)
    own = tensors.zeros(widths[rank], paddle.uint8, device_of)
    if by_owner[rank]:
        encode(by_owner[rank], Views([own], _runs(sizes, by_owner[rank], 0, 0)))
    yield
    gathered, task = own, Finished()
    if common:
        gathered, task = transport.all_gather(tensors.narrow(own, 0, common))
    longer = {}
    for owner, width in enumerate(widths):
        if width > common:
            longer[owner] = own if owner == rank else tensors.empty(width, paddle.uint8, own)
            transport.broadcast(tensors.narrow(longer[owner], common, width), owner)
    yield task
    sources, numbers, runs = [gathered], [], []
    for owner, theirs in enumerate(by_owner):
        if owner == rank or not theirs:
            continue
        numbers += theirs
        if owner not in longer:
            runs += _runs(sizes, theirs, 0, owner * common)
            continue
        if common:
            start = tensors.narrow(longer[owner], 0, common)
            tensors.copy_into(start, transport.shard(gathered, owner))
        runs += _runs(sizes, theirs, len(sources), 0)
        sources.append(longer[owner])
    if numbers:
        decode(numbers, Views(sources, runs))


def _runs(sizes: Sequence[int], numbers: Sequence[int], source: int, start: int) -> list[Run]:
    """Of payloads that follow each other."""
    return [(source, start, start := start + sizes[number]) for number in numbers]
