"""`weights: lossless`: owners send what has changed since the last step."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import paddle
from paddle import Tensor

from ...codecs import backends
from ...codecs.formats import changes
from ...codecs.views import Views
from ...collectives.plans.bucket_size import bucket_mb_for, chosen_bucket_mb, halved_until
from ...comm.transport import Transport
from ...paddle_compat import tensors
from .weight_slices import WeightSlice, WeightSlices, in_whole_tiles, values_for
from .weight_transfer import Key, Passes, WeightTransfer

_FEWEST_VALUES = 1 << 14
_BYTES_FOR_EACH_OWNER, _BYTES_AS_OPS = 12, 160
"""What the rounds in flight hold for each value of a slice, at most, and Paddle ops beside that."""


class LosslessTransfer(WeightTransfer):
    """Sends changes from an owner's copy of what it last sent, if the ranks' checksums match."""

    def values_per_slice(self, transport: Transport) -> int:
        """As many values as the budget allows. Any number gives the same bits."""
        config, budget = self.channel.config, self.channel.budgets.of(transport)
        most = values_for(bucket_mb_for(config, transport), transport)
        if chosen_bucket_mb(config, transport) or budget.nbytes is None:
            return most
        budget.note_use()
        value_bytes = _BYTES_FOR_EACH_OWNER * (transport.size + 1)
        value_bytes += 0 if backends.kernels_for(self.channel.device_of) else _BYTES_AS_OPS
        return in_whole_tiles(halved_until(most, max(budget.nbytes / value_bytes, _FEWEST_VALUES)))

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
            count, tensor = slices[number].count, slices[number].tensor
            by_tile[number] = changes.whole_sizes(count, tensor.element_size())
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
