"""Does the sums that Paddle's sharding asks for, quantized. call_sites.py hands them over."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import ReduceOp

from ...collectives.exact_buckets import reduce_in_buckets
from ...collectives.flags import largest
from ...collectives.pipeline import InFlight
from ...collectives.quantized import ring_bytes
from ...collectives.transport import Transport
from ...compression.channel import Channel
from ...compression.parameters import Parameter, parameters_of
from ...compression.slices import GradientSlice
from ...config import Config
from ...paddle_compat import tensors
from ...paddle_compat.sharding_buffers import Gradient
from ..topology import copies_in_other_data_groups, hybrid_groups


class ShardedStrategy:
    """Paddle still decides when to sum, over which group, and who owns the result."""

    def __init__(self, model: nn.Layer, config: Config, layout: str) -> None:
        groups = hybrid_groups()
        self.transport = Transport(groups.get_sharding_parallel_group())
        self.data_transport = None
        if groups.get_data_parallel_world_size() > 1:
            self.data_transport = Transport(groups.get_data_parallel_group())
        parameters, exact = parameters_of(model), copies_in_other_data_groups(model)
        for parameter in parameters:
            if (
                not parameter.tensor.stop_gradient
                and parameter.tensor.dtype not in tensors.ELEMENTS
            ):
                raise NotImplementedError(
                    "under sharding, qcomm syncs fp32, fp16 and bf16 only, and "
                    f"{parameter.name} is {parameter.tensor.dtype}"
                )
        self.channel = Channel(config, parameters, exact, layout)
        self.channel.prepare(self.transport, to_owners=True)
        if self.data_transport:
            self.channel.prepare(self.data_transport)
        self._by_id = {id(parameter.tensor): parameter for parameter in parameters}
        self._in_flight = InFlight()
        self._unchecked: list[Tensor] = []
        self._received: dict[str, GradientSlice] = {}
        self.remembers_received = False
        """Whether `average_received` will follow."""
        self.failure: Exception | None = None
        self.undo = ExitStack()
        for maximum in self.channel.maxima.values():
            self.undo.callback(maximum.register().remove)

    def __str__(self) -> str:
        text = self.channel.describe(self.transport, to_owners=True)
        return text + (
            f" x {self.data_transport.size} data-parallel" if self.data_transport else ""
        )

    def reduce(
        self, gradients: Sequence[tuple[Gradient, int]], group: Any, op: Any, sync_op: bool
    ) -> Any:
        """Each gradient comes with its owner's rank in the group."""
        with self._working():
            owned = [(one, replace(self._part(one), owner=owner)) for one, owner in gradients]
            return self._reduce_to_owners(owned, Transport(group), op, sync_op)

    def reduce_scatter(
        self, gradients: Sequence[Gradient], group: Any, op: Any, sync_op: bool, copies: int = 1
    ) -> Any:
        """Rank i owns the i-th shard of the buffer. Stock would send `copies` times as much."""
        with self._working():
            shards = [(one, part) for one in gradients for part in self._shards(one, group)]
            return self._reduce_to_owners(shards, Transport(group), op, sync_op, copies)

    def all_reduce(
        self, gradients: Sequence[Gradient], group: Any, op: Any, own_shard_only: bool = False
    ) -> None:
        with self._working():
            self.wait()
            if not own_shard_only:
                parts = [self._part(one) for one in gradients]
                self._all_reduce(parts, Transport(group), op)
                for gradient, part in zip(gradients, parts):
                    self._remember(gradient, part)
                return
            parts = [part for one in gradients for part in self._shards(one, self.transport.group)]
            self._all_reduce(
                [part for part in parts if part.owner == self.transport.rank], Transport(group), op
            )
            others = [part.values for part in parts if part.owner != self.transport.rank]
            unsent = ring_bytes(sum(map(tensors.nbytes_of, others)), group.nranks)
            self.channel.stats.stock_bytes += unsent

    def average_received(self) -> None:
        """Average over the data group what this rank owns: its optimizer reads no more."""
        assert self.data_transport is not None
        with self._working():
            self.wait()
            parts, self._received = list(self._received.values()), {}
            self._all_reduce(parts, self.data_transport, ReduceOp.AVG)

    def wait(self, timeout: object = None) -> bool:
        """Finish the sums that were started with `sync_op=False`."""
        self._in_flight.wait()
        if self.channel.has_feedback:
            with tensors.plain_ops():
                self.channel.feedback.check(self._unchecked)
        self._unchecked = []
        return True

    def agree_on_maxima(self) -> None:
        """Of the parameters whose gradients combine by MAX. `store_maxima` then applies them."""
        maxima = [one for one in self.channel.maxima.values() if one.parameter.tensor.trainable]
        with tensors.plain_ops():
            for maximum in maxima:
                if maximum.value is None:
                    maximum.value = paddle.full(
                        maximum.parameter.tensor.shape, -math.inf, "float32"
                    )
            values = [maximum.value for maximum in maxima]
            for transport in filter(None, [self.transport, self.data_transport]):
                reduce_in_buckets(values, ReduceOp.MAX, transport, self.channel.config.bucket_mb)

    def store_maxima(self) -> None:
        """Just before the update, since until then Paddle sums and scales these gradients too."""
        with tensors.plain_ops():
            for maximum in self.channel.maxima.values():
                value, gradient = maximum.value, maximum.parameter.gradient
                if value is not None and gradient is not None and tensors.has_memory(gradient):
                    maximum.value = paddle.where(value > -math.inf, value, paddle.zeros_like(value))
                    maximum.store_in(gradient, True)

    def end_step(self) -> None:
        self.wait()
        self._received = {}
        for maximum in self.channel.maxima.values():
            maximum.value = None
        if self.channel.has_feedback:
            # Only its owner sees a sum that is not finite.
            feedback = self.channel.feedback
            mine = paddle.zeros([], "int32") if feedback.unread is None else feedback.unread
            feedback.settle(any(largest([0], self.transport, mine)))
        self.channel.end_step()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with tensors.plain_ops(), self.channel.timed(self.transport):
            yield

    def _part(self, gradient: Gradient) -> GradientSlice:
        tensor, buffer, offset = gradient
        # The optimizer may also hold parameters that are not the model's. Those travel exact.
        parameter = self._by_id.get(id(tensor)) or Parameter((tensor.name,), tensor, None)
        if buffer.ndim:  # A view of our own, since Paddle releases its tensor after the call.
            buffer = tensors.narrow(buffer.reshape([-1]), offset, offset + tensors.count_of(tensor))
        return self.channel.part(parameter, buffer)

    def _shards(self, gradient: Gradient, group: Any) -> Iterator[GradientSlice]:
        size, whole = gradient.buffer.shape[0] // group.nranks, self._part(gradient)
        start, count = gradient.offset, tensors.count_of(gradient.parameter)
        for owner in range(start // size, -(-(start + count) // size)):
            first, stop = owner * size - start, (owner + 1) * size - start
            yield from whole.cut(max(first, 0), min(stop, count), owner)

    def _reduce_to_owners(
        self,
        pairs: Sequence[tuple[Gradient, GradientSlice]],
        transport: Transport,
        op: Any,
        sync_op: bool,
        copies: int = 1,
    ) -> Any:
        parts = [part for _, part in pairs]
        self.channel.reduce_to_owners(parts, transport, op, None if sync_op else self._in_flight)
        for gradient, part in pairs:
            if part.owner != transport.rank:
                self.channel.stats.stock_bytes += copies * tensors.nbytes_of(part.values)
                continue
            self._unchecked.append(part.values)
            self._remember(gradient, part)
        if sync_op:
            self.wait()
        return self

    def _remember(self, gradient: Gradient, part: GradientSlice) -> None:
        if self.remembers_received and not getattr(gradient.parameter, "no_sync", False):
            self._received[part.key] = part

    def _all_reduce(self, parts: Sequence[GradientSlice], transport: Transport, op: Any) -> None:
        # A gradient that is summed over two groups has a residual for each.
        label = "data" if transport.group.ranks != self.transport.group.ranks else "all"
        parts = [replace(part, key=f"{part.key} {label}") for part in parts]
        self.channel.all_reduce(parts, transport, op)
        self._unchecked += [part.values for part in parts]
        self.wait()
