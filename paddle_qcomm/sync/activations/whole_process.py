"""Under `qcomm run`, compresses the activations of a loop, whatever else that loop syncs."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from ...compression.gradient_channel import GradientChannel
from ...compression.policy import Policy
from ...config import Config
from ...hooks.optimizers import STEP_STARTS
from ..report import RunReport
from ..strategy import Strategy
from .exchanges import Activations


class ActivationsOnly(Strategy):
    """A strategy without gradients. `is_on` is false once a Trainer syncs in its place."""

    activations: Activations

    def __init__(self, config: Config, is_on: Callable[[], bool]) -> None:
        own = Config(activations=config.activations, warmup_steps=config.warmup_steps)
        self.channel, self.undo = GradientChannel(Policy(own, [], set())), ExitStack()
        self._is_on, self.has_sent = is_on, False
        self._report: RunReport | None = None
        self._has_new_calls = False
        self.send_activations(Activations(self.channel.policy, self._on_exchange))
        self.undo.enter_context(STEP_STARTS.listening(self._on_step))

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def before_update(self) -> None:
        self.channel.end_step()

    def describe(self) -> str:
        return ""

    def _on_exchange(self) -> bool:
        if is_on := self._is_on():
            self._has_new_calls = self.has_sent = True
        return is_on

    def _on_step(self, optimizer: Any) -> None:
        """End a step, once for all optimizers and loss scalers that follow the same exchanges."""
        if self._report is None and self._is_on():
            self._report = RunReport.of_loops(self)
            atexit.register(self._report.close, self)
        if self._report and self._has_new_calls:
            self._has_new_calls = False
            self.before_update()
            self._report.end_step(self)
