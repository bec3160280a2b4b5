"""One run of a Trainer's loop, during which our sync stands in for each stock one."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from types import FrameType
from typing import Any

import paddle
from rich.filesize import decimal

from ..collectives.transport import Transport
from ..config import ConfigLike
from ..hooks.distributed import swapped
from ..paddle_compat.frames import is_running
from ..sync.topology import is_sharded
from .checkpoints import Checkpoints, on_one_rank
from .modes import Mode, Replicated, Sharded


class Session:
    def __init__(self, trainer: Any, config: ConfigLike, loop: FrameType, broadcast: bool) -> None:
        self._args, self._loop = trainer.args, loop
        self._synced = False
        self._last_measured = self._begun = 0
        with ExitStack() as undo:
            if self._args.bf16 and not self._args.fp16:  # It has the range of fp32.
                undo.enter_context(swapped(trainer, "do_grad_scaling", False))
            self._mode: Mode = (
                Sharded(trainer, config, undo)
                if is_sharded()
                else Replicated(trainer, config, undo, broadcast, self._close_if_abandoned)
            )
            self._compressor = self._mode.channel
            changes, folder = "", loop.f_locals.get("resume_from_checkpoint")
            if world := Transport.of():
                self._compressor.decision_group = world
                hook = trainer.model_wrapped.register_forward_pre_hook(self._close_if_abandoned)
                undo.callback(hook.remove)
                checkpoints = Checkpoints(trainer, self._mode, world)
                if folder and trainer.state.global_step:
                    changes = checkpoints.load(str(folder))
                undo.enter_context(checkpoints.saving())
            else:
                undo.enter_context(on_one_rank(trainer, folder))
            self._undo = undo.pop_all()
        self._stats = self._compressor.stats
        self._logged = copy.copy(self._stats)
        self._say(str(self._mode))
        if changes:
            self._say(f"resumed with another config: {changes}")

    def begin_step(self, step: int) -> None:
        """Optimizer steps count from 1."""
        self._mode.begin_step()
        if step == self._begun:
            return
        self._begun = step
        strategy = getattr(self._args.logging_strategy, "value", self._args.logging_strategy)
        every = self._args.logging_steps if strategy == "steps" else 100
        is_due = step >= self._last_measured + self._mode.steps_between_measurements
        if every > 0 and step % every == 0 and is_due:
            self._compressor.measure_next()
            self._last_measured = step
        # The Trainer's count is in its checkpoints, and includes the steps that it skips.
        self._compressor.step = step - 1

    def sync(self, step: int) -> None:
        self.begin_step(step)
        self._mode.before_update()
        self._synced = True

    def end_step(self) -> None:
        if not self._synced:
            raise RuntimeError(
                "the Trainer's loop took an optimizer step without calling on_optimizer_begin, "
                "so qcomm could not average the gradients"
            )
        self._synced, self._begun = False, 0
        self._mode.after_update()

    def finish(self) -> None:
        """Leaves all ranks with the same weights."""
        self._mode.finish()

    def logs(self) -> dict[str, float]:
        """The statistics since they were last logged."""
        recent, self._logged = self._stats.since(self._logged), copy.copy(self._stats)
        if not recent.steps:
            return {}
        timed = recent if recent.timed_steps else self._stats
        logs = {
            "qcomm/ratio": round(recent.ratio, 3),
            "qcomm/sync_ms": round(timed.seconds_per_step * 1e3, 2),
            "qcomm/error": round(recent.error, 6),
        }
        if self._compressor.config.diloco:  # Most intervals send nothing.
            logs["qcomm/ratio"] = round(self._stats.ratio, 3)
            if not self._stats.error:
                del logs["qcomm/error"]
        if self._compressor.tuner and recent.ratio > 1 and not recent.error:
            del logs["qcomm/error"]  # Measuring it would spoil the times of `auto`'s trial.
        return logs

    def report(self) -> None:
        stats = self._stats
        if stats.steps:
            self._say(
                f"sent {decimal(stats.bytes_sent)} per link instead of "
                f"{decimal(stats.stock_bytes)} ({stats.ratio:.2f}x fewer bytes), "
                f"{'about ' * (stats.timed_steps < stats.steps)}"
                f"{stats.seconds_per_step * stats.steps:.1f} s in sync over {stats.steps} steps"
            )

    def close(self) -> None:
        self._undo.close()

    def _close_if_abandoned(self, *hook_arguments: Any) -> None:
        """A callback that was added late cannot see its first run raise, so it finds out here."""
        if not is_running(self._loop):
            self.close()

    def _say(self, message: str) -> None:
        if paddle.distributed.get_rank() == 0:
            print(f"[qcomm] {message}", flush=True)
