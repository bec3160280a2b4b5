"""Times the passes of a codec over a bucket on this device. Nothing is sent."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.packers import RESIDUAL, Packer, packer_for
from ..codecs.pieces import TileRange
from ..collectives.plans.chunks import ALIGNMENT, divide_up, lay_out
from ..comm.timing import seconds_for
from ..comm.transport import Transport
from ..kernels.formats import tiles_for
from ..paddle_compat import tensors

LONG_ENOUGH = 0.05
"""The seconds of a bucket's passes against which their launches no longer count."""


@tensors.with_plain_ops()
def all_reduce_seconds(
    codec: FlatCodec, bucket: Tensor, ranks: int, feedback: bool, transport: Transport | None
) -> float:
    """The seconds of one rank's passes in an all-reduce between `ranks`. It overwrites `bucket`."""
    count = bucket.shape[0]
    packer = _packer_for(codec, bucket, feedback)
    # Two ranks each sum two whole payloads. More ranks each merge a shard, and then decode one.
    shard, incoming = _received(packer, count if ranks == 2 else divide_up(count, ranks), ranks)

    def passes() -> None:
        pieces, nbytes = _laid_out(packer, count)
        payload = packer.encode(pieces, nbytes)
        if ranks == 2:
            packer.decode(shard, incoming, ranks, 1 / ranks)
        else:
            packer.merge(shard, incoming, ranks, 1 / ranks)
            packer.decode(pieces, payload, 1, 1.0)

    return seconds_for(passes, transport)


def _packer_for(codec: FlatCodec, bucket: Tensor, feedback: bool) -> Packer:
    residual = tensors.zeros(RESIDUAL.nbytes(bucket.shape[0]), paddle.uint8, bucket)
    return packer_for(codec, [bucket], [residual] if feedback else [])


def _received(packer: Packer, count: int, senders: int) -> tuple[list[TileRange], Tensor]:
    shard, nbytes = _laid_out(packer, count)
    return shard, paddle.concat([packer.encode(shard, nbytes)] * senders)


def _laid_out(packer: Packer, count: int) -> tuple[list[TileRange], int]:
    """The first `count` values, and their payload's size."""
    layout: np.ndarray | None = None
    if survey := packer.codec.survey:
        surveyor = packer_for(survey, packer.values, packer.residuals)
        levels = surveyor.encode([TileRange.whole(count)], tiles_for(count))
        layout = packer.codec.layout_for(tensors.to_host(levels))
    return lay_out([TileRange.whole(count, layout)], packer.codec, ALIGNMENT)
