"""Drives the sharded strategy from Paddle's own calls, in a loop without a Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from paddle import nn

from ...config import ConfigLike
from ...hooks.backward_end import BACKWARD_END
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
        self.on_step_end: Callable[[], None] = lambda: None
        self._is_updating = False
        self.undo.enter_context(BACKWARD_END.listening(self._on_backward_end))
        self.undo.enter_context(around_updates(optimizer, self._update))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Goes around an optimizer step. One that is nested in another counts once."""
        if self._is_updating:
            yield
            return
        self._is_updating = True
        try:
            self.before_update()
            yield
        finally:
            self._is_updating = False
        self.after_update()
        self.on_step_end()

    def _update(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.updating():
            return stock(*args, **kwargs)

    def _on_backward_end(self) -> None:
        self.wait()
        # Now, since a loss scaler that finds an inf never calls the optimizer.
        self.settle_feedback()
