"""Drives the sharded strategy from Paddle's own calls, in a loop without a Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

from paddle import nn

from ...comm.transport import Transport
from ...config import Config
from ...hooks.backward.end import BACKWARD_END
from ...hooks.backward.forward_outputs import ForwardOutputs
from ...hooks.optimizers import STEP_STARTS, preceded_by
from ...hooks.swap import swapped
from ...hooks.wrappers import around_updates
from ...paddle_compat.sharding_buffers import Gradient
from ...paddle_compat.topology import Topology
from .strategy import ShardedStrategy

_SYNCED: WeakSet[nn.Layer] = WeakSet()


class SelfDrivenSharding(ShardedStrategy):
    def __init__(
        self, model: nn.Layer, sharded: nn.Layer, optimizer: Any, config: Config, topology: Topology
    ) -> None:
        if model in _SYNCED:
            raise ValueError(
                "qcomm is turned on twice for this model. Keep one GradSync, or `qcomm run`."
            )
        super().__init__(model, sharded, optimizer, config, topology)
        _SYNCED.add(model)
        self.undo.callback(_SYNCED.discard, model)
        if self.data_transport:  # Sharding groups that meet there must choose the same codec.
            self.channel.policy.decision_group = Transport.of()
        self.on_step_end: Callable[[], None] = lambda: None
        self._is_updating = False
        self._summed: set[int] = set()
        """The ids of the parameters that Paddle has summed in the present micro-batch."""
        self._outputs = ForwardOutputs()
        watch = model.register_forward_post_hook(lambda _, __, made: self._outputs.watch(made))
        self.undo.callback(watch.remove)
        self.undo.enter_context(STEP_STARTS.listening(lambda optimizer: self.wait()))
        self.undo.enter_context(preceded_by(optimizer, "clear_grad", lambda *_, **__: self.wait()))
        self.undo.enter_context(BACKWARD_END.listening(self._on_backward_end))
        self.undo.enter_context(around_updates(optimizer, self._update))

    def _update(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_updating:  # `minimize` may call `step`.
            return stock(*args, **kwargs)
        with swapped(self, "_is_updating", True):
            self.wait()
            self.before_update()
            result = stock(*args, **kwargs)
        self._summed.clear()
        self.after_update()
        self.on_step_end()
        return result

    def before_sum(self, gradients: Iterable[Gradient], group: Any) -> None:
        """Notices a new micro-batch, by a gradient that comes again.

        Ranks may run different numbers of backward passes, but Paddle makes the same sums on all.
        """
        keys = [id(gradient.parameter) for gradient in gradients]
        if group.ranks == self.transport.group.ranks and not self._summed.isdisjoint(keys):
            self._summed.clear()
            self.wait()
            # Now, since a loss scaler that finds an inf never calls the optimizer.
            self.flags.end_feedback_check(self.transport)
        self._summed.update(keys)

    def _on_backward_end(self) -> None:
        """Finish the sums, so that the loop may read them. A rank that has split its backward pass
        does so after the last part, as it must send the same batches as the others."""
        weights = self.channel.policy.parameters
        is_whole = all(id(one.tensor) in self._summed for one in weights if one.is_trainable)
        if is_whole or not self._outputs.may_be_reached:
            self.wait()
