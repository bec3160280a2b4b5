"""What happens once before a group's first quantized sum."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..codecs import backends
from ..codecs.adaptive import LEVELS, Adaptive
from ..codecs.base import FlatCodec
from ..codecs.bit_map import layout_of
from ..codecs.packers import RESIDUAL, packer_for
from ..codecs.pieces import TileRange
from ..kernels.formats import TILE
from .flags import by_rank, gather_json
from .plan import lay_out
from .transport import Transport


def agree_on_kernels(device_of: Tensor, transport: Transport) -> None:
    """Kernels and Paddle ops decode a payload to slightly different values: ranks would drift."""
    if transport.blocks or "kernels" in transport.agreed:
        return
    problem = backends.cuda_problem(device_of)
    names, details = zip(*gather_json([backends.name_for(device_of), problem], transport))
    if len(set(names)) > 1:
        told = [f"{name} ({detail})" if detail else name for name, detail in zip(names, details)]
        raise RuntimeError(
            f"qcomm needs the same kernels on all ranks. {by_rank(told, transport.group.ranks)}. "
            "QCOMM_CUDA_KERNELS=0 on all of them would use Paddle ops."
        )
    transport.agreed["kernels"] = names[0]


def warm_up_kernels(
    codec: FlatCodec, feedback: bool, device_of: Tensor, ranks: int, to_owners: bool
) -> None:
    """Compile the kernels that a sum will need, so that no step's time includes that."""
    values = [paddle.to_tensor(np.ones(TILE, np.float32), place=device_of.place)]
    residuals = [RESIDUAL.encode(values[0])] * feedback
    layout = layout_of(np.ones(1, np.uint8)) if isinstance(codec, Adaptive) else None
    pieces, nbytes = lay_out([TileRange.whole(TILE, layout)], codec)
    if layout is not None:
        packer_for(LEVELS, values, residuals).encode([TileRange.whole(TILE)], 1)
    packer = packer_for(codec, values, residuals)
    payload = packer.encode(pieces, nbytes)
    if ranks > 2:
        packer.merge(pieces, payload, 1, 1.0)
    (packer.collect if to_owners else packer.decode)(pieces, payload, 1, 1.0)
    packer.round_trip(pieces[0])
