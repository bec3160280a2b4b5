"""Averages the ranks' moves, in the config's codec."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from paddle import Tensor
from paddle.distributed import ReduceOp

from ...codecs.pieces import Matrix
from ...collectives.calls import choose_codec
from ...compression.channel import Channel
from ...compression.meter import ErrorMeter
from ...compression.slices import GradientSlice, runs_of
from ...paddle_compat import tensors
from .replica import Replica, run_of


class MoveAverage:
    def __init__(self, channel: Channel, replica: Replica) -> None:
        self._channel, self._shards = channel, replica.shards
        self._parameters = {weight.name: weight for weight in replica.parameters}
        self._meter = ErrorMeter(False)
        channel.protection.has_guards = False  # No optimizer scales a move's noise up.

    def prepare(self, moves: Mapping[str, Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
        """The collective, which averages in place, and the tensors that it uses."""
        if self._channel.transport.blocks:  # A thread may run it, and must do all the waiting.
            return lambda: self._sampled(moves)[0](), []
        return self._sampled(moves)

    def _sampled(self, moves: Mapping[str, Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
        channel = self._channel
        due = [
            (self._parameters[name], move, self._shards[name].start) for name, move in moves.items()
        ]
        channel.sample(due, channel.transport)
        slices = (part for name, move in moves.items() for part in self._slices(name, move))
        parts = list(map(channel.protection.applied, slices))
        send = partial(channel.send, parts, channel.transport, ReduceOp.AVG, self._meter)
        return send, channel.ready_residuals(parts)

    def settle(self, is_finite: bool) -> None:
        """Once the collective has ended."""
        stats = self._channel.stats
        self._channel.feedback.settle(not is_finite)
        self._channel.announce_protection("moves")
        stats.error = self._meter.relative_error() or stats.error
        self._meter = ErrorMeter(False)

    def _slices(self, name: str, move: Tensor) -> Iterator[GradientSlice]:
        parameter, shard, policy = self._parameters[name], self._shards[name], self._channel.policy
        if tensors.count_of(move) == parameter.count:
            yield policy.slice_of(parameter, move)
            return
        route, key = policy.routes[name], policy.slice_of(parameter, parameter.tensor).key
        for first, last, matrix in runs_of(route.matrix, shard.start, shard.stop):
            values = run_of(move, first - shard.start, last - first)
            codec = choose_codec(route.codec, values, matrix)
            if codec is route.codec:
                yield GradientSlice(
                    f"{key} {first}", values, codec, matrix, route.feedback, 0, name
                )
            else:
                yield GradientSlice(f"{key} {first}", values, codec, Matrix.flat(values))
