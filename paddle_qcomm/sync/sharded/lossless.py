"""`weights: lossless`: owners send what has changed since the last step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import paddle
from paddle import Tensor

from ...codecs import backends
from ...codecs.formats import change_codes, changes
from ...codecs.formats.change_codes import Plan
from ...codecs.views import Views
from ...collectives.plans.bucket_size import bucket_mb_for, chosen_bucket_mb, halved_until
from ...comm.transport import Transport
from ...compression.channel import Channel
from ...paddle_compat import tensors
from .weight_slices import WeightSlice, WeightSlices, in_whole_tiles, values_for
from .weight_transfer import Key, Passes, WeightTransfer

_FEWEST_VALUES = 1 << 14
_BYTES_FOR_EACH_OWNER = 12
"""What the rounds in flight hold for each value of a slice, at most."""
_FULL_SLICE_RANKS = 8
"""The most ranks whose slices have the full size. In larger groups they shrink in proportion."""


class LosslessTransfer(WeightTransfer):
    """Sends changes from an owner's copy of what it last sent, if the ranks' checksums match."""

    def values_per_slice(self, transport: Transport) -> int:
        """As many values as the budget allows. Any number gives the same bits."""
        config, budget = self.channel.config, self.channel.budgets.of(transport)
        most = values_for(bucket_mb_for(config, transport), transport)
        if chosen_bucket_mb(config, transport) or budget.nbytes is None:
            return most
        budget.note_use()
        fitting = budget.nbytes / self._bytes_for_each_value(transport)
        return in_whole_tiles(halved_until(most, max(fitting, _FEWEST_VALUES)))

    def check_round_trip(self) -> None:
        changes.check_round_trip(self.channel.device_of)

    def payloads(self, slices: WeightSlices, transport: Transport) -> Passes:
        values, own = slices.values(), slices.own
        copies = {number: self._copy_of(slices[number]) for number in own}
        held = list(copies.values())
        checksums = changes.checksums(slices.with_own_from(held))
        mine = tensors.zeros(len(slices), paddle.int32, checksums)
        totals = Views([mine], [(0, number, number + 1) for number in own])
        measured = changes.measure(values.only(own), held, totals) if own else mine
        # The step's one wait for the device: no call can be made before the host knows the sizes.
        is_same, sizes = self.agree_on_checksums(checksums, mine, transport)
        firsts = np.cumsum([0, *(changes.tiles_in(slices[number].count) for number in own)])
        by_tile = dict(zip(own, np.split(tensors.to_host(measured), firsts[1:-1])))
        for number in np.flatnonzero(~is_same):
            count, tensor = slices[number].count, slices[number].tensor
            by_tile[number] = changes.whole_sizes(count, tensor.element_size())
            sizes[number] = changes.payload_bytes(by_tile[number])
        starts = np.concatenate([[0], *(by_tile[number] for number in own)]).cumsum(dtype=np.int64)
        changes.upload(starts, slices[0].tensor)
        layouts = {at: starts[first : last + 1] for at, first, last in zip(own, firsts, firsts[1:])}

        def encode(numbers: Sequence[int], payloads: Views) -> None:
            own_copies, own_layouts = zip(*((copies[at], layouts[at]) for at in numbers))
            changes.encode(values.only(numbers), own_copies, own_layouts, payloads)

        def decode(numbers: Sequence[int], payloads: Views) -> None:
            changes.decode(values.only(numbers), payloads)

        return sizes, encode, decode

    def forget_all_but(self, keys: Collection[Key]) -> None:
        self.copies = {key: copy for key, copy in self.copies.items() if key in keys}

    def _bytes_for_each_value(self, transport: Transport) -> int:
        return _BYTES_FOR_EACH_OWNER * (transport.size + 1)

    def _copy_of(self, part: WeightSlice) -> Tensor:
        if part.key not in self.copies:
            self.copies[part.key] = changes.new_copy(part.values)
        return self.copies[part.key]


class LosslessOpsTransfer(LosslessTransfer):
    """The same for a device without kernels, in a format that takes few Paddle ops."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._turns: Counter[Transport] = Counter()
        """The transfers so far, which all ranks of a group count alike."""

    def check_round_trip(self) -> None:
        change_codes.check_round_trip(self.channel.device_of)

    def payloads(self, slices: WeightSlices, transport: Transport) -> Passes:
        values, own = list(slices.values()), slices.own
        copies = {number: self._copy_of(slices[number]) for number in own}
        most = self.values_per_slice(transport) * slices_per_batch(transport.size)
        self._turns[transport] += 1
        held = [copies.get(number, tensor) for number, tensor in enumerate(values)]
        checksums, own_plans = change_codes.survey(
            held, [values[at] for at in own], list(copies.values()), self._turns[transport], most
        )
        mine = np.zeros((len(slices), len(Plan._fields)), np.int32)
        mine[own] = np.reshape(own_plans, (-1, mine.shape[1]))
        is_same, agreed = self.agree_on_checksums(np.array(checksums), mine.ravel(), transport)
        plans = [
            Plan(*row) if same else Plan(change_codes.WHOLE)
            for same, row in zip(is_same.tolist(), np.reshape(agreed, mine.shape).tolist())
        ]
        sizes = [
            plan.nbytes(one.count, one.tensor.element_size()) for plan, one in zip(plans, slices)
        ]

        def encode(numbers: Sequence[int], payloads: Views) -> None:
            rows = ((values[at], copies[at], plans[at]) for at in numbers)
            weights, own_copies, their_plans = zip(*rows)
            change_codes.encode(weights, own_copies, their_plans, payloads, most)

        def decode(numbers: Sequence[int], payloads: Views) -> None:
            weights, their_plans = zip(*((values[at], plans[at]) for at in numbers))
            change_codes.decode(weights, their_plans, payloads, most)

        return sizes, encode, decode

    def _bytes_for_each_value(self, transport: Transport) -> int:
        temporaries = change_codes.TEMPORARY_BYTES * slices_per_batch(transport.size)
        return super()._bytes_for_each_value(transport) + temporaries


def lossless_transfer(channel: Channel) -> LosslessTransfer:
    has_kernels = backends.kernels_for(channel.device_of)
    return LosslessTransfer(channel) if has_kernels else LosslessOpsTransfer(channel)


def slices_per_batch(ranks: int) -> int:
    """How many slices Paddle ops take at once, so that a larger group launches no more of them."""
    return max(1, ranks // _FULL_SLICE_RANKS)
