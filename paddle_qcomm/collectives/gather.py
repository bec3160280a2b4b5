"""The all-gather of payloads, whose sizes all ranks know and which may differ by rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.packers import standalone_packer
from ..codecs.views import Run, Views
from ..comm.tasks import Finished
from ..comm.transport import Transport
from ..paddle_compat import tensors
from .pipeline import Job, run_pipelined
from .plans.chunks import Chunk, divide_up

Pass = Callable[[Sequence[int], Views], None]
"""Encodes or decodes some payloads, given their numbers and their bytes."""

_PADDING_SHARE = 1 / 32
# Times the cube of the ranks, this is what their broadcasts, each around a ring, would cost.
_PADDING_BYTES = 256


class Payloads(NamedTuple):
    """Payloads that each start on one rank, and are wanted on all."""

    owners: Sequence[int]
    sizes: Sequence[int]  # In bytes, and multiples of 4.
    encode: Pass
    """Fills this rank's payloads, which start as zeros."""
    decode: Pass
    """Reads the other ranks' payloads."""
    device_of: Tensor
    round_bytes: int
    """About how much one round holds from each owner."""
    limit: int
    """The total that padding must not take them past."""


def gather_quantized(
    own: Tensor,
    shards: Sequence[Tensor],
    codec: FlatCodec,
    transport: Transport,
    chunks: Sequence[Chunk],
    decodes_own: bool,
) -> list[Job]:
    """The jobs that fill each rank's shard with its values. Each sends one chunk of `own`."""
    sender, receiver = standalone_packer(codec, [own]), standalone_packer(codec, shards)
    ranks = [rank for rank in range(transport.size) if decodes_own or rank != transport.rank]

    def job(chunk: Chunk) -> Job:
        payload = sender.encode(chunk.pieces, chunk.nbytes)
        widths = [chunk.nbytes] * transport.size
        (gathered,), places = yield from _gather(payload, widths, transport)
        pieces = [
            replace(piece, index=rank, offset=places[rank][1] + piece.offset)
            for rank in ranks
            for piece in chunk.pieces
        ]
        receiver.decode(pieces, gathered, 1, 1.0, math.inf)

    return list(map(job, chunks))


def gather_payloads(payloads: Payloads, transport: Transport) -> int:
    """Give every rank each owner's payloads. Returns the bytes of all owners, with padding."""
    owners, sizes, encode, decode, device_of, round_bytes, limit = payloads
    rank, ranks, total, jobs = transport.rank, transport.size, sum(sizes), []

    def runs(numbers: Sequence[int], source: int, start: int) -> list[Run]:
        return [(source, start, start := start + sizes[number]) for number in numbers]

    def job(by_owner: list[list[int]], widths: list[int]) -> Job:
        own = tensors.zeros(widths[rank], paddle.uint8, device_of)
        if by_owner[rank]:
            encode(by_owner[rank], Views([own], runs(by_owner[rank], 0, 0)))
        sources, places = yield from _gather(own, widths, transport)
        others = [owner for owner in range(ranks) if owner != rank]
        if numbers := [number for owner in others for number in by_owner[owner]]:
            found = [run for owner in others for run in runs(by_owner[owner], *places[owner])]
            decode(numbers, Views(sources, found))

    for by_owner in _rounds(owners, sizes, ranks, round_bytes):
        widths = [sum(sizes[number] for number in numbers) for numbers in by_owner]
        padding = ranks * max(widths) - sum(widths)
        is_cheap = padding <= max(sum(widths) * _PADDING_SHARE, _PADDING_BYTES * ranks**3)
        if is_cheap and total + padding <= limit:
            widths, total = [max(widths)] * ranks, total + padding
        jobs.append(job(by_owner, widths))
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


def _gather(
    own: Tensor, widths: Sequence[int], transport: Transport
) -> Generator[Any, None, tuple[list[Tensor], list[tuple[int, int]]]]:
    """A job's wire stage. Returns buffers, and for each other rank its buffer's number and start.

    One all-gather carries as many bytes as every rank has, and a broadcast each one's rest.
    """
    yield
    common, gathered, task = min(widths), own, Finished()
    if common:
        part = own if common == len(own) else tensors.narrow(own, 0, common)
        gathered, task = transport.all_gather(part)
    longer = {}
    for rank, width in enumerate(widths):
        if width > common:
            longer[rank] = own if rank == transport.rank else tensors.empty(width, own.dtype, own)
            transport.broadcast(tensors.narrow(longer[rank], common, width), rank)
    yield task
    sources, places = [gathered], [(0, rank * common) for rank in range(transport.size)]
    longer.pop(transport.rank, None)
    for rank, whole in longer.items():
        if common:
            tensors.copy_into(tensors.narrow(whole, 0, common), transport.shard(gathered, rank))
        places[rank] = len(sources), 0
        sources.append(whole)
    return sources, places
