"""`weights: lossless`: owners send what has changed since the last step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ...codecs import changes
from ...collectives.transport import Transport
from ...paddle_compat import tensors
from .weight_slices import WeightSlice
from .weight_transfer import Payloads, WeightTransfer, agree_on_checksums


class LosslessTransfer(WeightTransfer):
    """An owner keeps a copy of what it last sent, and never trusts it: ranks compare checksums."""

    def payloads(self, slices: Sequence[WeightSlice], transport: Transport) -> Payloads:
        values = [part.values for part in slices]
        own = [number for number, part in enumerate(slices) if part.owner == transport.rank]
        copies = {number: self._copy_of(slices[number], values[number]) for number in own}
        found = [changes.checksums([copies.get(*pair) for pair in enumerate(values)])]
        if own:
            found.append(changes.measure([values[number] for number in own], list(copies.values())))
        ends = np.cumsum([len(slices), *(changes.tiles_in(values[number]) for number in own)])
        checksums, *measured = np.split(tensors.to_host(paddle.concat(found)), ends[:-1])
        by_tile = dict(zip(own, measured))
        mine = [
            changes.payload_bytes(by_tile[at]) if at in copies else 0 for at in range(len(values))
        ]
        is_same, sizes = agree_on_checksums(checksums, mine, transport)
        for number in np.flatnonzero(~is_same):
            by_tile[number] = changes.whole_sizes(values[number])
            sizes[number] = changes.payload_bytes(by_tile[number])
        starts = np.concatenate([[0], *(by_tile[number] for number in own)]).cumsum(dtype=np.int64)
        firsts = ends - len(slices)
        layouts = {at: starts[first : last + 1] for at, first, last in zip(own, firsts, firsts[1:])}

        def encode(numbers: Sequence[int], payloads: Sequence[Tensor]) -> None:
            rows = ((values[number], copies[number], layouts[number]) for number in numbers)
            weights, own_copies, own_layouts = zip(*rows)
            changes.encode(weights, own_copies, own_layouts, payloads)

        def decode(numbers: Sequence[int], payloads: Sequence[Tensor]) -> None:
            changes.decode([values[number] for number in numbers], payloads)

        return Payloads(sizes, encode, decode)

    def _copy_of(self, part: WeightSlice, values: Tensor) -> Tensor:
        if part.key not in self.copies:
            self.copies[part.key] = changes.new_copy(values)
        return self.copies[part.key]
