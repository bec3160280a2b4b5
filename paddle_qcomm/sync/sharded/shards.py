"""Cuts the gradients that Paddle wants summed into slices for their owners, once for all steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import paddle
from paddle import Tensor

from ...codecs.interned import interned
from ...codecs.views import Run, Views
from ...comm.transport import Transport
from ...compression.parameters import Parameter
from ...compression.policy import Policy
from ...compression.protection.protection import Protection
from ...compression.slices import GradientSlice, SliceGroup, alike, group_of, runs_of
from ...paddle_compat import tensors
from ...paddle_compat.sharding_buffers import Gradient

_BATCHES_KEPT_FOR_A_PARAMETER = 8
"""Where parameters go unused at random, each step has other batches."""


class OwnedSlices:
    """Slices, in the groups that share a sum. It holds no gradient, as Paddle may free it."""

    def __init__(self, parts: Sequence[GradientSlice], rank: int, protection: Protection) -> None:
        unset, sent = paddle.empty([0]), list(map(protection.applied, parts))
        self.bytes_of_others = sum(
            tensors.nbytes_of(part.values) for part in parts if part.owner != rank
        )
        self._own = [
            (at, replace(part, values=unset)) for at, part in enumerate(parts) if part.owner == rank
        ]
        self._groups: list[tuple[SliceGroup, list[int]]] = []
        for numbers in alike(sent):
            numbers.sort(key=lambda number: sent[number].owner)
            codec, feedback, keys, matrices, owners, names, _ = group_of(
                [sent[at] for at in numbers]
            )
            fields = keys, interned(matrices), interned(owners), interned(names)
            self._groups.append((SliceGroup(codec, feedback, *fields, ()), numbers))

    def groups(self, values: Sequence[Tensor]) -> list[SliceGroup]:
        """The groups, given each slice's values."""
        return [
            SliceGroup(*group[:-1], [values[at] for at in numbers])
            for group, numbers in self._groups
        ]

    def own(self, values: Sequence[Tensor]) -> list[tuple[int, GradientSlice]]:
        """This rank's slices, each with its number."""
        return [(at, replace(part, values=values[at])) for at, part in self._own]


class Shards(OwnedSlices):
    """A buffer's slices, with rank i owning shard i. Its methods take `[buffer]` as the values."""

    def __init__(
        self,
        gradients: Sequence[Gradient],
        whole: Sequence[GradientSlice],
        transport: Transport,
        protection: Protection,
    ) -> None:
        """Cut the gradients, of which `whole` says how each would travel uncut."""
        self._numbers, self._runs, parts = zip(*_cut(gradients, whole, transport.size))
        super().__init__(parts, transport.rank, protection)
        self._runs_by_group = [
            interned(self._runs[at] for at in numbers) for _, numbers in self._groups
        ]

    def groups(self, values: Sequence[Tensor]) -> list[SliceGroup]:
        return [
            SliceGroup(*group[:-1], Views(values, runs))
            for (group, _), runs in zip(self._groups, self._runs_by_group)
        ]

    def own(self, values: Sequence[Tensor]) -> list[tuple[int, GradientSlice]]:
        """This rank's slices, each with the number of its gradient."""
        return [(self._numbers[at], part) for at, part in super().own(Views(values, self._runs))]


class GradientCutter:
    """Keeps the cuts of the calls that Paddle makes, for as long as the codecs stay the same."""

    def __init__(self, policy: Policy, protection: Protection) -> None:
        self._policy, self._protection = policy, protection
        self.parameters = {id(parameter.tensor): parameter for parameter in policy.parameters}
        self._buffers: dict[Hashable, Shards] = {}
        self._batches: dict[Hashable, OwnedSlices] = {}
        self._gradients_in_batches = 0
        self._version = protection.version

    def slice_of(self, weight: Tensor, values: Tensor, owner: int = 0) -> GradientSlice:
        # The optimizer may also hold parameters that are not the model's. Those travel exact.
        parameter = self.parameters.get(id(weight)) or Parameter((weight.name,), weight, None)
        return self._policy.slice_of(parameter, values, owner)

    def whole(self, gradient: Gradient) -> GradientSlice:
        return self.slice_of(gradient.parameter, values_of(gradient))

    def batch(
        self, weights: Sequence[Tensor], values: Sequence[Tensor], owners: Sequence[int], rank: int
    ) -> OwnedSlices:
        """The slices of whole gradients, each of which has one owner."""
        self._follow_protection()
        dtypes = [tensor.dtype for tensor in values]
        key = rank, self._policy.phase, *map(id, weights), *owners, *dtypes
        if (found := self._batches.get(key)) is None:
            if self._gradients_in_batches > _BATCHES_KEPT_FOR_A_PARAMETER * len(self.parameters):
                self._batches, self._gradients_in_batches = {}, 0
            parts = list(map(self.slice_of, weights, values, owners))
            found = self._batches[key] = OwnedSlices(parts, rank, self._protection)
            self._gradients_in_batches += len(parts)
        return found

    def shards(self, gradients: Sequence[Gradient], transport: Transport) -> Shards:
        """The shards of gradients in one flat buffer."""
        self._follow_protection()
        buffer = gradients[0].buffer
        places = [(id(weight), offset) for weight, _, offset in gradients]
        key = buffer.shape[0], buffer.dtype, transport, self._policy.phase, *places
        if (found := self._buffers.get(key)) is None:
            whole = list(map(self.whole, gradients))
            found = self._buffers[key] = Shards(gradients, whole, transport, self._protection)
        return found

    def _follow_protection(self) -> None:
        if self._version != self._protection.version:
            self._version, self._gradients_in_batches = self._protection.version, 0
            self._buffers, self._batches = {}, {}


def values_of(gradient: Gradient) -> Tensor:
    """A view of our own, since Paddle releases its tensor after the call."""
    weight, buffer, offset = gradient
    if (count := tensors.count_of(weight)) == tensors.count_of(buffer):
        return tensors.alias(buffer)
    return tensors.narrow(tensors.flat(buffer), offset, offset + count)


def _cut(
    gradients: Sequence[Gradient], whole: Sequence[GradientSlice], ranks: int
) -> Iterator[tuple[int, Run, GradientSlice]]:
    """Each slice, after the number of its gradient and its run in the buffer."""
    flat, size = tensors.flat(gradients[0].buffer), gradients[0].buffer.shape[0] // ranks
    for number, (gradient, uncut) in enumerate(zip(gradients, whole)):
        start, count = gradient.offset, tensors.count_of(gradient.parameter)
        for owner in range(start // size, -(-(start + count) // size)):
            ends = max(owner * size - start, 0), min((owner + 1) * size - start, count)
            for first, last, matrix in runs_of(uncut.matrix, *ends):
                key = f"{uncut.key} {first}"
                values = tensors.narrow(flat, start + first, start + last)
                part = replace(uncut, key=key, values=values, matrix=matrix, owner=owner)
                yield number, (0, start + first, start + last), part
