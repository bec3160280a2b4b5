"""The quantized sum of many tensors, each of which is wanted on one rank only: its owner."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby

import paddle

from ..codecs.packers import Packer
from ..codecs.pieces import Matrix, TileRange
from ..codecs.views import first_tensor
from ..comm.transport import FILLER, Transport, ring_bytes
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .pipeline import InFlight, Job, run_pipelined
from .plans.bucket_size import bucket_tiles, chunk_tiles_for
from .plans.chunks import lay_out
from .plans.owners import Round, Shares, plan_rounds, plan_shares, round_of
from .quantized import (
    Observer,
    agree_on_layout,
    observers_for,
)
from .relay import relay_to_owner, replace_filler
from .same_setup import agree_on_kernels

_BUCKETS_STARTED_TOGETHER = 3
"""A further one makes the compute stream wait for the first, which bounds the memory held."""


def reduce_to_owners(
    packer: Packer,
    matrices: Sequence[Matrix],
    owners: Sequence[int],
    transport: Transport,
    weight: float,
    bucket_mb: float,
    observer: Observer = None,
    in_flight: InFlight | None = None,
    is_relayed: bool | None = None,
) -> int:
    """On its owner, replace each of the packer's tensors with `weight` times the sum.

    `owners` are ranks of the group, in rising order. With `in_flight`, the sums are there only
    after its `wait()`. Without `is_relayed`, it takes the faster route. Returns the bytes sent.
    """
    codec, rank, ranks, sent = packer.codec, transport.rank, transport.size, 0
    agree_on_kernels(first_tensor(packer.values), transport)
    # A chain's many small rounds would cost more than they save on Gloo, or padded by a gather.
    chains = transport.exchange_method() != "gather" and not transport.blocks and in_flight is None
    problem = tuple(matrices), tuple(owners), ranks, chains, is_relayed
    if codec.survey:
        rounds = []
        for shares in plan_shares(*problem, bucket_tiles(bucket_mb)):
            rounds.append(round_of(_with_layouts(shares, packer, owners, transport), codec, rank))
        sent += ring_bytes(sum(matrix.tiles for matrix in matrices), ranks)
    else:
        most = chunk_tiles_for(codec, transport, bucket_mb, ranks)
        rounds = plan_rounds(*problem, most, codec, rank)
    watched = list(zip(rounds, observers_for(len(rounds), observer)))
    jobs = [_job(plan, packer, transport, weight, watching) for plan, watching in watched]
    if in_flight is not None:
        most_bytes = _BUCKETS_STARTED_TOGETHER * codec.nbytes(bucket_tiles(bucket_mb) * TILE)
        for together in _batches(jobs, rounds, most_bytes):
            in_flight.start(together)
    elif rounds[0].root is None:
        run_pipelined(jobs, 3, transport.blocks)
    else:
        for _, of_one_root in groupby(watched, lambda pair: pair[0].root):
            plans, observers = zip(*of_one_root)
            relay_to_owner(plans, observers, packer, transport, weight)
    every_step = [sizes for plan in rounds for sizes in (plan.sizes, plan.relay) if sizes]
    return sent + sum(sum(sizes.sent) - sizes.sent[rank] for sizes in every_step)


def _batches(jobs: Sequence[Job], rounds: Sequence[Round], most_bytes: int) -> Iterator[list[Job]]:
    """In order, each with at most that much payload. All ranks find the same."""
    batch: list[Job] = []
    filled = 0
    for job, plan in zip(jobs, rounds):
        nbytes = sum(plan.sizes.widest)
        if batch and filled + nbytes > most_bytes:
            yield batch
            batch, filled = [], 0
        batch.append(job)
        filled += nbytes
    yield batch


def _job(
    plan: Round, packer: Packer, transport: Transport, weight: float, observer: Observer
) -> Job:
    rank, senders = transport.rank, transport.size - 1
    pieces = [] if rank == plan.root else plan.pieces
    if observer:
        observer(packer, pieces)
    outgoing = packer.encode(pieces, sum(plan.sizes.sent))
    yield
    incoming, task = transport.exchange(outgoing, plan.sizes)
    yield task
    del outgoing
    owner = rank if plan.root is None else plan.root
    payloads = replace_filler(incoming, sum(plan.sizes.received[:owner]))
    if plan.relay is None:
        packer.collect(plan.mine, payloads, senders, weight)
        return
    merged = packer.merge(plan.mine, payloads, senders, 1.0)
    del incoming, payloads
    fillers = tensors.zeros(FILLER * transport.size, paddle.uint8, merged)
    outgoing = replace_filler(fillers, FILLER * owner, merged)
    yield
    incoming, task = transport.exchange(outgoing, plan.relay)
    yield task
    if rank == owner:
        packer.collect(plan.pieces, incoming, 1, weight)


def _with_layouts(
    shares: Shares, packer: Packer, owners: Sequence[int], transport: Transport
) -> Shares:
    """Gives each tile its bits, by the values that travel: not by an owner's running sum."""
    assert packer.codec.survey is not None
    pieces, count = lay_out(list(chain(*shares.pieces)), packer.codec.survey)
    others = [piece for piece in pieces if owners[piece.index] != transport.rank]
    layout = agree_on_layout(packer, others, count, transport)
    mapped: Iterator[TileRange] = (
        replace(piece, layout=layout[piece.offset : piece.offset + piece.tiles + 1])
        for piece in pieces
    )
    return Shares([[next(mapped) for _ in share] for share in shares.pieces], shares.root)
