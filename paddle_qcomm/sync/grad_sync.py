"""`GradSync`: averages a model's gradients over the ranks."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn

from ..collectives.exact import exact_broadcast
from ..collectives.transport import Transport
from ..compression.channel import Channel
from ..compression.meter import Stats
from ..compression.parameters import shared_parameters, shared_state
from ..config import ConfigLike
from ..hooks.distributed import swapped
from ..hooks.loss_scale import track_loss_scale
from ..hooks.reducer import reducer_turned_off, refuse_sparse_reducer
from ..paddle_compat import tensors
from ..paddle_compat.versions import require, warn_if_untested
from .agreement import agree_on_setup, agree_on_state
from .data_parallel.averager import Averager
from .data_parallel.loop_guard import STEPS_WITHOUT_A_COUNT, LoopGuard
from .diloco.islands import Islands
from .diloco.outer_loop import OuterLoop
from .diloco.replica import Replica
from .topology import copies_in_other_data_groups, refuse_unsupported


class GradSync:
    """Call `wait()` between the backward pass and the optimizer's step.

    Gradients start to travel during a backward pass outside `no_sync()`, and are off their
    parameters until `wait()` returns. An optimizer that steps on them before then raises.

    Every rank must create it at the same point: it checks that ranks have the same config and
    parameters, and copies the first rank's weights to the others unless `broadcast` is false.
    A `paddle.DataParallel` model stops syncing by itself until `close()`. With fp16, pass the
    `GradScaler`, and call `wait()` before it unscales. With `diloco`, pass the optimizer, call
    `step()` after each of its steps, and `finish()` at the end.
    """

    def __init__(
        self,
        model: nn.Layer,
        config: ConfigLike = "int8",
        *,
        group: Any = None,
        broadcast: bool = True,
        scaler: Any = None,
        optimizer: Any = None,
    ) -> None:
        if not isinstance(model, nn.Layer):
            raise TypeError(f"GradSync takes a paddle.nn.Layer, not {type(model).__name__}")
        warn_if_untested()
        wrapper = model if isinstance(model, paddle.DataParallel) else None
        if wrapper is not None:
            require(wrapper, "_layers", "group", "grad_need_sync")
            refuse_sparse_reducer(wrapper)
            model, group = wrapper._layers, group or wrapper.group
        refuse_unsupported(model, group)
        inside = world = Transport.of(group)
        self.config = config = agree_on_setup(model, config, world)
        if config.diloco and optimizer is None:
            raise TypeError("with `diloco`, pass the optimizer to GradSync, as `optimizer=`")
        islands = Islands(world, config.diloco) if world and config.diloco else None
        if islands and config.diloco:
            changes = {"codec": config.diloco.island_codec, "rules": (), "error_feedback": None}
            inside, config = islands.own, config.model_copy(update=changes)
        if world and broadcast:
            with tensors.plain_ops():
                for tensor in shared_state(model).values():
                    exact_broadcast(tensor.detach(), world)
        parameters, exact = shared_parameters(model), copies_in_other_data_groups(model)
        self._frozen = [one for one in parameters if one.tensor.stop_gradient]
        self._outer: OuterLoop | None = None
        self._waits, self._closed = 0, False
        self._is_agreed = False
        with ExitStack() as undo:
            self._averager = Averager(config, parameters, exact, inside, undo)
            self._compressor = self._averager.channel
            if scaler is not None:
                undo.enter_context(track_loss_scale(scaler, self._compressor, sums_come_first=True))
            if world and wrapper is not None:
                undo.enter_context(reducer_turned_off(wrapper))
            if world and islands:
                trainable = [one for one in parameters if not one.tensor.stop_gradient]
                replica = Replica(trainable, optimizer, scaler)
                self._outer = OuterLoop(self.config, trainable, replica, world, islands)
                undo.callback(self._outer.close)
            self._guard = LoopGuard(model, parameters, inside is not None, self._hold_or_release)
            if world:  # One rank alone trains right whatever its loop leaves out.
                undo.enter_context(self._guard.watching())
            self._undo = undo.pop_all()
        self._guard.counts_updates = self._outer is not None

    @property
    def stats(self) -> Stats:
        return self._reporter.stats

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients accumulate on this rank. Inside, `wait()` does nothing."""
        try:
            with swapped(self._guard, "is_accumulating", True):
                self._hold_or_release()
                yield
        finally:
            self._hold_or_release()

    def wait(self) -> None:
        """Average the gradients. A parameter that no rank used keeps `grad is None`."""
        if self._closed:
            raise RuntimeError("this GradSync is closed, so it no longer averages gradients")
        if self._guard.is_accumulating:
            return
        self._waits += 1
        if self._outer:
            if not self._outer.steps and self._waits > STEPS_WITHOUT_A_COUNT:
                raise RuntimeError("with `diloco`, call sync.step() after each optimizer step")
            self._outer.before_update()
        elif self._averager.transport and not self._is_agreed:
            agree_on_state(self._compressor, self._averager.transport)
            self._is_agreed = True
        with self._guard.averaging(), swapped(self._averager, "is_accumulating", False):
            self._averager.average()

    def step(self) -> None:
        """With `diloco`, call it after each optimizer step, also a skipped one."""
        if self._outer is None:
            return
        if not all(one.tensor.stop_gradient for one in self._frozen):
            raise RuntimeError(
                "a weight was unfrozen, and DiLoCo has no anchor for it. Call finish() and close() "
                "before you unfreeze it, and then make a new GradSync."
            )
        self._guard.count_updates_anew()
        self._outer.step()

    def finish(self) -> None:
        """With `diloco`, give all ranks the same weights. Call it before you save the model."""
        if self._outer:
            self._outer.finish()
            self._guard.counts_updates = False  # A rank may now go on alone.

    def state_dict(self) -> dict[str, Any]:
        """This rank's own. With `diloco`, it includes the rank's weights and optimizer state."""
        if self._outer is None:
            return self._compressor.state_dict()
        outer = {**self._outer.state_dict(), "island": self._compressor.state_dict()}
        return {**self._outer.channel.state_dict(), "diloco": outer}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reporter.set_state_dict(state)
        if self._outer and "diloco" in state:
            try:
                self._compressor.set_state_dict(state["diloco"]["island"])
                self._outer.set_state_dict(state["diloco"])
            except (KeyError, TypeError, AttributeError, AssertionError) as error:
                raise ValueError(f"DiLoCo's state does not fit this job: {error!r}") from error
        elif self._outer:
            self._outer.start_anew()
            warnings.warn("DiLoCo starts anew, from the present weights", stacklevel=2)

    def close(self) -> None:
        """Remove the hooks, and let a `DataParallel` model sync by itself again."""
        if self._outer and not (self._outer.is_shared or self._closed or sys.exc_info()[0]):
            warnings.warn("ranks keep different weights, as finish() was not called", stacklevel=2)
        self._closed = True
        self._undo.close()

    def __str__(self) -> str:
        line = str(self._outer or self._averager)
        held = ", no overlap (another GradSync is open on these parameters)"
        return line.replace(", overlap", held) if self._guard.is_shared else line

    def _hold_or_release(self) -> None:
        # Overlap takes gradients off their parameters, where another GradSync would miss them.
        self._averager.is_accumulating = self._guard.is_accumulating or self._guard.is_shared

    @property
    def _reporter(self) -> Channel:
        """The one whose traffic crosses the slow link."""
        return self._outer.channel if self._outer else self._compressor
