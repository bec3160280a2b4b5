"""An all-gather of quantized shards, in which a rank's own stays exact."""

from __future__ import annotations

import math
from dataclasses import replace

from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.packers import standalone_packer
from ..codecs.pieces import TileRange
from ..comm.transport import Transport
from ..paddle_compat import tensors
from .pipeline import InFlight, Job
from .plans.chunks import ALIGNMENT, round_up


def start_gather(own: Tensor, codec: FlatCodec, transport: Transport) -> tuple[Tensor, InFlight]:
    """`own` is flat. The result holds all shards once its task has been waited for."""
    whole = tensors.empty(len(own) * transport.size, own.dtype, own)
    shards = tensors.cut(whole, [len(own)] * transport.size)
    piece, nbytes = TileRange.whole(len(own)), round_up(codec.nbytes(len(own)), ALIGNMENT)
    others = [rank for rank in range(transport.size) if rank != transport.rank]

    def job() -> Job:
        payload = standalone_packer(codec, [own]).encode([piece], nbytes)
        tensors.copy_into(shards[transport.rank], own)
        yield
        gathered, task = transport.all_gather(payload)
        yield task
        pieces = [replace(piece, index=rank, offset=rank * nbytes) for rank in others]
        standalone_packer(codec, shards).decode(pieces, gathered, 1, 1.0, math.inf)

    in_flight = InFlight()
    in_flight.start([job()])
    return whole, in_flight
