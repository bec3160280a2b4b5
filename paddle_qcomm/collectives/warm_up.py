"""Does at the start what would otherwise count as the first sum's time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.guard import Guard, guard_word
from ..codecs.packers import RESIDUAL, packer_for
from ..codecs.pieces import TileRange
from ..comm.groups import ranks_by_host
from ..comm.transport import Transport
from ..config import Config
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .hierarchy import hosts_of
from .plans.chunks import lay_out


def warm_up(
    transport: Transport,
    config: Config,
    uses: Iterable[tuple[FlatCodec, bool]],
    device_of: Tensor,
    to_owners: bool,
) -> None:
    """Make the groups and compile the kernels. `uses` has each codec, and if it takes feedback."""
    ranks_by_host(transport)  # The line at the start gives them, also if the route needs none.
    hosts = hosts_of(transport, config)
    if hosts and hosts.inside:
        hosts.inside.all_to_all_method()
    if (slow := hosts.between if hosts else transport) is None:
        return
    for codec, feedback in uses:
        _warm_up_kernels(codec, feedback, device_of, slow.size, to_owners)
    if to_owners:
        slow.exchange_method()
    elif slow.size > 2:
        slow.all_to_all_method()


def _warm_up_kernels(
    codec: FlatCodec, feedback: bool, device_of: Tensor, ranks: int, to_owners: bool
) -> None:
    values = [paddle.to_tensor(np.ones(TILE, np.float32), place=device_of.place)]
    residuals, layout = [RESIDUAL.encode(values[0])] if feedback else [], None
    if codec.survey:
        packer_for(codec.survey, values, residuals).encode([TileRange.whole(TILE)], 1)
        layout = codec.layout_for(np.ones(1, np.uint8))
    pieces, nbytes = lay_out([TileRange.whole(TILE, layout)], codec)
    guard = Guard([guard_word(1.0, 0)], tensors.zeros(1, paddle.int32, device_of))
    packer = packer_for(codec, values, residuals, guard)
    payload = packer.encode(pieces, nbytes)
    if ranks > 2:
        packer.merge(pieces, payload, 1, 1.0)
    (packer.collect if to_owners else packer.decode)(pieces, payload, 1, 1.0)
    packer.round_trip(pieces[0])
