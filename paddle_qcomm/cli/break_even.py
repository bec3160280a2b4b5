"""The speed of a link above which a codec takes more time on this device than it saves."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.packers import RESIDUAL, Packer, packer_for
from ..codecs.pieces import TileRange
from ..collectives.plan import ALIGNMENT, lay_out
from ..collectives.transport import Transport
from ..kernels.formats import tiles_for
from ..paddle_compat import tensors
from .timing import seconds_for


class BreakEven(NamedTuple):
    seconds: float
    """What one rank's passes over a bucket take."""
    bits_per_second: float
    """For each rank."""


def break_even(
    codec: FlatCodec, bucket: Tensor, ranks: int, feedback: bool, transport: Transport | None
) -> BreakEven:
    """Times the passes of an all-reduce between `ranks`, and sends nothing. Overwrites `bucket`."""
    count = bucket.shape[0]
    with tensors.plain_ops():
        residual = tensors.zeros(RESIDUAL.nbytes(count), paddle.uint8, bucket)
        packer = packer_for(codec, [bucket], [residual] * feedback)
        # Two ranks each sum two whole payloads. More ranks each merge a shard, and then decode one.
        shard, nbytes = _laid_out(packer, count if ranks == 2 else -(-count // ranks))
        incoming = paddle.concat([packer.encode(shard, nbytes)] * ranks)

        def passes() -> None:
            pieces, nbytes = _laid_out(packer, count)
            payload = packer.encode(pieces, nbytes)
            if ranks == 2:
                packer.decode(shard, incoming, ranks, 1 / ranks)
            else:
                packer.merge(shard, incoming, ranks, 1 / ranks)
                packer.decode(pieces, payload, 1, 1.0)

        seconds = seconds_for(passes, transport)
    saved_bits = count * (8 * bucket.element_size() - codec.bits) * 2 * (ranks - 1) / ranks
    return BreakEven(seconds, saved_bits / seconds)


def _laid_out(packer: Packer, count: int) -> tuple[list[TileRange], int]:
    """The first `count` values, and their payload's size."""
    layout: np.ndarray | None = None
    if survey := packer.codec.survey:
        surveyor = packer_for(survey, packer.values, packer.residuals)
        levels = surveyor.encode([TileRange.whole(count)], tiles_for(count))
        layout = packer.codec.layout_for(tensors.to_host(levels))
    return lay_out([TileRange.whole(count, layout)], packer.codec, ALIGNMENT)
