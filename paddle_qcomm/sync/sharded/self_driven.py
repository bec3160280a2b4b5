"""Drives the sharded strategy from Paddle's own calls, in a loop without a Trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from paddle import nn

from ...collectives.transport import Transport
from ...config import ConfigLike
from ...hooks.backward_end import BACKWARD_END
from ...hooks.swap import swapped
from ...hooks.wrappers import around_updates
from ...paddle_compat.topology import Topology
from ..agreement import agree_on_job
from .strategy import ShardedStrategy

_SYNCED: WeakSet[nn.Layer] = WeakSet()


class SelfDrivenSharding(ShardedStrategy):
    def __init__(
        self,
        model: nn.Layer,
        sharded: nn.Layer,
        optimizer: Any,
        source: ConfigLike,
        topology: Topology,
    ) -> None:
        if model in _SYNCED:
            raise ValueError(
                "qcomm is turned on twice for this model. Keep one GradSync, or `qcomm run`."
            )
        super().__init__(model, sharded, optimizer, agree_on_job(model, source, topology), topology)
        _SYNCED.add(model)
        self.undo.callback(_SYNCED.discard, model)
        if self.data_transport:  # Sharding groups that meet there must choose the same codec.
            self.channel.policy.decision_group = Transport.of()
        self.on_step_end: Callable[[], None] = lambda: None
        self._is_updating = False
        self.undo.enter_context(BACKWARD_END.listening(self._on_backward_end))
        self.undo.enter_context(around_updates(optimizer, self._update))

    def _update(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_updating:  # `minimize` may call `step`.
            return stock(*args, **kwargs)
        with swapped(self, "_is_updating", True):
            self.before_update()
            result = stock(*args, **kwargs)
        self.after_update()
        self.on_step_end()
        return result

    def _on_backward_end(self) -> None:
        self.wait()
        # Now, since a loss scaler that finds an inf never calls the optimizer.
        # Not over all ranks, since a pipeline's stages end their passes at different times.
        self.settle_feedback(self.transport)
