"""What the ways to send updated weights have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
from paddle import Tensor

from ...codecs import backends
from ...collectives.background import Background
from ...collectives.gather import Pass, Payloads
from ...collectives.plans.bucket_size import fixed_bucket_mb
from ...comm.flags import largest_of
from ...comm.tasks import Queued
from ...comm.transport import Transport
from ...compression.channel import Channel
from ...paddle_compat import tensors
from .weight_slices import WeightSlices, values_for

Key = tuple[int, int, int]
"""Names a `WeightSlice`."""
Passes = tuple[list[int], Pass, Pass]


class WeightTransfer(ABC):
    """One way to give all ranks the weights that each has updated."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.copies: dict[Key, Tensor] = {}
        """A copy of each slice that this rank owns."""
        self.flags_for: Callable[[Transport], Tensor | None] = lambda transport: None
        """Gives another's flags that travel with the checksums, which spares them a wait."""
        self.on_flags: Callable[[Sequence[int]], None] = lambda flags: None

    @abstractmethod
    def payloads(self, slices: WeightSlices, transport: Transport) -> Passes:
        """The size of each slice's payload, and its passes. All ranks of the group call it."""

    def values_per_slice(self, transport: Transport) -> int:
        """A fixed number of values, since a slice is quantized or sent whole as one."""
        return values_for(fixed_bucket_mb(self.channel.config, transport), transport)

    def send(self, slices: WeightSlices, transport: Transport) -> None:
        passes, everything = self.payloads(slices, transport), range(len(slices))
        self.channel.gather_payloads(self._part(slices, passes, everything, transport), transport)

    def send_ahead(
        self, slices: WeightSlices, transport: Transport, stages: Sequence[range], to: Background
    ) -> list[Queued]:
        """Queue each stage of the slices on a second stream. Returns a task for each."""
        passes, layout, tasks = self.payloads(slices, transport), backends.layout_on_device(), []

        def work(payloads: Payloads, held: object) -> None:
            self.channel.gather_payloads(payloads, to.transport)
            tasks.append(Queued())

        for stage in stages:
            to.submit(partial(work, self._part(slices, passes, stage, transport), layout))
        if len(tasks) < len(stages):
            to.join()  # It raises what has gone wrong.
        return tasks

    def _part(
        self, slices: WeightSlices, passes: Passes, numbers: range, transport: Transport
    ) -> Payloads:
        (sizes, *both), part = passes, slice(numbers.start, numbers.stop)

        def for_part(whole: Pass) -> Pass:
            return lambda own, payloads: whole([numbers[at] for at in own], payloads)

        encode, decode = both if len(numbers) == len(slices) else map(for_part, both)
        rounds = slices[0].tensor, self.values_per_slice(transport), sum(slices.sizes[part])
        return Payloads(slices.owners[part], sizes[part], encode, decode, *rounds)

    def before_update(self) -> None:  # noqa: B027  Only a lossy transfer has work to do.
        """Give this rank's optimizer the weights that it left."""

    def after_update(self) -> None:  # noqa: B027
        """Undo that for the weights that have not been sent since, such as frozen ones."""

    def forget_all_but(self, keys: Collection[Key]) -> None:  # noqa: B027
        """Free the copies of other slices, if nothing is lost by that."""

    def make_exact(self) -> None:  # noqa: B027
        """Give all ranks the weights that the optimizers left."""

    def agree_on_checksums(
        self, checksums: np.ndarray | Tensor, numbers: np.ndarray | Tensor, transport: Transport
    ) -> tuple[np.ndarray, list[int]]:
        """Whether all ranks have each checksum, and the largest of each number.

        Both are on the host, or both are int32 on the device.
        """
        flags, count = self.flags_for(transport), checksums.shape[0]
        ends = np.cumsum([count, count, numbers.shape[0]])
        on_device = [] if flags is None else [flags]
        if isinstance(checksums, Tensor):
            on_host = np.empty(0)
            on_device[:0] = checksums, tensors.scalar(-1, checksums) - checksums, numbers
        else:
            on_host = np.concatenate([checksums, ~checksums, numbers])
        most, inverse, numbers, carried = np.split(largest_of(on_host, transport, *on_device), ends)
        if flags is not None:
            self.on_flags(carried.tolist())
        return most == ~inverse, numbers.tolist()
