"""`weights: lossless`: owners send what has changed since the last step."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import paddle
from paddle import Tensor

from ...codecs.formats import changes
from ...codecs.views import Views
from ...comm.transport import Transport
from ...paddle_compat import tensors
from .weight_slices import WeightSlice, WeightSlices, values_per_lossless_slice
from .weight_transfer import Key, Passes, WeightTransfer


class LosslessTransfer(WeightTransfer):
    """An owner keeps a copy of what it last sent, and never trusts it: ranks compare checksums."""

    def values_per_slice(self, transport: Transport) -> int:
        channel, budget = self.channel, self.channel.budgets.of(transport)
        return values_per_lossless_slice(channel.config, transport, budget, channel.device_of)

    def payloads(self, slices: WeightSlices, transport: Transport) -> Passes:
        values, own = slices.values(), slices.own
        copies = {number: self._copy_of(slices[number]) for number in own}
        found = [changes.checksums(values.only(slices.others))] if slices.others else []
        if own:
            found.append(changes.checksums(list(copies.values())))
            found.append(changes.measure(values.only(own), list(copies.values())))
        ends = np.cumsum([len(slices), *(changes.tiles_in(len(copy)) for copy in copies.values())])
        in_turn, *measured = np.split(tensors.to_host(paddle.concat(found)), ends[:-1])
        checksums, mine = np.zeros((2, len(slices)), np.int32)
        checksums[slices.others + own] = in_turn
        mine[own] = list(map(changes.payload_bytes, measured))
        by_tile = dict(zip(own, measured))
        is_same, sizes = self.agree_on_checksums(checksums, mine, transport)
        for number in np.flatnonzero(~is_same):
            part = slices[number]
            by_tile[number] = changes.whole_sizes(
                part.stop - part.start, part.tensor.element_size()
            )
            sizes[number] = changes.payload_bytes(by_tile[number])
        starts = np.concatenate([[0], *(by_tile[number] for number in own)]).cumsum(dtype=np.int64)
        changes.upload(starts, slices[0].tensor)
        firsts = ends - len(slices)
        layouts = {at: starts[first : last + 1] for at, first, last in zip(own, firsts, firsts[1:])}

        def encode(numbers: Sequence[int], payloads: Views) -> None:
            own_copies, own_layouts = zip(*((copies[at], layouts[at]) for at in numbers))
            changes.encode(values.only(numbers), own_copies, own_layouts, payloads)

        def decode(numbers: Sequence[int], payloads: Views) -> None:
            changes.decode(values.only(numbers), payloads)

        return sizes, encode, decode

    def forget_all_but(self, keys: Collection[Key]) -> None:
        self.copies = {key: copy for key, copy in self.copies.items() if key in keys}

    def _copy_of(self, part: WeightSlice) -> Tensor:
        if part.key not in self.copies:
            self.copies[part.key] = changes.new_copy(part.values)
        return self.copies[part.key]
