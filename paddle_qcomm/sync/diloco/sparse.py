"""Averages only the largest of the islands' moves. Error feedback keeps the rest for later."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import paddle
from paddle import Tensor

from ...codecs.top_k import TopK
from ...collectives.hierarchy import arranged
from ...collectives.plan import ALIGNMENT, round_up
from ...compression.channel import Channel
from ...config import DiLoCo
from ...paddle_compat import tensors
from .islands import Islands
from .replica import Replica
from .store import Store


class SparseAverage:
    """An island's replicas have all moved alike, so its first one sends for them."""

    def __init__(
        self, channel: Channel, replica: Replica, islands: Islands, settings: DiLoCo, errors: Store
    ) -> None:
        assert settings.density
        self._stats, self._errors, self._decay = channel.stats, errors, settings.error_decay
        self.formats = {
            name: TopK(shard.size, settings.density)
            for name, shard in replica.shards.items()
            if name not in channel.policy.matched_by_rules
        }
        """By name. A weight that a rule matches travels whole, in the rule's codec."""
        wire, members = channel.transport, islands.members
        self._shares = [len(island) / wire.size for island in members]
        self._senders, self._inside = None, None
        if len(members) == wire.size:
            self._senders = wire
        else:
            known = wire.agreed.hosts
            groups = known if known and known.members == members else arranged(wire, members)
            self._senders, self._inside = (
                None if groups.local_rank else groups.between,
                groups.inside,
            )
        self._arriving: tuple[list[str], Tensor] | None = None

    def prepare(self, moves: Mapping[str, Tensor]) -> Callable[[], None]:
        """The collective. `collect` then has the averages."""
        size = round_up(sum(self.formats[name].nbytes for name in moves), ALIGNMENT)
        device_of, mine = next(iter(moves.values())), None
        if self._senders:
            payloads = np.concatenate([self._encoded(name, move) for name, move in moves.items()])
            mine = tensors.to_device(np.pad(payloads, (0, size - len(payloads))), device_of)
        gathered = tensors.empty(size * len(self._shares), paddle.uint8, device_of)
        self._arriving = list(moves), gathered
        self._stats.bytes_sent += size * (len(self._shares) - 1)

        def gather() -> None:
            if self._senders:
                self._senders.start_gather(gathered, mine).wait()
            if self._inside:
                self._inside.broadcast(gathered)

        return gather

    def collect(self, averages: dict[str, Tensor]) -> None:
        """Once the collective has ended. It puts each average in the place of its move."""
        if self._arriving is None:
            return
        (names, gathered), self._arriving, start = self._arriving, None, 0
        payloads = tensors.to_host(gathered).reshape(len(self._shares), -1)
        for name in names:
            codec, move = self.formats[name], averages[name]
            total = tensors.zeros(tensors.count_of(move), paddle.float32, move)
            for payload, share in zip(payloads, self._shares):
                total = codec.decode(payload[start : start + codec.nbytes]).added_to(total, share)
            averages[name], start = total.reshape(move.shape), start + codec.nbytes

    def forget(self) -> None:
        """What has not been collected, since another state takes its place."""
        self._arriving = None

    def _encoded(self, name: str, move: Tensor) -> np.ndarray:
        owed = self._errors[name] * self._decay + move if name in self._errors else move
        codec, flat = self.formats[name], owed.reshape([-1])
        payload = codec.encode(flat)
        self._errors[name] = codec.decode(payload).added_to(flat, -1).reshape(move.shape)
        return payload
