"""Notices the mistakes of a training loop by which ranks would train apart without an error."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from paddle import Tensor, nn

from ...compression.parameters import Parameter
from ...hooks.optimizers import OPTIMIZER_EVENTS
from ...paddle_compat.layers import is_never_synced

STEPS_WITHOUT_A_COUNT = 3
"""How many optimizer steps DiLoCo lets pass without `sync.step()`."""
_REMEDIES = (
    "Call GradSync.wait() between the last backward pass and the step. To train a rank alone, "
    "close() the GradSync first, or use no_sync().",
    "The Trainer's loop took this step without calling on_optimizer_begin, or ran a backward pass "
    "after qcomm's sync.",
)


class LoopGuard:
    """Watches a loop on this rank alone, so it cannot hang where only some make the mistake.

    `needs_wait` is false for a rank that has no one to average with in each step. `on_sharing` is
    called when `is_shared` may have changed.
    """

    def __init__(
        self,
        model: nn.Layer,
        parameters: Sequence[Parameter],
        needs_wait: bool,
        in_trainer: bool,
        on_sharing: Callable[[], None],
    ) -> None:
        self._model, self._by_id = model, {id(weight.tensor): weight for weight in parameters}
        self._on_sharing = on_sharing
        self.is_accumulating = self.counts_updates = False
        # A Trainer calls wait() in each step, so a batch that it drops is no sign of a mistake.
        self._warns_of_clearing, self._remedy = not in_trainer, _REMEDIES[in_trainer]
        self._warns_of_local_steps = True
        self._unhooked = [weight.tensor for weight in parameters] if needs_wait else []
        self._hooks = ExitStack()
        self._unaveraged: dict[int, bool] = {}
        """For each such gradient, whether a backward pass outside `no_sync()` added to it."""
        self._updates: Counter[int] = Counter()
        self._sharers: list[LoopGuard] = []
        self._strangers: set[tuple[int, str]] = set()

    @property
    def is_shared(self) -> bool:
        """Whether another open GradSync has some of the same parameters."""
        return bool(self._sharers)

    @contextmanager
    def watching(self) -> Iterator[None]:
        others = _open_guards()
        self._sharers = [other for other in others if other._by_id.keys() & self._by_id.keys()]
        for other in self._sharers:
            other._sharers.append(self)
            other._on_sharing()
        try:
            self._hooks.enter_context(OPTIMIZER_EVENTS.listening(self))
            self._on_sharing()
            self._hook_trainable()
            if self._sharers:
                warnings.warn(
                    "another GradSync is still open on these parameters, so neither overlaps with "
                    "the backward pass. close() the earlier one before you make the next.",
                    stacklevel=7,
                )
            yield
        finally:
            self._hooks.close()
            for other in self._sharers:
                other._sharers.remove(self)
                other._on_sharing()
            self._unhooked, self._sharers = [], []

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """A block in which we clear sparse gradients, and make them anew by backward passes."""
        self._forget_gradients()
        yield
        self._forget_gradients()
        if self in OPTIMIZER_EVENTS.listeners:
            self._hook_trainable()

    def count_updates_anew(self) -> None:
        self.counts_updates = True
        for guard in (self, *self._sharers):
            guard._updates.clear()

    def before_update(self, weights: Sequence[Tensor]) -> None:
        self._hook_trainable()
        ours = [key for key in map(id, weights) if key in self._by_id]
        if self._unaveraged:
            self._refuse_unaveraged([key for key in ours if key in self._unaveraged])
        if self.counts_updates and ours:
            self._updates.update(ours)
            if max(self._updates.values()) > STEPS_WITHOUT_A_COUNT:
                raise RuntimeError(
                    "with `diloco`, call sync.step() after each optimizer step. The optimizer has "
                    f"taken {STEPS_WITHOUT_A_COUNT} steps without it, so ranks are training apart."
                )
        if len(ours) < len(weights):
            self._warn_if_added([weight for weight in weights if id(weight) not in self._by_id])

    def before_clearing(self, weight: Tensor) -> None:
        if self._unaveraged.pop(id(weight), False) and self._warns_of_clearing:
            self._warns_of_clearing = False
            warnings.warn(
                f"the gradient of {self._by_id[id(weight)].name} was cleared before "
                "GradSync.wait() averaged it. Unless you meant to discard it, call wait() after "
                "the backward pass. A pass inside no_sync() can be discarded without this warning.",
                stacklevel=5,
            )

    def _forget_gradients(self) -> None:
        self._unaveraged.clear()
        for other in self._sharers:
            for key in self._by_id:
                other._unaveraged.pop(key, None)

    def _hook_trainable(self) -> None:
        self._unhooked = hook_trainable(self._unhooked, self._on_gradient, self._hooks)

    def _on_gradient(self, key: int, gradient: Tensor) -> None:
        self._unaveraged[key] = self._unaveraged.get(key, False) or not self._is_in_no_sync

    @property
    def _is_in_no_sync(self) -> bool:
        return self.is_accumulating or any(guard.is_accumulating for guard in self._sharers)

    def _refuse_unaveraged(self, keys: Sequence[int]) -> None:
        if due := [key for key in keys if self._unaveraged[key]]:
            raise RuntimeError(
                f"the optimizer would step on a gradient of {self._by_id[due[0]].name} that qcomm "
                f"has not averaged, so ranks would train apart. {self._remedy}"
            )
        if keys and self._warns_of_local_steps and not self._is_in_no_sync:
            self._warns_of_local_steps = False
            warnings.warn(
                f"the optimizer steps on this rank's own gradient of {self._by_id[keys[0]].name}, "
                "made inside no_sync(). Call GradSync.wait() after that block. If you mean a "
                "local step, take it inside the block.",
                stacklevel=2,
            )

    def _warn_if_added(self, weights: Sequence[Tensor]) -> None:
        """Warn of weights that joined the model late. The loop may average those by itself."""
        # Names too, since ids are reused. The model is walked once for each new stranger.
        if not (new := {(id(weight), weight.name) for weight in weights} - self._strangers):
            return
        self._strangers |= new
        added = [
            name
            for name, weight in self._model.named_parameters()
            if (id(weight), weight.name) in new
            and all(weight.shape)
            and not is_never_synced(weight)
            and not any(id(weight) in guard._by_id for guard in _open_guards())
        ]
        if added:
            more = f" and {len(added) - 1} more" if len(added) > 1 else ""
            warnings.warn(
                f"qcomm does not sync {added[0]}{more}, which joined the model after GradSync was "
                "made, so ranks train apart there. close() it and make a new one, or set "
                "`no_sync = True` on a parameter that is each rank's own.",
                stacklevel=2,
            )


def hook_trainable(
    weights: list[Tensor], hook: Callable[..., Any], undo: ExitStack
) -> list[Tensor]:
    """Call `hook(id(weight), gradient)`. Returns the frozen weights, which take no hook yet."""
    for weight in weights:
        if not weight.stop_gradient:
            undo.callback(weight.register_hook(functools.partial(hook, id(weight))).remove)
    return [weight for weight in weights if weight.stop_gradient]


def _open_guards() -> list[LoopGuard]:
    return [listener for listener in OPTIMIZER_EVENTS.listeners if isinstance(listener, LoopGuard)]
