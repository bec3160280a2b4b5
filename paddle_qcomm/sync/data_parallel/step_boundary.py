"""Tells a new optimizer step from a further sync of gradients that are still accumulating."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from paddle import Tensor

from ...compression.parameters import Parameter


class StepBoundary:
    """This rank's view of whether a step has ended since the last sync.

    A step ends when an optimizer updates the weights. Until one has, as in a loop that updates
    them by hand, it ends when the gradients are cleared or replaced. It listens to
    `OPTIMIZER_EVENTS`. Without `is_watching`, each sync is a step, as in a Trainer.
    """

    def __init__(self, parameters: Sequence[Parameter], is_watching: bool) -> None:
        self._ids = {id(parameter.tensor) for parameter in parameters}
        self._is_watching, self._has_optimizer = is_watching, False
        self._versions: dict[int, int] = {}
        """What each gradient's version is at its next hook, if it only accumulates until then."""
        self._has_ended, self._steps = True, 0

    @property
    def is_first_step(self) -> bool:
        return self._steps + self._has_ended < 2

    def has_ended(self, ran_backward: bool) -> bool:
        return self._has_ended or not (ran_backward or self._has_optimizer)

    def end(self) -> None:
        self._has_ended = True

    def after_sync(self, synced: Iterable[Parameter], was_new_step: bool) -> None:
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
            self._has_ended |= gradient is None or gradient.inplace_version != version

    def before_update(self, weights: Sequence[Tensor]) -> None:
        if not self._ids.isdisjoint(map(id, weights)):
            self._has_ended = self._has_optimizer = True
            self._versions = {}

    def before_clearing(self, weight: Tensor) -> None:
        self._has_ended |= not self._has_optimizer and id(weight) in self._ids
