"""Tells a new optimizer step from a further sync of gradients that are still accumulating."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from paddle import Tensor

from ...compression.parameters import Parameter
from ...paddle_compat.optimizers import live_optimizers, parameters_in


class StepBoundary:
    """This rank's view of whether a step has ended since the last sync.

    A step ends when an optimizer updates the weights. Until one has, as in a loop that updates
    them by hand, it ends when the gradients are cleared or replaced. A loop that has no optimizer
    and has never cleared them, such as one that only times the sync, takes a step with each sync.

    It listens to `OPTIMIZER_EVENTS`. Without `is_watching`, each sync is a step, as in a Trainer.
    """

    def __init__(self, parameters: Sequence[Parameter], is_watching: bool) -> None:
        self._ids = {id(parameter.tensor) for parameter in parameters}
        self._is_watching, self._has_optimizer = is_watching, False
        self._versions: dict[int, int] = {}
        """What each gradient's version is at its next hook, if it only accumulates until then."""
        self._has_ended, self._steps = True, 0
        self._has_seen_end = False
        self._presumed = 0
        """The syncs that have counted as steps only for lack of any sign of an end."""

    @property
    def is_first_step(self) -> bool:
        return self._steps + (self._has_ended or self._presumes_steps) < 2

    @property
    def steps_to_take_back(self) -> int:
        """The counted steps that a first clearing has shown to be parts of one."""
        return self._presumed if self._has_seen_end else 0

    def has_ended(self, ran_backward: bool) -> bool:
        return self._has_ended or not (ran_backward or self._has_optimizer) or self._presumes_steps

    def end(self) -> None:
        self._has_ended, self._presumed = True, 0

    def after_sync(self, synced: Iterable[Parameter], was_new_step: bool, took_back: int) -> None:
        self._presumed += not self._has_ended and self._presumes_steps
        self._presumed = 0 if took_back else self._presumed
        self._has_ended, self._steps = not self._is_watching, self._steps + was_new_step
        if self._is_watching and not self._has_optimizer:
            # Paddle's own hook adds to a master gradient before ours runs.
            self._versions = {
                id(weight.tensor): gradient.inplace_version + hasattr(weight.tensor, "main_grad")
                for weight in synced
                if (gradient := weight.gradient) is not None
            }

    def on_gradient(self, parameter: Parameter) -> None:
        if self._versions and (version := self._versions.get(id(parameter.tensor))) is not None:
            gradient, self._versions = parameter.gradient, {}
            if gradient is None or gradient.inplace_version != version:
                self._has_ended = self._has_seen_end = True

    def before_update(self, weights: Sequence[Tensor]) -> None:
        if not self._ids.isdisjoint(map(id, weights)):
            self._has_ended = self._has_seen_end = self._has_optimizer = True
            self._versions = {}

    def before_clearing(self, weight: Tensor) -> None:
        if not self._has_optimizer and id(weight) in self._ids:
            self._has_ended = self._has_seen_end = True

    @property
    def _presumes_steps(self) -> bool:
        return not (self._has_seen_end or self._expects_optimizer)

    @cached_property
    def _expects_optimizer(self) -> bool:
        """Whether an optimizer has these weights. Only a second sync in the first step asks."""
        weights = (weight for one in live_optimizers() for weight in parameters_in(one))
        return not self._ids.isdisjoint(map(id, weights))
