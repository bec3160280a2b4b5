"""Sends the weights that Paddle's sharding asks for, in the way that the config names."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from paddle import Tensor

from ...codecs.catalog import get_codec
from ...codecs.formats import changes
from ...comm.transport import Transport
from ...compression.channel import Channel
from ...compression.tuner import Tuner
from ...config import Config
from ...config.names import AUTO, LOSSLESS
from ...paddle_compat import tensors
from ...paddle_compat.sharding_buffers import offsets_in
from .freed_weights import FreedWeights
from .lossless import lossless_transfer
from .quantized import QuantizedTransfer
from .weight_overlap import Arrival, WeightOverlap
from .weight_slices import Span, WeightSlice, WeightSlices
from .weight_transfer import WeightTransfer

Stock = Callable[[], Any]
"""Makes Paddle's own call, and returns its task."""
_Key = tuple[Any, ...]
"""Names a set of weights that travel together. It starts with their transport."""
_IDLE_STEPS = 8  # How long the plan for a set of weights is kept after it last travelled.


class _Request(NamedTuple):
    tensor: Tensor
    size: int
    owner: int | None
    """The rank that updates the tensor. None if rank i owns the i-th shard."""

    def shards(self, ranks: int) -> list[WeightSlice]:
        if self.owner is not None:
            return [WeightSlice(self.tensor, 0, self.size, self.owner)]
        size = self.size // ranks
        return [WeightSlice(self.tensor, at * size, (at + 1) * size, at) for at in range(ranks)]


