"""The all-gather of payloads, whose sizes all ranks know and which may differ by rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.packers import standalone_packer
from ..codecs.views import Run, Views
from ..comm.exact import in_batches
from ..comm.tasks import Finished
from ..comm.transport import SHARD_ALIGNMENT, Transport
from ..paddle_compat import tensors
from .pipeline import Job, run_pipelined
from .plans.chunks import Chunk, divide_up, round_up

Pass = Callable[[Sequence[int], Views], None]
"""Encodes or decodes some payloads, given their numbers and their bytes."""

_PADDING_SHARE = 1 / 32
# Times the cube of the ranks, this is what their broadcasts, each around a ring, would cost.
_PADDING_BYTES = 256
_MOST_BROADCASTS_IN_A_ROUND = 8
_Round = list[list[int]]
"""The numbers of each owner's payloads."""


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
    rank, ranks = transport.rank, transport.size

    def runs(numbers: Sequence[int], source: int, start: int) -> list[Run]:
        return [(source, start, start := start + sizes[number]) for number in numbers]

    def job(by_owner: _Round, widths: list[int]) -> Job:
        own = tensors.zeros(widths[rank], paddle.uint8, device_of)
        if by_owner[rank]:
            encode(by_owner[rank], Views([own], runs(by_owner[rank], 0, 0)))
        sources, places = yield from _gather(own, widths, transport)
        others = [owner for owner in range(ranks) if owner != rank]
        if numbers := [number for owner in others for number in by_owner[owner]]:
            found = [run for owner in others for run in runs(by_owner[owner], *places[owner])]
            decode(numbers, Views(sources, found))

    rounds, total = _padded(_rounds(owners, sizes, ranks, round_bytes), sizes, limit)
    uneven = sum(min(widths) < max(widths) for _, widths in rounds)
    if uneven > 1 and ranks > _MOST_BROADCASTS_IN_A_ROUND:
        in_turn = _rounds_by_owner(owners, sizes, ranks, ranks * round_bytes)
        # Padding such a round would multiply its bytes and its memory, to save one broadcast.
        rounds, total = _padded(in_turn, sizes, limit=0)
    jobs = [job(*one) for one in rounds]
    run_pipelined(jobs, 3, transport.blocks)
    return total


def _padded(
    rounds: Sequence[_Round], sizes: Sequence[int], limit: int
) -> tuple[list[tuple[_Round, list[int]]], int]:
    """Each round with its owners' bytes, made equal where that is cheap; and the sum of all."""
    found, total = [], sum(sizes)
    for by_owner in rounds:
        used, ranks = [sum(map(sizes.__getitem__, numbers)) for numbers in by_owner], len(by_owner)
        widths = [round_up(nbytes, SHARD_ALIGNMENT) for nbytes in used]
        padding = ranks * max(widths) - sum(widths)
        is_cheap = padding <= max(sum(widths) * _PADDING_SHARE, _PADDING_BYTES * ranks**3)
        if is_cheap and total + ranks * max(used) - sum(used) <= limit:
            widths = [max(widths)] * ranks
        found.append((by_owner, widths))
        total += sum(widths) - sum(used)
    return found, total


def _rounds(
    owners: Sequence[int], sizes: Sequence[int], ranks: int, round_bytes: int
) -> list[_Round]:
    """Rounds over all of which each owner spreads its payloads."""
    order = np.argsort(owners, kind="stable")
    owner, size = np.take(owners, order), np.take(sizes, order).astype(np.int64)
    totals = np.bincount(owner, size, ranks).astype(np.int64)
    count = divide_up(int(totals.max()), round_bytes)
    middles = size.cumsum() - size + size // 2 - (totals.cumsum() - totals)[owner]
    turns = owner * count + middles * count // totals[owner]
    cuts, numbers = np.searchsorted(turns, np.arange(ranks * count + 1)).tolist(), order.tolist()
    by_turn = [numbers[first:stop] for first, stop in zip(cuts, cuts[1:])]
    rounds = (by_turn[number::count] for number in range(count))
    return [by_owner for by_owner in rounds if any(by_owner)]


def _rounds_by_owner(
    owners: Sequence[int], sizes: Sequence[int], ranks: int, most_bytes: int
) -> list[_Round]:
    """Rounds in which one owner sends after another, so that each takes about one broadcast."""
    numbers = sorted(range(len(owners)), key=owners.__getitem__)
    rounds: list[_Round] = []
    for batch in in_batches(numbers, (sizes[number] for number in numbers), most_bytes):
        rounds.append([[] for _ in range(ranks)])
        for number in batch:
            rounds[-1][owners[number]].append(number)
    return rounds


def _gather(
    own: Tensor, widths: Sequence[int], transport: Transport
) -> Generator[Any, None, tuple[list[Tensor], list[tuple[int, int]]]]:
    """A job's wire stage. Returns buffers, and for each other rank its buffer's number and start.

    One all-gather carries as many bytes as every rank has, and a broadcast each one's rest.
    """
    yield
    common, gathered, task = min(widths), own, Finished()
    if common:
        part = own if common == own.shape[0] else tensors.narrow(own, 0, common)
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
