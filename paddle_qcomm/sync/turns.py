"""Finds the steps of a training loop that updates several models in turn."""

from __future__ import annotations

from collections.abc import Hashable

_MOST_UPDATES_IN_A_TURN = 20


class Turns:
    """A turn ends once each model has been updated, as a GAN's two are.

    One that sits out many updates of another counts as retired.
    """

    def __init__(self) -> None:
        self.count = self.steps = 0
        """`steps` also has each update of a model that trains alone, until the others retire."""
        self._updates: dict[Hashable, int] = {}

    def note_update(self, model: Hashable) -> bool:
        """Returns whether a turn has ended."""
        updates = self._updates
        updates[model] = updates.get(model, 0) + 1
        if not all(updates.values()) and updates[model] <= _MOST_UPDATES_IN_A_TURN:
            return False
        self.steps += 1 if all(updates.values()) else updates[model]
        self._updates = {key: 0 for key, count in updates.items() if count}
        self.count += 1
        return True

    def forget(self, model: Hashable) -> None:
        self._updates.pop(model, None)
