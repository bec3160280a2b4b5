"""`weights: int4` and the like: owners send the quantized difference from the shared weights.

Between steps, all ranks hold the shared weights, and an owner's copy has the exact ones. For the
update the two change places. So the optimizer never sees a rounded weight, and what one step's
codec loses is a part of the next step's difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...codecs import changes
from ...codecs.base import FlatCodec
from ...codecs.packers import standalone_packer
from ...codecs.pieces import TileRange
from ...collectives.plan import ALIGNMENT, round_up
from ...collectives.transport import Transport
from ...compression.policy import Policy
from ...paddle_compat import tensors
from .weight_slices import WeightSlice
from .weight_transfer import Payloads, WeightTransfer, agree_on_checksums


class QuantizedTransfer(WeightTransfer):
    def __init__(self, codec: FlatCodec, policy: Policy) -> None:
        super().__init__(policy.config)
        self._codec, self._policy = codec, policy
        self._updates = 0
        """Since the start or a checkpoint. The first is sent whole, as a resumed run must."""
        self._known: dict[Transport, dict[tuple[int, int, int], WeightSlice]] = {}
        self._shared: list[tuple[list[WeightSlice], Tensor]] = []
        """This rank's slices that now hold the shared weights, and their checksums."""

    def before_update(self) -> None:
        self._take_exact_weights()
        self._updates += 1

    def make_exact(self) -> int:
        self._take_exact_weights()
        self._updates, known = 0, self._known
        sent = sum(self.send(list(known[transport].values()), transport) for transport in known)
        self._known, self._shared, self.copies = {}, [], {}
        return sent

    def send(self, slices: Sequence[WeightSlice], transport: Transport) -> int:
        keys = {part.key for part in slices}
        if any(part.key in keys for parts, _ in self._shared for part in parts):
            self._take_exact_weights()  # Paddle sends them again, with no update between.
        sent = super().send(slices, transport)
        if own := [part for part in slices if part.owner == transport.rank]:
            self._shared.append((own, _checksums([part.values for part in own])))
        self._known.setdefault(transport, {}).update((part.key, part) for part in slices)
        return sent

    def payloads(self, slices: Sequence[WeightSlice], transport: Transport) -> Payloads:
        values, copies = [part.values for part in slices], {}
        for number, part in enumerate(slices):
            if part.owner == transport.rank:
                if part.key not in self.copies:
                    self.copies[part.key] = tensors.copy_of(values[number])
                copies[number] = self.copies[part.key]
        is_quantized = self._agree_on_quantizing(slices, values, copies, transport)
        sizes = [
            round_up(self._codec.nbytes(len(flat)) if is_so else part.nbytes, ALIGNMENT)
            for part, flat, is_so in zip(slices, values, is_quantized)
        ]

        def encode(numbers: Sequence[int], payloads: Sequence[Tensor]) -> None:
            for number, payload in zip(numbers, payloads):
                exact, shared = values[number], copies[number]
                if is_quantized[number]:
                    whole = TileRange.whole(len(exact))
                    octets = self._codec.encode(whole.read(exact) - whole.read(shared))
                    _swap(exact, shared)
                else:
                    octets = tensors.reinterpret(exact, paddle.uint8)
                    tensors.copy_into(shared, exact)
                tensors.copy_into(tensors.narrow(payload, 0, len(octets)), octets)
                if is_quantized[number]:  # The owner decodes too, so that all have the same bits.
                    decode([number], [payload])

        def decode(numbers: Sequence[int], payloads: Sequence[Tensor]) -> None:
            for number, payload in zip(numbers, payloads):
                shared = values[number]
                if is_quantized[number]:
                    packer = standalone_packer(self._codec, [shared])
                    packer.collect([TileRange.whole(len(shared))], payload, 1, 1.0)
                else:
                    octets = tensors.narrow(payload, 0, slices[number].nbytes)
                    tensors.copy_into(shared, tensors.reinterpret(octets, shared.dtype))

        return Payloads(sizes, encode, decode)

    def _agree_on_quantizing(
        self,
        slices: Sequence[WeightSlice],
        values: Sequence[Tensor],
        copies: dict[int, Tensor],
        transport: Transport,
    ) -> list[bool]:
        """A slice travels whole if ranks hold different weights, or one that is not finite."""
        if self._updates < 2 or self._policy.is_warming_up:
            return [False] * len(slices)
        checksums = _checksums([copies.get(*pair) for pair in enumerate(values)])
        flags: list[Any] = [
            tensors.all_finite(flat) for at in copies for flat in (values[at], copies[at])
        ]
        if flags and isinstance(flags[0], Tensor):
            flags = list(tensors.to_host(paddle.stack([flag.astype("float32") for flag in flags])))
        is_bad = np.zeros(len(slices), int)
        is_bad[list(copies)] = 1 - np.reshape(flags, (-1, 2)).all(axis=1)
        is_same, bad = agree_on_checksums(tensors.to_host(checksums), is_bad.tolist(), transport)
        return [
            same and not (spoiled or part.is_exact) and self._codec.nbytes(len(flat)) < part.nbytes
            for part, flat, same, spoiled in zip(slices, values, is_same, bad)
        ]

    def _take_exact_weights(self) -> None:
        """Where something else has written to a slice since, as a callback may, that stays."""
        held, self._shared = self._shared, []
        parts = [part for parts, _ in held for part in parts]
        # Paddle frees some buffers between steps, and their optimizer then writes them anew.
        is_there = np.array([bool(part.tensor.data_ptr()) for part in parts])
        if not is_there.any():
            return
        parts = [part for part, is_so in zip(parts, is_there) if is_so]
        then = tensors.to_host(paddle.concat([checksums for _, checksums in held]))[is_there]
        now = tensors.to_host(_checksums([part.values for part in parts]))
        for part, is_unchanged in zip(parts, now == then):
            if is_unchanged:
                _swap(part.values, self.copies[part.key])
            else:
                tensors.copy_into(self.copies[part.key], part.values)


def _checksums(values: Sequence[Tensor]) -> Tensor:
    return changes.checksums(values, all_bits=True)


def _swap(first: Tensor, second: Tensor) -> None:
    kept = tensors.copy_of(first)
    tensors.copy_into(first, second)
    tensors.copy_into(second, kept)
