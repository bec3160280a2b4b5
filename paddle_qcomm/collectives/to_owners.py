"""The quantized sum of many tensors, each of which is wanted on one rank only: its owner."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby

import paddle
from paddle import Tensor

from ..codecs.interned import interned
from ..codecs.packers import Gap, Packer
from ..codecs.pieces import Matrix, TileRange
from ..codecs.views import first_tensor
from ..comm.exact import in_batches
from ..comm.transport import FILLER, Transport, ring_bytes
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .pipeline import InFlight, Job, finish, run_pipelined
from .plans.bucket_size import bucket_tiles, chunk_tiles_for
from .plans.chunks import lay_out
from .plans.owners import Round, Shares, plan_rounds, plan_shares, rounds_of
from .quantized import Observer, agree_on_layout, observers_for

# A further one makes the compute stream wait for the first, which bounds the memory held.
_BUCKETS_STARTED_TOGETHER = 3


def reduce_to_owners(
    packer: Packer,
    matrices: Sequence[Matrix],
    owners: Sequence[int],
    transport: Transport,
    factor: float,
    bucket_mb: float,
    observer: Observer = None,
    in_flight: InFlight | None = None,
    is_relayed: bool | None = None,
) -> int:
    """On its owner, replace each of the packer's tensors with `factor` times the sum.

    `owners` are ranks of the group, in rising order. With `in_flight`, the sums are there only
    after its `wait()`. Without `is_relayed`, it takes the faster route. Returns the bytes sent.
    """
    codec, rank, ranks, sent = packer.codec, transport.rank, transport.size, 0
    # A chain's many small rounds would cost more than they save on Gloo, or padded by a gather.
    chains = transport.exchange_method() != "gather" and not transport.blocks and in_flight is None
    problem = interned(matrices), interned(owners), ranks, chains, is_relayed
    one_by_one = in_flight is not None
    if codec.survey:
        every = plan_shares(*problem, bucket_tiles(bucket_mb))
        mapped = (_with_layouts(shares, packer, owners, transport) for shares in every)
        rounds = rounds_of(mapped, codec, rank, one_by_one)
        sent += ring_bytes(sum(matrix.tiles for matrix in matrices), ranks)
    else:
        most = chunk_tiles_for(codec, transport, bucket_mb, ranks)
        rounds = plan_rounds(codec, rank, one_by_one, *problem, most)
    watched = list(zip(rounds, observers_for(len(rounds), observer)))
    is_direct, call = rounds[0].root is None, (packer, transport, factor)
    if in_flight is not None:
        jobs = [_direct(one, *call) if is_direct else _relayed([one], *call) for one in watched]
        most_bytes = _BUCKETS_STARTED_TOGETHER * codec.nbytes(bucket_tiles(bucket_mb) * TILE)
        for together in in_batches(jobs, (sum(one.sizes.widest) for one in rounds), most_bytes):
            in_flight.start(together)
    elif is_direct:
        run_pipelined([_direct(one, *call) for one in watched], 3, transport.blocks)
    else:
        for _, of_one_root in groupby(watched, lambda pair: pair[0].root):
            finish(_relayed(list(of_one_root), *call))
    return sent + sum(plan.leaving for plan in rounds)


def _direct(
    watched: tuple[Round, Observer], packer: Packer, transport: Transport, factor: float
) -> Job:
    """One round in which each rank sends straight to the owners."""
    plan, observer = watched
    if observer:
        observer(packer, plan.pieces)
    # The filler in this rank's own place stays here, unless a gather carries it to all.
    unsent = 0 if transport.exchange_method() == "gather" else FILLER
    outgoing = packer.encode(plan.pieces, sum(plan.sizes.sent), unsent)
    yield
    incoming, task = transport.exchange(outgoing, plan.sizes)
    yield task
    del outgoing
    packer.collect(plan.mine, incoming, transport.size - 1, factor, Gap(transport.rank, FILLER))


def _relayed(
    rounds: Sequence[tuple[Round, Observer]], packer: Packer, transport: Transport, factor: float
) -> Job:
    """Rounds for one owner, in which the other ranks each sum a share and pass it on.

    Done in turn, each of those two steps would leave links idle. So a round's shares travel
    together with the sums of the round before.
    """
    plans, device_of = [plan for plan, _ in rounds], first_tensor(packer.values)
    root, last_sums = plans[0].root, plans[-1].relay
    assert root is not None and last_sums is not None
    is_root, gap = root == transport.rank, Gap(root, FILLER)
    calls = [*(plan.sizes for plan in plans), last_sums]

    def encoded(number: int) -> Tensor:
        """What that call sends, with zeros where the sums of the round before belong."""
        nbytes = sum(calls[number].sent)
        if is_root or number == len(rounds):
            return tensors.zeros(nbytes, paddle.uint8, device_of)
        plan, observer = rounds[number]
        if observer:
            observer(packer, plan.pieces)
        return packer.encode(plan.pieces, nbytes)

    following = encoded(0)
    for number, sizes in enumerate(calls):
        outgoing = following
        yield
        incoming, task = transport.exchange(outgoing, sizes)
        if number < len(rounds) and not is_root:
            following = encoded(number + 1)
        yield task
        del outgoing
        if is_root and number:
            packer.collect(plans[number - 1].pieces, incoming, 1, factor)
        elif not is_root and number < len(rounds):
            start, others = sum(calls[number + 1].sent[:root]), transport.size - 1
            packer.merge_into(plans[number].mine, incoming, others, gap, following, start)
        del incoming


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
