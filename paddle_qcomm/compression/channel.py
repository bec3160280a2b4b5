"""A channel: one kind of traffic, with its group, its collectives and their statistics."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.base import FlatCodec
from ..codecs.packers import Packer
from ..codecs.pieces import Matrix
from ..collectives.calls import factor_for
from ..collectives.gather import Payloads, gather_payloads, gather_quantized
from ..collectives.hierarchy import sum_to_all, sum_to_owners
from ..collectives.pipeline import InFlight
from ..collectives.plans.bucket_size import fixed_bucket_mb
from ..collectives.plans.chunks import plan_chunks
from ..collectives.plans.memory_budget import Budgets
from ..collectives.same_setup import agree_on_kernels
from ..comm.exact import exact_all_gather, reduce_in_buckets
from ..comm.transport import Transport, gather_bytes, ring_bytes
from ..paddle_compat import tensors
from .meter import Stats, StepMeter
from .policy import Policy
from .tuner import Tuner

_STOCK_BUCKET_MB = 25


class Summands(NamedTuple):
    """Tensors that share one sum, in the packer that encodes them."""

    packer: Packer
    matrices: Sequence[Matrix]
    owners: Sequence[int] = ()
    """The rank that needs each sum, in rising order, if only one does."""
    is_exact: bool = False
    """Whether they take the CCL's own collective, and no codec."""