class WeightSync:
    """Sends updated weights. `gathers_layers` is true in stage 3, where ranks keep only theirs."""

    def __init__(self, channel: Channel, gathers_layers: bool) -> None:
        self.channel, self._policy, self._config = channel, channel.policy, channel.config
        self._gathers_layers = gathers_layers
        self._way, self._why = way_for(self._config, gathers_layers=gathers_layers)
        self._tuner = channel.tuner = Tuner.for_weights() if self._way == AUTO else None
        lossless = lossless_transfer(channel)
        self._transfer: WeightTransfer = lossless
        self._codec = None
        if self._way not in (AUTO, LOSSLESS, "none"):
            self._codec = get_codec(self._way, bits=self._config.bits)
            self._transfer = QuantizedTransfer(self._codec, channel)
            if gathers_layers and self._codec.bits < 8:
                warnings.warn(
                    f"in stage 3, `weights: {self._way}` rounds the weights themselves and not "
                    "their changes, which can harm the loss below 8 bits. Use int8.",
                    stacklevel=2,
                )
        elif self._way != "none":
            with tensors.plain_ops():
                lossless.check_round_trip()
        self._exact = {id(tensor): tensor for tensor in self._policy.exact_weights}
        self._freed = FreedWeights(parameter.tensor for parameter in self._policy.parameters)
        self._transports = {tuple(channel.transport.group.ranks): channel.transport}
        self._slices: dict[_Key, WeightSlices] = {}
        self._last_used: dict[_Key, int] = {}
        """The value of `_steps` when each set of weights last travelled."""
        self._steps = 0
        self._budgets, channel.budgets.on_check = channel.budgets, self._follow_budgets
        self._is_copy_optional = self._codec is None and self._config.weights != LOSSLESS
        self._batch: dict[Transport, list[tuple[_Request, Arrival]]] | None = None
        self._overlap = WeightOverlap(lossless, channel.device_of)
        self.close = self._overlap.close

    def describe(self) -> str:
        way = "as in stock" if self._way == "none" else self._way
        return f"weights {way} ({self._why})" if self._why else f"weights {way}"

    def carry_flags(
        self,
        flags_for: Callable[[Transport], Tensor | None],
        on_flags: Callable[[Sequence[int]], None],
    ) -> None:
        """Let another's flags travel with the checksums. `on_flags` gets the largest of each."""
        self._transfer.flags_for, self._transfer.on_flags = flags_for, on_flags

    @contextmanager
    def batch(self, may_overlap: bool = False) -> Iterator[None]:
        """Holds back the calls inside, so that all owners send at once.

        With `may_overlap`, Paddle waits for their tasks only after the block.
        """
        if self._batch is not None:
            yield
            return
        self._batch = {}
        try:
            # Stage 3's weights travel beside the computation, where nothing can time them.
            with nullcontext() if self._gathers_layers else self.channel.timed():
                yield
                with tensors.plain_ops():
                    self._overlap.finish()
                    for transport, pairs in self._batch.items():
                        requests, arrivals = zip(*pairs)
                        slices = self._cut(requests, transport)
                        if may_overlap and self.can_overlap:
                            self._overlap.send(slices, transport, arrivals)
                        else:
                            self._transfer.send(slices, transport)
        finally:
            self._batch = None

    def broadcast(self, tensor: Tensor, owner: int, group: Any, stock: Stock) -> Any:
        return self._request(_Request(tensor, tensors.count_of(tensor), owner), group, stock)

    def note_stock_broadcast(self, tensor: Tensor, group: Any) -> None:
        self.channel.note_stock_gather(tensors.nbytes_of(tensor), group.nranks, is_sent=True)

    def all_gather(self, buffer: Tensor, group: Any, stock: Stock) -> Any:
        """Gather a buffer in place, of which rank i owns the i-th shard."""
        count = buffer.shape[0] // group.nranks * group.nranks
        return self._request(_Request(buffer, count, None), group, stock)

    def gather_layer(self, weight: Tensor, own: Tensor, group: Any, stock: Stock) -> Any:
        """Stage 3's gather of one weight. Returns the whole, and a task."""
        count, nbytes, codec = tensors.count_of(own), tensors.nbytes_of(own), self._codec
        # Paddle gathers a frozen weight once and keeps it, and it is then saved as it is.
        is_exact = weight.stop_gradient or id(weight) in self._exact or self._policy.is_warming_up
        if codec is None or is_exact or not _is_plain(own, count) or codec.nbytes(count) >= nbytes:
            self.channel.note_stock_gather(nbytes * group.nranks, group.nranks, is_sent=True)
            return stock()
        with tensors.plain_ops():
            return self.channel.all_gather(own, codec, self._transport_for(group))

    def before_update(self) -> None:
        self._overlap.finish()
        self._freed.before_update()
        with tensors.plain_ops():
            self._transfer.before_update()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Goes around the sharded optimizer's update, and the transfer that it ends with."""
        self.before_update()
        try:
            yield
        finally:
            with tensors.plain_ops():
                self._transfer.after_update()

    def make_exact(self) -> None:
        self._overlap.finish()
        with tensors.plain_ops():
            self._transfer.make_exact()

    @property
    def may_be_ours(self) -> bool:
        """Whether the config lets us send the updated weights, which waits for the device."""
        return self._way != "none" and not self._gathers_layers

    @property
    def can_overlap(self) -> bool:
        """Whether the way in use can run behind the forward pass. A codec's needs Paddle ops."""
        return self.may_be_ours and self._codec is None

    @property
    def keeps_shared_weights(self) -> bool:
        return self._codec is not None and not self._gathers_layers

    def end_step(self) -> None:
        """Free what the coming steps will not need."""
        # Paddle sends other sets of weights as some are frozen, unused or given new buffers.
        self._steps += 1
        self._forget([key for key, at in self._last_used.items() if at + _IDLE_STEPS < self._steps])
        if self._tuner and self._tuner.candidate == "none":
            self._transfer.copies.clear()

    def _request(self, request: _Request, group: Any, stock: Stock) -> Any:
        if self._batch is None:
            with self.batch():
                return self._request(request, group, stock)
        nbytes = request.size * request.tensor.element_size()
        way = self._tuner.candidate if self._tuner else self._way
        is_ours = way != "none" and group.nranks > 1 and _is_plain(request.tensor, request.size)
        is_ours = is_ours and request.tensor not in self._freed
        is_ours = is_ours and self._has_memory_for(request, group)
        self.channel.note_stock_gather(nbytes, group.nranks, is_sent=not is_ours)
        if not is_ours:
            return stock()
        arrival = Arrival()
        self._batch.setdefault(self._transport_for(group), []).append((request, arrival))
        return arrival

    def _has_memory_for(self, request: _Request, group: Any) -> bool:
        """Whether to keep a copy of these weights: if the config asks for it, or it fits."""
        if not self._is_copy_optional:
            return True
        own = request.size if request.owner == group.rank else 0
        own = request.size // group.nranks if request.owner is None else own
        copies = changes.COPY_BYTES * own, changes.COPY_BYTES * request.size
        return self._budgets.admits_copy(*copies, self._transport_for(group))

    def _follow_budgets(self) -> None:
        """Forget the slices whose copies no longer fit, or that would now be cut otherwise."""

        def is_outdated(transport: Transport, slices: WeightSlices) -> bool:
            if self._is_copy_optional and not self._budgets.of(transport).keeps_copy:
                return True
            return not slices.would_be_the_same_at(self._transfer.values_per_slice(transport))

        self._forget([key for key, slices in self._slices.items() if is_outdated(key[0], slices)])

    def _cut(self, requests: Sequence[_Request], transport: Transport) -> WeightSlices:
        # The slices hold their tensors, so no other tensor can get one of these ids.
        key = transport, *((id(tensor), size, owner) for tensor, size, owner in requests)
        if key not in self._slices:
            most = self._transfer.values_per_slice(transport)
            slices: list[WeightSlice] = []
            for request in requests:
                spans = self._spans_in(request.tensor) if self._codec else []
                for shard in request.shards(transport.size):
                    slices += shard.cut(most, spans)
            self._slices[key] = WeightSlices(slices, transport.rank, most)
        self._last_used[key] = self._steps
        return self._slices[key]

    def _spans_in(self, tensor: Tensor) -> list[Span]:
        parameters = self._policy.parameters
        return [
            Span(offset, parameters[at], id(parameters[at].tensor) in self._exact)
            for offset, at in offsets_in(tensor, (parameter.tensor for parameter in parameters))
        ]

    def _forget(self, unused: Sequence[_Key]) -> None:
        for key in unused:
            del self._slices[key], self._last_used[key]
        if unused:
            used = {part.key for slices in self._slices.values() for part in slices}
            self._transfer.forget_all_but(used)

    def _transport_for(self, group: Any) -> Transport:
        """The one transport for these ranks. Stage 2 may spread its broadcasts over many groups."""
        if (ranks := tuple(group.ranks)) not in self._transports:
            self._transports[ranks] = self.channel.transport_for(group)
        return self._transports[ranks]


def way_for(config: Config, *, gathers_layers: bool = False) -> tuple[str, str]:
    """A value of `weights`, and the reason if it is not the one that the config asks for."""
    way = config.weights or (config.codec if config.codec in (AUTO, "none") else LOSSLESS)
    if way in (AUTO, LOSSLESS) and gathers_layers:
        return "none", "stage 3 keeps no earlier weights to compare with"
    return way, ""


def _is_plain(tensor: Tensor, count: int) -> bool:
    """Whether the kernels can work on its memory."""
    is_dense = tensor.ndim and count and tensor.is_contiguous()
    return bool(is_dense) and tensor.dtype in tensors.ELEMENTS
