"""The quantized sum of many tensors over a group."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Optional

import numpy as np
import paddle

from ..codecs.interned import interned
from ..codecs.packers import Packer, ceiling_for, packer_for
from ..codecs.pieces import Matrix, TileRange
from ..codecs.views import first_tensor
from ..comm.flags import largest_bytes
from ..comm.timing import note_sum
from ..comm.transport import Transport, ring_bytes
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .pipeline import Job, run_pipelined
from .plans.bucket_size import BucketSize, bucket_tiles, chunk_tiles_for, grown_for_the_link
from .plans.chunks import Chunk, Tiles, divide_up, lay_out, plan_chunks, plan_mapped_chunks

Observer = Optional[Callable[[Packer, Sequence[TileRange]], None]]
"""Sees pieces just before they are encoded."""

_OBSERVED_CHUNKS = 4


def quantized_sum(
    packer: Packer,
    matrices: Sequence[Matrix],
    transport: Transport,
    factor: float,
    size: BucketSize,
    observer: Observer = None,
) -> int:
    """Replace the packer's tensors with `factor` times their sum. Returns the bytes sent."""
    codec, ranks = packer.codec, transport.size
    sharding = (1, 0) if ranks == 2 else (ranks, transport.rank)
    chunk_tiles, part_tiles = chunk_and_part_tiles(packer, transport, size, ranks)
    if codec.survey is None:
        chunk_tiles = grown_for_the_link(chunk_tiles, packer, transport, size.mb)
        chunks = plan_chunks(interned(matrices), codec, chunk_tiles, *sharding, part_tiles)
        start = time.perf_counter()
        sent = _send(packer, chunks, transport, factor, observer)
        note_sum(transport, sent, time.perf_counter() - start)
        return sent
    tiles, sent = Tiles(matrices), 0
    for first, stop in tiles.runs(bucket_tiles(size.mb)):
        pieces, nbytes = lay_out(list(tiles.pieces(first, stop)), codec.survey)
        layout = agree_on_layout(packer, pieces, nbytes, transport)
        chunk_bytes = codec.nbytes(chunk_tiles * TILE)
        chunks = plan_mapped_chunks(tiles, first, layout, codec, chunk_bytes, *sharding)
        sent += ring_bytes(nbytes, ranks) + _send(packer, chunks, transport, factor, observer)
    return sent


def chunk_and_part_tiles(
    packer: Packer, transport: Transport, size: BucketSize, ranks: int
) -> tuple[int, int | None]:
    """The tiles of a chunk in a sum between that many ranks, and of its parts if it needs any.

    Only error feedback depends on which rank handles a tile. Without it, a small chunk gives the
    same bits as a part of a large one, and has fewer pieces.
    """
    tiles = chunk_tiles_for(packer.codec, transport, size.mb, ranks)
    if size.mb == size.full_mb or not packer.residuals:
        return tiles, None
    return chunk_tiles_for(packer.codec, transport, size.full_mb, ranks), tiles


def agree_on_layout(
    packer: Packer, pieces: Sequence[TileRange], tiles: int, transport: Transport
) -> np.ndarray:
    """Where each tile starts. This rank has no say on tiles that no piece covers."""
    assert packer.codec.survey is not None
    own = packer_for(packer.codec.survey, packer.values, packer.residuals).encode(pieces, tiles)
    return packer.codec.layout_for(largest_bytes(own, transport))


def observers_for(chunks: int, observer: Observer) -> list[Observer]:
    if observer is None:
        return [None] * chunks
    every = divide_up(chunks, _OBSERVED_CHUNKS)
    return [None if at % every else observer for at in range(chunks)]


def _send(
    packer: Packer, chunks: list[Chunk], transport: Transport, factor: float, observer: Observer
) -> int:
    ranks = transport.size

    def between_two(chunk: Chunk, observer: Observer) -> Job:
        if observer:
            observer(packer, chunk.pieces)
        if transport.blocks:  # In place, or Gloo would copy the payload there.
            gathered = tensors.empty(2 * chunk.nbytes, paddle.uint8, first_tensor(packer.values))
            payload = packer.encode_into(chunk.pieces, transport.shard(gathered, transport.rank))
        else:
            payload = packer.encode(chunk.pieces, chunk.nbytes)
            gathered = tensors.empty(2 * chunk.nbytes, paddle.uint8, payload)
        yield
        yield transport.start_gather(gathered, payload)
        # Each rank decodes its own payload too, so that all end with the same bits.
        packer.decode(chunk.pieces, gathered, 2, factor, ceiling_for(factor))

    def between_more(chunk: Chunk, observer: Observer) -> Job:
        if observer:
            observer(packer, chunk.pieces)
        payload = packer.encode(chunk.pieces, chunk.nbytes)
        yield
        incoming, task = transport.all_to_all(payload)
        yield task
        payload = packer.merge(chunk.owned, incoming, ranks, factor)
        del incoming
        yield
        gathered, task = transport.all_gather(payload)
        yield task
        packer.decode(chunk.pieces, gathered, 1, 1.0, ceiling_for(factor))

    job, stages = (between_two, 3) if ranks == 2 else (between_more, 5)
    jobs = list(map(job, chunks, observers_for(len(chunks), observer)))
    run_pipelined(jobs, stages, transport.blocks)
    return ring_bytes(sum(chunk.nbytes for chunk in chunks), ranks)
