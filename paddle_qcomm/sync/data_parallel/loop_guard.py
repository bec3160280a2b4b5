"""Notices the mistakes of a training loop by which ranks would train apart without an error."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer
from paddle.optimizer import Optimizer

from ...compression.parameters import Parameter
from ...hooks.distributed import swapped
from ...paddle_compat.versions import require

STEPS_WITHOUT_A_COUNT = 3
"""How many optimizer steps DiLoCo lets pass without `sync.step()`."""

_open: list[LoopGuard] = []
_paddle_hooks = ExitStack()
"""Holds our changes to Paddle's classes while any guard is open."""


class LoopGuard:
    """It talks to no other rank, so it cannot hang where only some ranks make the mistake.

    `needs_wait` is false for a rank that has no one to average with in each step. `on_sharing` is
    called when `is_shared` may have changed.
    """

    def __init__(
        self,
        model: nn.Layer,
        parameters: Sequence[Parameter],
        needs_wait: bool,
        on_sharing: Callable[[], None],
    ) -> None:
        self._model, self._by_id = model, {id(one.tensor): one for one in parameters}
        self._on_sharing = on_sharing
        self.is_accumulating = self.counts_updates = False
        self.warns_of_clearing = True
        self.remedy = (
            "Call GradSync.wait() between the last backward pass and the step. To train a rank "
            "alone, close() the GradSync first, or use no_sync()."
        )
        self._warns_of_local_steps = True
        self._unhooked = list(parameters) if needs_wait else []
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
        if not _open:
            _hook_paddle()
        self._sharers = [one for one in _open if one._by_id.keys() & self._by_id.keys()]
        _open.append(self)
        for other in self._sharers:
            other._sharers.append(self)
            other._on_sharing()
        try:
            self._on_sharing()
            self._hook_trainable()
            if self._sharers:
                warnings.warn(
                    "another GradSync is still open on these parameters, so neither overlaps with "
                    "the backward pass. close() the earlier one before you make the next.",
                    stacklevel=5,
                )
            yield
        finally:
            self._hooks.close()
            self._unhooked = []
            _open.remove(self)
            for other in self._sharers:
                other._sharers.remove(self)
                other._on_sharing()
            self._sharers = []
            if not _open:
                _paddle_hooks.close()

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """Inside, we clear sparse gradients and make them anew by backward passes of our own."""
        self._forget_gradients()
        yield
        self._forget_gradients()
        if self in _open:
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
            self._warn_if_added([one for one in weights if id(one) not in self._by_id])

    def before_clearing(self, weight: Tensor) -> None:
        if self._unaveraged.pop(id(weight), False) and self.warns_of_clearing:
            self.warns_of_clearing = False
            warnings.warn(
                f"the gradient of {self._by_id[id(weight)].name} was cleared before "
                "GradSync.wait() averaged it. Unless you meant to discard it, call wait() after "
                "the backward pass. A pass inside no_sync() can be discarded without this warning.",
                stacklevel=4,
            )

    def _forget_gradients(self) -> None:
        self._unaveraged.clear()
        for other in self._sharers:
            for key in self._by_id:
                other._unaveraged.pop(key, None)

    def _hook_trainable(self) -> None:
        """Paddle takes no hook on a frozen parameter, which may be unfrozen later."""
        for weight in (one.tensor for one in self._unhooked if not one.tensor.stop_gradient):
            hook = functools.partial(self._on_gradient, id(weight))
            self._hooks.callback(weight.register_hook(hook).remove)
        self._unhooked = [one for one in self._unhooked if one.tensor.stop_gradient]

    def _on_gradient(self, key: int, gradient: Tensor) -> None:
        self._unaveraged[key] = self._unaveraged.get(key, False) or not self._is_in_no_sync

    @property
    def _is_in_no_sync(self) -> bool:
        return self.is_accumulating or any(one.is_accumulating for one in self._sharers)

    def _refuse_unaveraged(self, keys: Sequence[int]) -> None:
        if due := [key for key in keys if self._unaveraged[key]]:
            raise RuntimeError(
                f"the optimizer would step on a gradient of {self._by_id[due[0]].name} that qcomm "
                f"has not averaged, so ranks would train apart. {self.remedy}"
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
        """No error, since the loop may average such a gradient by itself."""
        # Names too, since ids are reused. The model is walked once for each new stranger.
        if not (new := {(id(one), one.name) for one in weights} - self._strangers):
            return
        self._strangers |= new
        added = [
            name
            for name, one in self._model.named_parameters()
            if (id(one), one.name) in new
            and all(one.shape)
            and not getattr(one, "no_sync", False)
            and not any(id(one) in guard._by_id for guard in _open)
        ]
        if added:
            more = f" and {len(added) - 1} more" * (len(added) > 1)
            warnings.warn(
                f"qcomm does not sync {added[0]}{more}, which joined the model after GradSync was "
                "made, so ranks train apart there. close() it and make a new one, or set "
                "`no_sync = True` on a parameter that is each rank's own.",
                stacklevel=2,
            )


def _hook_paddle() -> None:
    """On classes: GradSync is given no optimizer, and a copy of a model would copy an attribute."""
    require(Optimizer, "_apply_optimize")
    require(MixPrecisionOptimizer, "clear_grad")
    _call_before(Optimizer, "_apply_optimize", _notice_update)
    _call_before(EagerParamBase, "clear_gradient", _notice_clearing)
    _call_before(MixPrecisionOptimizer, "clear_grad", _notice_clearing_of_masters)


def _call_before(owner: type, name: str, notice: Callable[..., None]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        notice(*args, **kwargs)
        return stock(*args, **kwargs)

    _paddle_hooks.enter_context(swapped(owner, name, noticed))


def _notice_update(
    optimizer: Any, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any
) -> None:
    if paddle.in_dynamic_mode():
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        weights = [weight for weight, gradient in pairs if gradient is not None]
        for guard in _open:
            guard.before_update(weights)


def _notice_clearing(weight: Tensor, *args: Any, **kwargs: Any) -> None:
    if getattr(weight, "main_grad", None) is None:  # Else the gradient that counts stays.
        for guard in _open:
            guard.before_clearing(weight)


def _notice_clearing_of_masters(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    for entry in optimizer._parameter_list:
        for weight in entry["params"] if isinstance(entry, dict) else [entry]:
            for guard in _open:
                guard.before_clearing(weight)
