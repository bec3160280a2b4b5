"""`weights: int4` and the like: owners send the quantized difference from the shared weights.

Between steps, all ranks hold the shared weights, and an owner's copy has the exact ones. For the
update the two change places. So the optimizer never sees a rounded weight, and what one step's
codec loses is a part of the next step's difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...codecs.base import FlatCodec
from ...codecs.formats import changes
from ...codecs.packers import standalone_packer
from ...codecs.pieces import TileRange
from ...codecs.views import Views
from ...collectives.plans.chunks import ALIGNMENT, round_up
from ...comm.transport import Transport
from ...compression.channel import Channel
from ...paddle_compat import tensors
from .weight_protection import Choice, WeightProtection
from .weight_slices import WeightSlice, WeightSlices
from .weight_transfer import Key, Passes, WeightTransfer


class QuantizedTransfer(WeightTransfer):
    def __init__(self, codec: FlatCodec, channel: Channel) -> None:
        super().__init__(channel)
        self._codec, self._policy = codec, channel.policy
        self._protection = WeightProtection(codec, channel.meter)
        self._updates = 0
        """The updates since the start or a checkpoint. The first is sent whole, as on a resume."""
        self._known: dict[Transport, dict[Key, WeightSlice]] = {}
        """All ranks' slices that have travelled since then."""
        self._shared: dict[Key, tuple[WeightSlice, Tensor, int]] = {}
        """This rank's slices that now hold the shared weights, and where their checksums lie."""
        self._exact: dict[Key, WeightSlice] = {}
        """This rank's slices that hold the exact weights for an update."""
        self._as_sent: dict[Key, Tensor | None] = {}
        """A second copy of the shared weights, only for slices that other code has edited."""

    def before_update(self) -> None:
        self._take_exact_weights(list(self._shared))
        self._updates += 1

    def after_update(self) -> None:
        unsent = [part for part in self._exact.values() if _has_storage(part)]
        for part in unsent:
            _swap(part.values, self.copies[part.key])
        self._exact = {}
        self._note_shared(unsent, [part.values for part in unsent])

    def make_exact(self) -> None:
        self._take_exact_weights(list(self._shared))
        self._updates = 0
        self._protection.start_anew()
        for transport, known in self._known.items():
            self.send(WeightSlices(known.values(), transport.rank), transport)
        self._known, self._shared, self._exact, self._as_sent, self.copies = {}, {}, {}, {}, {}

    def send(self, slices: WeightSlices, transport: Transport) -> None:
        own = [slices[number] for number in slices.own]
        # Paddle sends them only when a layer needs them, or again with no update between.
        self._take_exact_weights([part.key for part in own if part.key in self._shared])
        super().send(slices, transport)
        self._note_shared(own, slices.values().only(slices.own))
        self._known.setdefault(transport, {}).update((part.key, part) for part in slices)

    def payloads(self, slices: WeightSlices, transport: Transport) -> Passes:
        values, copies = slices.values(), {}
        for number in slices.own:
            if (key := slices[number].key) not in self.copies:
                self.copies[key] = tensors.copy_of(values[number])
            copies[number] = self.copies[key]
        counts = [part.count for part in slices]
        codecs = self._agree_on_codecs(slices, values, copies, transport)
        sizes = [
            round_up(codec.nbytes(count) if codec else nbytes, ALIGNMENT)
            for codec, count, nbytes in zip(codecs, counts, slices.sizes)
        ]

        def encode(numbers: Sequence[int], payloads: Views) -> None:
            for number, payload in zip(numbers, payloads):
                exact, shared = values[number], copies[number]
                if codec := codecs[number]:
                    octets = codec.encode(_difference(exact, shared))
                    _swap(exact, shared)
                else:
                    octets = tensors.reinterpret(exact, paddle.uint8)
                    tensors.copy_into(shared, exact)
                tensors.copy_into(tensors.narrow(payload, 0, len(octets)), octets)
            # The owner decodes too, so that all have the same bits.
            add_differences(numbers, payloads)

        def add_differences(numbers: Sequence[int], payloads: Views) -> None:
            alike: dict[tuple[FlatCodec, int], list[TileRange]] = {}
            for number, (source, offset, _) in zip(numbers, np.asarray(payloads.runs).tolist()):
                if codec := codecs[number]:
                    piece = _whole(number, counts[number], offset)
                    alike.setdefault((codec, source), []).append(piece)
            for (codec, source), pieces in alike.items():
                standalone_packer(codec, values).collect(pieces, payloads.sources[source], 1, 1.0)

        def decode(numbers: Sequence[int], payloads: Views) -> None:
            add_differences(numbers, payloads)
            for at, number in enumerate(numbers):
                if not codecs[number]:
                    shared = values[number]
                    octets = tensors.narrow(payloads[at], 0, slices.sizes[number])
                    tensors.copy_into(shared, tensors.reinterpret(octets, shared.dtype))

        return sizes, encode, decode

    def _agree_on_codecs(
        self, slices: WeightSlices, values: Views, copies: dict[int, Tensor], transport: Transport
    ) -> list[FlatCodec | None]:
        """Each slice's codec. None for one that travels whole: if ranks hold different weights or
        one that is not finite, or if its codec would not make it smaller."""
        if self._updates < 2 or self._policy.is_warming_up:
            return [None] * len(slices)
        found = [_checksums(slices.with_own_from(list(copies.values())))]
        flags: list[Any] = [
            tensors.all_finite(flat) for at in copies for flat in (values[at], copies[at])
        ]
        if flags and isinstance(flags[0], Tensor):  # One copy to the host serves both.
            found.append(paddle.stack([flag.astype("float32") for flag in flags]).astype("int32"))
            flags = []
        checksums, on_device = np.split(tensors.to_host(paddle.concat(found)), [len(slices)])
        mine = np.zeros((len(slices), 1 + len(Choice._fields)), np.int32)
        is_bad = mine[:, 0]
        is_bad[slices.own] = 1 - np.reshape(flags or on_device, (-1, 2)).all(axis=1)
        for at in slices.own:
            if not is_bad[at] and _shrinks(slices[at], self._codec):
                difference = partial(_difference, values[at], copies[at])
                mine[at, 1:] = self._protection.choose(slices[at], self._updates, difference)
        is_same, numbers = self.agree_on_checksums(checksums, mine.reshape(-1), transport)
        rows = np.reshape(numbers, mine.shape).tolist()
        choices = [Choice(*row[1:]) for row in rows]
        codecs = self._protection.adopt(slices, choices, speaks=not transport.rank)
        return [
            codec if same and not row[0] and _shrinks(part, codec) else None
            for part, codec, same, row in zip(slices, codecs, is_same.tolist(), rows)
        ]

    def _note_shared(self, parts: Sequence[WeightSlice], values: Sequence[Tensor]) -> None:
        if not parts:
            return
        checksums = _checksums(values)
        for at, part in enumerate(parts):
            self._exact.pop(part.key, None)
            self._shared[part.key] = part, checksums, at
            if part.key in self._as_sent:
                self._as_sent[part.key] = tensors.copy_of(part.values)

    def _take_exact_weights(self, keys: Sequence[Key]) -> None:
        """Swap these slices with their copies. An edit since, as a callback may make, stays."""
        # Paddle frees some buffers between steps, and their optimizer then writes them anew.
        held = [one for one in map(self._shared.pop, keys) if _has_storage(one[0])]
        if not held:
            return
        batches = {id(checksums): checksums for _, checksums, _ in held}
        starts = dict(zip(batches, accumulate(map(len, batches.values()), initial=len(held))))
        now = _checksums([part.values for part, _, _ in held])
        found = tensors.to_host(paddle.concat([now, *batches.values()]))
        for (part, checksums, at), checksum in zip(held, found):
            if checksum != found[starts[id(checksums)] + at]:
                self._carry_edit(part)
            _swap(part.values, self.copies[part.key])
            self._exact[part.key] = part

    def _carry_edit(self, part: WeightSlice) -> None:
        """Apply to the exact weights what has been done to the shared ones.

        A slice's first edit replaces them, which is right for a reload. Doing so in every step
        would drop what the codec still owes, and without master weights those losses add up.
        """
        exact, edited, before = self.copies[part.key], part.values, self._as_sent.get(part.key)
        self._as_sent[part.key] = None
        if before is not None:
            own, now, then = (values.astype("float32") for values in (exact, edited, before))
            owed = own - then
            moved = paddle.where(owed * 0.0 == 0, now + owed, now)
            edited = paddle.where(now == then, own, moved).astype(exact.dtype)
        tensors.copy_into(exact, edited)


@lru_cache(maxsize=1 << 15)
def _whole(index: int, count: int, offset: int) -> TileRange:
    return replace(TileRange.whole(count), index=index, offset=offset)


def _shrinks(part: WeightSlice, codec: FlatCodec) -> bool:
    """Whether the codec may round it, and makes it smaller."""
    is_exact = part.span is not None and part.span.is_exact
    return not is_exact and codec.nbytes(part.count) < part.nbytes


def _difference(exact: Tensor, shared: Tensor) -> Tensor:
    whole = TileRange.whole(len(exact))
    return whole.read(exact) - whole.read(shared)


def _checksums(values: Sequence[Tensor]) -> Tensor:
    return changes.checksums(values, all_bits=True)


def _swap(first: Tensor, second: Tensor) -> None:
    kept = tensors.copy_of(first)
    tensors.copy_into(first, second)
    tensors.copy_into(second, kept)


def _has_storage(part: WeightSlice) -> bool:
    return tensors.has_memory(part.tensor) and bool(part.tensor.data_ptr())
