"""Averages the ranks' moves, in the config's codec."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from paddle import Tensor

from ...collectives.background import Work
from ...compression.outer_channel import OuterChannel
from ...compression.slices import GradientSlice, runs_of
from ...paddle_compat import tensors
from .replica import Replica, run_of


class MoveAverage:
    """Cuts the moves of this rank's shards into the slices that the channel averages."""

    def __init__(self, channel: OuterChannel, replica: Replica) -> None:
        self._channel, self._shards = channel, replica.shards
        self._parameters = {weight.name: weight for weight in replica.parameters}

    def prepare(self, moves: Mapping[str, Tensor]) -> Work:
        """The collective, which averages in place."""
        if self._channel.transport.blocks:  # A thread may run it, and must do all the waiting.
            return lambda: self._sampled(moves)()
        return self._sampled(moves)

    def _sampled(self, moves: Mapping[str, Tensor]) -> Work:
        due = [(self._parameters[at], move, self._shards[at].start) for at, move in moves.items()]
        self._channel.sample(due, self._channel.transport)
        self._channel.note_worst_error()
        parts = [part for name, move in moves.items() for part in self._slices(name, move)]
        return self._channel.average_for(parts)

    def _slices(self, name: str, move: Tensor) -> Iterator[GradientSlice]:
        parameter, shard, policy = self._parameters[name], self._shards[name], self._channel.policy
        if tensors.count_of(move) == parameter.count:
            yield policy.slice_of(parameter, move)
            return
        route, key = policy.routes[name], policy.slice_of(parameter, parameter.tensor).key
        for first, last, matrix in runs_of(route.matrix, shard.start, shard.stop):
            values = run_of(move, first - shard.start, last - first)
            yield route.slice_of(f"{key} {first}", name, values, matrix)
