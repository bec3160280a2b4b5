"""Cuts a buffer of gradients into one shard for each rank, once for all steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from paddle import Tensor

from ...codecs.views import Views
from ...compression.protection.protection import Protection
from ...compression.slices import GradientSlice, SliceGroup, alike, group_of, runs_of
from ...paddle_compat import tensors
from ...paddle_compat.sharding_buffers import Gradient


class Shards:
    """A buffer's slices, with rank i owning shard i. It holds no tensor, as Paddle may free it."""

    def __init__(
        self,
        gradients: Sequence[Gradient],
        whole: Sequence[GradientSlice],
        ranks: int,
        rank: int,
        protection: Protection,
    ) -> None:
        """Cut the gradients, of which `whole` says how each would travel uncut."""
        flat, unset = gradients[0].buffer.reshape([-1]), Tensor()
        size = gradients[0].buffer.shape[0] // ranks
        self._parts: list[GradientSlice] = []
        self._runs: list[tuple[int, int, int]] = []
        self._own: list[tuple[int, int]] = []
        self.values_of_others = 0
        for number, (gradient, uncut) in enumerate(zip(gradients, whole)):
            start, count = gradient.offset, tensors.count_of(gradient.parameter)
            for owner in range(start // size, -(-(start + count) // size)):
                ends = max(owner * size - start, 0), min((owner + 1) * size - start, count)
                for first, last, matrix in runs_of(uncut.matrix, *ends):
                    if owner == rank:
                        self._own.append((number, len(self._parts)))
                    else:
                        self.values_of_others += last - first
                    key = f"{uncut.key} {first}"
                    cut = replace(uncut, key=key, values=unset, matrix=matrix, owner=owner)
                    self._parts.append(cut)
                    self._runs.append((0, start + first, start + last))
        self._groups, sent = [], []
        for part, (_, start, stop) in zip(self._parts, self._runs):
            values = tensors.narrow(flat, start, stop) if protection.stands_in_for(part) else unset
            sent.append(replace(protection.applied(replace(part, values=values)), values=unset))
        for numbers in alike(sent):
            numbers.sort(key=lambda number: sent[number].owner)
            group = group_of([sent[number] for number in numbers])
            self._groups.append((group, tuple(self._runs[number] for number in numbers)))

    def groups(self, buffer: Tensor) -> list[SliceGroup]:
        return [SliceGroup(*group[:-1], Views([buffer], runs)) for group, runs in self._groups]

    def own(self, buffer: Tensor) -> list[tuple[int, GradientSlice]]:
        """This rank's slices, each with the number of its gradient."""
        views = Views([buffer], self._runs)
        return [(number, replace(self._parts[at], values=views[at])) for number, at in self._own]
