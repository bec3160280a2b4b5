"""A replica whose ranks each update one shard of the model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...comm.flags import gather_json, largest
from ...comm.transport import Transport
from ...paddle_compat import tensors
from ...paddle_compat.optimizer_shards import own_shards
from ...paddle_compat.optimizers import nested_optimizers
from ..sharded.strategy import ShardedStrategy
from .replica import Replica, run_of


class ShardedReplica(Replica):
    def __init__(
        self, inner: ShardedStrategy, optimizer: Any, scaler: Any, world: Transport
    ) -> None:
        parameters = [weight for weight in inner.channel.policy.parameters if weight.is_trainable]
        *_, innermost = nested_optimizers(optimizer)  # Wrappers drop state that they do not know.
        super().__init__(parameters, innermost, scaler)
        self._weight_sync, self._group = inner.weights, inner.transport
        self.sharding = f"shard {self._group.rank} of {self._group.size} under {inner.layout}"
        own = {id(shard.weight): shard for shard in own_shards(optimizer)}
        self.shards = {
            weight.name: own[id(weight.tensor)] for weight in parameters if id(weight.tensor) in own
        }
        runs = {name: (shard.start, shard.size) for name, shard in self.shards.items()}
        self._runs_by_owner = gather_json(runs, self._group)
        if len(set(map(str, gather_json(self._runs_by_owner, world)))) > 1:
            raise ValueError(
                "diloco needs the same shards at every site. Give all ranks the same sharding "
                "options, and their optimizers the same parameters in the same order."
            )

    @tensors.with_plain_ops()
    def finish_transfers(self) -> None:
        self._weight_sync.make_exact()
        self.on_any_rank(False)  # It ends after the transfers that Paddle has overlapped.

    @tensors.with_plain_ops()
    def share(self, names: Collection[str]) -> None:
        for parameter in (weight for weight in self.parameters if weight.name in names):
            for owner, runs in enumerate(self._runs_by_owner):
                if parameter.name in runs:
                    self._group.broadcast(run_of(parameter.tensor, *runs[parameter.name]), owner)

    def on_any_rank(self, flag: bool) -> bool:
        return bool(largest([flag], self._group)[0])
