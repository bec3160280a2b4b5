"""Sends updated weights behind the next forward pass, where Paddle's options ask for that."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

from paddle import Tensor

from ...collectives.background import Background, why_no_background
from ...comm.exact import in_batches
from ...comm.tasks import Finished
from ...comm.transport import Transport
from .weight_slices import WeightSlices
from .weight_transfer import WeightTransfer

_STAGES = 16
"""The first layer waits for one stage. More stages would take more calls."""


class Arrival(Finished):
    """The task of one tensor's weights. It has something to wait for once its batch has ended."""

    def __init__(self) -> None:
        self.task: Any = Finished()

    def wait(self, timeout: object = None) -> bool:
        return bool(self.task.wait())

    def synchronize(self) -> None:
        self.task.synchronize()

    def is_completed(self) -> bool:
        return bool(self.task.is_completed())


class WeightOverlap:
    """Queues a step's transfers on a second stream, in the order in which Paddle asks for them."""

    def __init__(self, transfer: WeightTransfer, device_of: Tensor) -> None:
        self._transfer, self._device_of = transfer, device_of
        self._streams: dict[Transport, Background | None] = {}

    def send(self, slices: WeightSlices, transport: Transport, arrivals: Sequence[Arrival]) -> None:
        """Send the slices, with one of the `arrivals` for each tensor. All ranks call it."""
        if transport not in self._streams:
            # Gloo's calls block for stock too, and nothing would wait for a thread of ours.
            is_barred = transport.blocks or why_no_background(transport, [], self._device_of)
            self._streams[transport] = None if is_barred else Background(transport)
        if (background := self._streams[transport]) is None:
            return self._transfer.send(slices, transport)
        counts = [len(list(parts)) for _, parts in groupby(slices, lambda part: id(part.tensor))]
        runs = [range(end - count, end) for count, end in zip(counts, accumulate(counts))]
        sizes = [sum(slices.sizes[run.start : run.stop]) for run in runs]
        batches = list(in_batches(zip(runs, arrivals), sizes, sum(sizes) / _STAGES))
        stages = [range(batch[0][0].start, batch[-1][0].stop) for batch in batches]
        for batch, task in zip(
            batches, self._transfer.send_ahead(slices, transport, stages, background)
        ):
            for _, arrival in batch:
                arrival.task = task

    def finish(self) -> None:
        """Make the current stream wait for all that was sent."""
        for background in filter(None, self._streams.values()):
            background.join()

    def close(self) -> None:
        self.finish()
        for background in filter(None, self._streams.values()):
            background.close()
        self._streams.clear()
