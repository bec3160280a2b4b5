"""Weights that change as in fine-tuning, on which the commands try our weight transfers."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, cycle, repeat

import numpy as np
import paddle
from paddle import Tensor

from ..comm.flags import same_on_all_ranks
from ..comm.timing import seconds_for
from ..comm.transport import Transport
from ..compression.channel import Channel
from ..compression.policy import Policy
from ..config import Config
from ..config.names import LOSSLESS
from ..paddle_compat import tensors
from ..sync.sharded.weights import WeightSync
from .check.trials import Trial, relative_error

# AdamW moves weights by about `_STEP` at a learning rate of 1e-5.
_DEVIATION, _STEP = 0.02, 4e-6


class WeightUpdates:
    """Stands in for an optimizer: a rank knows all the masters, but writes only its own shard.

    With `samples`, the weights go back and forth between those two, and else they are made up.
    """

    def __init__(
        self, config: Config, count: int, transport: Transport, samples: Sequence[Tensor] = ()
    ) -> None:
        channel = Channel("weights", Policy(config, [], set()))
        channel.join(transport)
        self.sync, self._transport = WeightSync(channel, gathers_layers=False), transport
        count = max(1, count // transport.size) * transport.size
        self._masters = cycle(samples) if samples else _drifting_masters(count)
        self._dtype = samples[0].dtype if samples else paddle.bfloat16
        self._exact = next(self._masters).astype(self._dtype)
        self.weights = tensors.copy_of(self._exact)

    def update(self) -> None:
        self.sync.before_update()
        self._exact = next(self._masters).astype(self._dtype)
        shard = partial(self._transport.shard, rank=self._transport.rank)
        tensors.copy_into(shard(self.weights), shard(self._exact))

    def send(self) -> None:
        group, weights = self._transport.group, self.weights
        own = self._transport.shard(weights, self._transport.rank)
        stock = partial(group.process_group.all_gather, own, weights)
        self.sync.all_gather(weights, group, stock).wait()

    def error(self) -> float:
        return relative_error(self.weights, self._exact)

    def measure(self) -> tuple[float, float]:
        """The seconds of a transfer, and its bits for each weight."""
        self.update()
        self.send()
        self.sync.channel.end_step()  # Or each transfer would be timed, as a first step's is.
        before = copy.copy(stats := self.sync.channel.stats)
        seconds = seconds_for(self.send, self._transport, self.update)
        return seconds, 8 * self.weights.element_size() / stats.since(before).ratio


def _drifting_masters(count: int) -> Iterator[Tensor]:
    noise = np.random.default_rng(0).standard_normal((2, count), np.float32)
    masters, step = map(paddle.to_tensor, (noise[0] * _DEVIATION, noise[1] * _STEP))
    return accumulate(repeat(step), initial=masters)


def weights_trial(config: Config, transport: Transport) -> Trial:
    """Try four updates. Before the last, one rank's weights are spoiled, which must be noticed."""
    job, errors, is_same = WeightUpdates(config, 100_003, transport), [], True
    for step in range(4):
        if step == 3 and transport.rank == 1:
            spoiled = transport.shard(job.weights, 0)
            tensors.copy_into(spoiled, tensors.zeros(len(spoiled), spoiled.dtype, spoiled))
        job.update()
        job.send()
        errors.append(job.error())
        is_same &= same_on_all_ranks([job.weights], transport)
    job.sync.make_exact()
    # A codec's error is a part of one step's change, and a rounding to bf16.
    worst, limit = np.max(errors), 0 if config.weights == LOSSLESS else 2**-9
    result = f"error {worst:.2g}" if worst else "exact"
    trial = Trial(f"weight updates with {config.weights}", result, "")
    trial = trial.expecting(worst <= limit, f"error {worst:.3g}").expecting(is_same, "ranks differ")
    return trial.expecting(job.error() == 0, "the last weights are not the exact ones")
