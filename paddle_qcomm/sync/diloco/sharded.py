"""DiLoCo with sharding stage 1 inside each island. A rank syncs its own shard with its peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from paddle import nn

from ...comm.all_ranks import AllRanks
from ...comm.flags import gather_json
from ...comm.groups import subgroup
from ...comm.transport import Transport
from ...config import Config
from ...hooks.loss_scale import track_loss_scale
from ...hooks.sharding.gradient_adapters import adapter_for
from ...hooks.wrappers import around_updates
from ...paddle_compat.layers import is_expert
from ...paddle_compat.topology import Topology
from ...serialization.schemas import Layout
from ..data_parallel.loop_guard import STEPS_WITHOUT_A_COUNT
from ..sharded.self_driven import SelfDrivenSharding
from ..sharded.strategy import ShardedStrategy
from .islands import Islands
from .outer_loop import OuterLoop
from .sharded_replica import ShardedReplica
from .strategy import DiLoCoStrategy, island_config


class ShardedDiLoCo(DiLoCoStrategy):
    """Sharded DiLoCo for a Trainer. `sharded` and `optimizer` are as Paddle has wrapped them."""

    _inner_kind: Callable[..., ShardedStrategy] = ShardedStrategy

    def __init__(
        self,
        model: nn.Layer,
        sharded: nn.Layer,
        optimizer: Any,
        config: Config,
        topology: Topology,
        scaler: Any,
    ) -> None:
        world = Transport.of()
        assert world is not None and config.diloco is not None
        _refuse_unsupported(model, sharded, optimizer, world)
        islands = Islands(world, config.diloco, topology)
        settings = island_config(config).model_copy(update={"diloco": None})
        self._sharding = inner = self._inner_kind(model, sharded, optimizer, settings, topology)
        with ExitStack() as on_error:
            on_error.callback(inner.close)
            inner.channel.policy.decision_group = inner.transport
            if islands.own:
                inner.channel.open(islands.own)
            replica = ShardedReplica(inner, optimizer, scaler, world)
            super().__init__(inner, OuterLoop(config, replica, islands))
            self.follow_warm_up()
            if scaler is not None:
                self._track_scaler(scaler)
            on_error.pop_all()

    def describe(self) -> str:
        return f"{super().describe()}. Inside each island: {self._sharding.describe()}"

    def before_inner_update(self) -> None:
        self.drop_stale_gradients()
        self._sharding.before_update()

    def after_inner_update(self) -> None:
        self._sharding.after_update()

    def follow_warm_up(self) -> None:
        super().follow_warm_up()
        islands = self.outer.islands
        self._sharding.data_transport = islands.peers if self.outer.is_warming_up else islands.own

    def _track_scaler(self, scaler: Any) -> None:
        """Follow the loss scale, and ask only the island for overflows. Fleet's would ask all."""
        islands, island = self.outer.islands, self._sharding.transport
        if len(islands.ranks) < len(islands.replicas):
            island = subgroup(islands.world, islands.ranks[islands.number]) or island

        def skipping_together() -> Transport:
            self.agree_on_state(has_gradients=True)
            self.drop_stale_gradients()
            return islands.world if self.outer.is_warming_up else island

        channel = self._sharding.channel
        self.undo.enter_context(track_loss_scale(scaler, channel, False, skipping_together))


class SelfDrivenShardedDiLoCo(ShardedDiLoCo):
    """Sharded DiLoCo without a Trainer, where Paddle's own calls drive an island's sync."""

    _inner_kind = SelfDrivenSharding

    def __init__(self, model: nn.Layer, sharded: nn.Layer, optimizer: Any, *args: Any) -> None:
        super().__init__(model, sharded, optimizer, *args)
        self._uncounted = 0
        self.undo.enter_context(around_updates(optimizer, self._update))

    def state_dict(self) -> dict[str, Any]:
        self._sharding.before_saving()
        return super().state_dict()

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume, and share the weights in the sharding group, as a forward pass comes next."""
        replica = self.outer.replica
        replica.finish_transfers()
        with AllRanks(self._sharding.transport).doing("resume"):
            super().set_state_dict(state)
        replica.share(replica.names)

    def finish(self) -> None:
        super().finish()
        self._uncounted = 0

    def _update(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._uncounted += 1
        if self._uncounted > STEPS_WITHOUT_A_COUNT:
            raise RuntimeError("with `diloco`, call sync.step() after each optimizer step")
        self.agree_on_state(has_gradients=True)
        self.drop_stale_gradients()
        return stock(*args, **kwargs)

    def before_inner_update(self) -> None:
        self.drop_stale_gradients()

    def after_inner_update(self) -> None:
        self._uncounted = 0


def _refuse_unsupported(
    model: nn.Layer, sharded: nn.Layer, optimizer: Any, world: Transport
) -> None:
    adapter = adapter_for(sharded, optimizer)
    if adapter.layout not in (Layout.STAGE_1, Layout.SPLIT_PARAM):
        raise NotImplementedError(
            f"diloco cannot be used with {adapter.title}. Use stage 1, with or without "
            "`split_param`, or remove `diloco`."
        )
    if any(gather_json(any(map(is_expert, model.parameters())), world)):
        raise NotImplementedError("diloco cannot be used with experts that ranks share")
