"""Finds the buffers whose weights a job frees between steps, as PaddleFormers does under FP8."""

from __future__ import annotations

from collections.abc import Iterable

from paddle import Tensor

from ...paddle_compat import tensors
from ...paddle_compat.sharding_buffers import offsets_in


class FreedWeights:
    """The buffers in which no rank has earlier weights, so that an owner's copy would be useless.

    Once Paddle has freed a buffer, it gives it new memory in every update.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._kept = list(weights)
        self._freed: list[Tensor] = []
        """Those whose buffer is not known yet, since only their next address shows it."""
        self._buffers: dict[int, Tensor] = {}

    def before_update(self) -> None:
        if freed := [weight for weight in self._kept if not tensors.has_memory(weight)]:
            self._freed += freed
            self._kept = [weight for weight in self._kept if tensors.has_memory(weight)]

    def __contains__(self, buffer: Tensor) -> bool:
        placed = [weight for weight in self._freed if tensors.has_memory(weight)]
        if placed and (inside := {id(placed[at]) for _, at in offsets_in(buffer, placed)}):
            self._freed = [weight for weight in self._freed if id(weight) not in inside]
            self._buffers[id(buffer)] = buffer
        return id(buffer) in self._buffers
