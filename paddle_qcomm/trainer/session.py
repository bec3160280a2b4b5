"""One run of a Trainer's loop, during which our sync stands in for each stock one."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from ..comm.all_ranks import AllRanks
from ..comm.transport import Transport
from ..compression.meter import total_of
from ..config import ConfigLike
from ..config.names import ACTIVATION_KINDS
from ..hooks.trainer import around_reporting, around_training_step, without_loss_scaler
from ..paddle_compat.frames import is_running
from ..paddle_compat.stopwatch import has_timed_events
from ..sync.report import RunReport, added_since, say_once
from .checkpoints.saves import Saves
from .checkpoints.state_files import StateFiles, warn_of_dropped_state
from .modes import strategy_for


class Session:
    def __init__(self, trainer: Any, config: ConfigLike, loop: FrameType, broadcast: bool) -> None:
        self._args, self._schedule, self._loop = trainer.args, trainer.lr_scheduler, loop
        self._synced = False
        self._last_measured = self._begun = self._micro_batches = self._position = 0
        with ExitStack() as undo:
            if self._args.bf16 and not self._args.fp16:  # It has the range of fp32.
                undo.enter_context(without_loss_scaler(trainer))
            self._strategy = strategy_for(trainer, config, broadcast, self._close_if_abandoned)
            undo.callback(self._strategy.close)
            undo.enter_context(around_training_step(trainer, self._micro_batch))
            self._channel = self._strategy.channel
            changes, folder = "", loop.f_locals.get("resume_from_checkpoint")
            if world := Transport.of():
                self._channel.policy.decision_group = world
                hook = trainer.model_wrapped.register_forward_pre_hook(self._close_if_abandoned)
                undo.callback(hook.remove)
                files = StateFiles(trainer, self._strategy, world)
                if folder and trainer.state.global_step:
                    changes = files.load(str(folder))
                self._saves = Saves(trainer, files.everyone, files.packed_state)
                undo.enter_context(around_reporting(trainer, partial(self._meet, trainer)))
            else:
                warn_of_dropped_state(folder)
                self._saves = Saves(trainer, AllRanks(None), None)
            undo.enter_context(self._saves.taking_part())
            self._report = RunReport(self._strategy)
            self._undo = undo.pop_all()
        self._stats = self._channel.stats
        # Without timed events, a measured step waits for the device around each of its sums.
        is_free = has_timed_events() or not self._strategy.makes_many_sums
        self._steps_between_measurements = 1 if is_free else 20
        self._logged = self._strategy.stats()
        if changes:
            say_once(f"resumed with another config: {changes}")

    def begin_step(self, step: int) -> None:
        """Prepare for an optimizer step. They count from 1."""
        self._micro_batches = 0  # Also after an epoch's leftover ones, which no step counts.
        if step == self._begun:
            return
        self._begun = step
        strategy = getattr(self._args.logging_strategy, "value", self._args.logging_strategy)
        every = self._args.logging_steps if strategy == "steps" else 100
        is_due = step >= self._last_measured + self._steps_between_measurements
        if every > 0 and step % every == 0 and is_due:
            self._strategy.request_measurement()
            self._last_measured = step
        # The Trainer's count is in its checkpoints, and includes the steps that it skips.
        self._channel.policy.step = step - 1

    def sync(self, step: int) -> None:
        self.begin_step(step)
        self._strategy.before_update()
        self._synced, self._position = True, getattr(self._schedule, "last_epoch", -1)

    def end_step(self) -> None:
        if not self._synced:
            raise RuntimeError(
                "the Trainer's loop took an optimizer step without calling on_optimizer_begin, "
                "so qcomm could not average the gradients"
            )
        self._synced, self._begun = False, 0
        was_skipped = getattr(self._schedule, "last_epoch", None) == self._position
        if was_skipped and self._strategy.skips_steps_alone:  # It must not fall behind the others.
            self._schedule.step()
        self._strategy.after_update()
        self._report.end_step()

    def finish(self) -> None:
        """Leaves all ranks with the same weights."""
        self._strategy.finish()

    def logs(self) -> dict[str, float]:
        """The statistics since they were last logged."""
        self._strategy.read_events()  # The Trainer has just waited for its loss.
        before, self._logged = self._logged, self._strategy.stats()
        recent, *further = added_since(before, self._logged)
        if not recent.steps:
            return {}
        overall = total_of([recent, *further])
        timed = recent if recent.timed_steps else self._stats
        logs = {
            "qcomm/ratio": round(recent.ratio, 3),
            "qcomm/total_ratio": round(overall.ratio, 3),
            "qcomm/sync_ms": round(timed.seconds_per_step * 1e3, 2),
            "qcomm/error": round(recent.error, 6),
        }
        for channel, stats in zip(self._strategy.channels[1:], further):
            if channel.kind not in ACTIVATION_KINDS or stats.stock_bytes:
                logs[f"qcomm/{channel.kind}_ratio"] = round(stats.ratio, 3)
            if channel.kind in ACTIVATION_KINDS and stats.stock_bytes:
                logs[f"qcomm/{channel.kind}_bytes"] = stats.bytes_sent // recent.steps
                logs[f"qcomm/{channel.kind}_error"] = round(stats.error, 6)
        if overall.worst_error:
            logs["qcomm/worst_error"] = round(overall.worst_error, 6)
        if self._channel.config.diloco:  # Most intervals send nothing.
            logs["qcomm/ratio"] = round(self._stats.ratio, 3)
            logs["qcomm/total_ratio"] = round(total_of(self._logged).ratio, 3)
            if not self._stats.error:
                del logs["qcomm/error"]
        if self._channel.policy.tuner and recent.ratio > 1 and not recent.error:
            del logs["qcomm/error"]  # Measuring it would spoil the times of `auto`'s trial.
        return logs

    def end_training(self) -> None:
        """Wait for the saves that still run in the background, and log the closing lines."""
        self._saves.complete(waits=True)
        self._report.close()

    def close(self) -> None:
        self._undo.close()

    def _micro_batch(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        self._micro_batches += 1
        is_last = self._micro_batches == self._args.gradient_accumulation_steps
        with self._strategy.micro_batch(is_last):
            return stock(*args, **kwargs)

    def _meet(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        control = trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            occasion = f"the Trainer's report on step {trainer.state.global_step}"
            self._strategy.wait_for_all_ranks(occasion)
        return stock(*args, **kwargs)

    def _close_if_abandoned(self, *hook_arguments: Any) -> None:
        """Close if the loop has ended. A callback added late cannot see its first run raise."""
        if not is_running(self._loop):
            self.close()