class Channel:
    """Sends one kind of traffic, such as `gradients` or `weights`, and counts what it sends.

    A strategy's channels share its policy and its memory budgets.
    """

    transport: Transport
    """The channel's main group, the first that it is given. A job of one rank has none."""

    def __init__(self, kind: str, policy: Policy, budgets: Budgets | None = None) -> None:
        self.kind, self.policy, self.config = kind, policy, policy.config
        self.stats, self.budgets = Stats(), budgets or Budgets()
        self.meter = StepMeter(self.stats, policy)
        weights = [parameter.tensor for parameter in policy.parameters[:1]]
        self.device_of = next(filter(tensors.has_memory, weights), paddle.zeros([1]))
        self.tuner: Tuner | None = None
        """Chooses how this traffic travels, if the config leaves that to `auto`."""
        self.seconds_per_byte: float | None = None
        """What stock takes on its link, if that is not the strategy's. 0 until it is known."""
        self._transports: dict[Any, Transport] = {}

    def join(self, transport: Transport) -> Transport:
        """Send over that group from now on. All its ranks call it at the same point."""
        self.transport = vars(self).get("transport", transport)
        agree_on_kernels(self.device_of, transport)
        return self._transports.setdefault(transport.group, transport)

    def transport_for(self, group: Any) -> Transport:
        """The transport for one of Paddle's groups, which it joins at the first call."""
        return self._transports.get(group) or self.join(Transport(group))

    def all_reduce(
        self,
        sums: Sequence[Summands],
        transport: Transport,
        op: Any,
        is_sample: bool = True,
        tasks: InFlight | None = None,
        is_in_stock: bool = True,
    ) -> None:
        """Reduce in place. With `tasks`, wait for those afterwards.

        Only a call that `is_sample` counts towards the measured error, and only one that
        `is_in_stock` towards stock's bytes.
        """
        factor, observer = factor_for(op, transport.size), self.meter.observer(is_sample)
        for summands in sums:
            packer = summands.packer
            sent = stock = ring_bytes(sum(map(tensors.nbytes_of, packer.values)), transport.size)
            if summands.is_exact:
                bucket_mb = fixed_bucket_mb(self.config, transport)
                reduce_in_buckets(packer.values, op, transport, bucket_mb)
            else:
                how = factor, self.config, observer, tasks, self.budgets.of(transport)
                sent = sum_to_all(packer, summands.matrices, transport, *how)
            self.count_bytes(sent, stock if is_in_stock else 0)

    def average_as_stock(self, gradients: Sequence[Tensor], transport: Transport) -> None:
        """Make the calls of Paddle's reducer: an all-reduce of each bucket, in its own dtype."""

        def average(bucket: Tensor, op: Any, transport: Transport) -> None:
            transport.all_reduce(bucket.scale_(1 / transport.size), op)

        reduce_in_buckets(gradients, ReduceOp.SUM, transport, _STOCK_BUCKET_MB, average)
        self.note_stock_all_reduce(sum(map(tensors.nbytes_of, gradients)), transport.size, True)

    def reduce_to_owners(
        self,
        sums: Sequence[Summands],
        transport: Transport,
        op: Any,
        tasks: InFlight | None,
        stock_bytes: int = 0,
    ) -> None:
        """Give each owner its sums, in place of a call of Paddle's that sends `stock_bytes`."""
        how = factor_for(op, transport.size), self.config, self.meter.observer()
        self.count_bytes(0, stock_bytes)
        for number, (packer, matrices, owners, _) in enumerate(sums):
            if tasks:  # Or the backward pass would wait for the call of the sum before.
                tasks.joins_last_start = number > 0
            in_flight, budget = None if transport.blocks else tasks, self.budgets.of(transport)
            sent = sum_to_owners(packer, matrices, owners, transport, *how, in_flight, budget)
            self.count_bytes(sent, 0)

    def all_gather(
        self, own: Tensor, codec: FlatCodec, transport: Transport
    ) -> tuple[Tensor, InFlight]:
        """Start to gather flat shards, of which this rank's stays exact. Returns also a task."""
        count, others = own.shape[0], transport.size - 1
        whole = tensors.empty(count * transport.size, own.dtype, own)
        shards, matrix = tensors.cut(whole, [count] * transport.size), Matrix(1, count)
        tensors.copy_into(shards[transport.rank], own)
        chunks = plan_chunks((matrix,), codec, matrix.tiles, 1, 0)
        self.count_bytes(others * codec.nbytes(count), others * tensors.nbytes_of(own))
        return whole, InFlight(gather_quantized(own, shards, codec, transport, chunks, False))

    def gather_exactly(self, own: Tensor, transport: Transport) -> Tensor:
        """All ranks' values, flat and in rank order."""
        self.note_stock_gather(tensors.nbytes_of(own) * transport.size, transport.size, True)
        return paddle.concat(exact_all_gather(own, transport))

    def gather_payloads(self, payloads: Payloads, transport: Transport) -> None:
        """Give every rank each owner's payloads."""
        self.count_bytes(gather_bytes(gather_payloads(payloads, transport), transport.size), 0)

    def note_stock_gather(self, nbytes: int, ranks: int, is_sent: bool) -> None:
        """Count a gather of Paddle's with that result, which ours replaces unless it `is_sent`."""
        stock = gather_bytes(nbytes, ranks)
        self.count_bytes(stock if is_sent else 0, stock)

    def note_stock_all_reduce(self, nbytes: int, ranks: int, is_sent: bool = False) -> None:
        """Count an all-reduce of Paddle's, which is left out unless it `is_sent`."""
        stock = ring_bytes(nbytes, ranks)
        self.count_bytes(stock if is_sent else 0, stock)

    def note_sent_by_stock(self, nbytes: int) -> None:
        self.count_bytes(nbytes, nbytes)

    @property
    def is_tuning(self) -> bool:
        return self.tuner is not None and not self.tuner.chosen

    def timed(self) -> AbstractContextManager[None]:
        """A block around a piece of this traffic that the loop waits for."""
        return self.meter.timed(self.transport, self.is_tuning)

    def end_step(self) -> None:
        stopwatch, deciders = self.meter.end_step(), self.policy.decision_group
        if self.tuner and self.is_tuning and deciders:
            self.tuner.note(stopwatch.seconds() if stopwatch else 0.0, deciders)

    def count_bytes(self, sent: int, stock: int) -> None:
        # DiLoCo's thread counts what it sends while the loop counts stock's, so each writes one.
        if sent:
            self.stats.bytes_sent += sent
        if stock:
            self.stats.stock_bytes += stock
