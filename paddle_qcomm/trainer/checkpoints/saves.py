"""Takes part in each of the Trainer's saves, so that a kill at any moment costs no checkpoint.

Every rank marks the folder as unfinished before any writes to it. A rank's mark becomes its state
file once all that the rank has saved is on disk, so a checkpoint without marks is complete.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ...comm.all_ranks import AllRanks
from ...hooks.background_saves import Wait, background_writes, wait_for_zero_cost_save
from ...hooks.trainer import around_reporting, around_saving, around_step_end, rotations_put_off
from ...paddle_compat.trainers import (
    callbacks_that_save,
    files_that_spoil_a_save,
    is_zero_cost_step,
    saves_at_zero_cost,
    trainer_state_in,
)
from .disk import create_mark, flush, flush_trainer_files
from .folders import (
    checkpoints_in,
    folder_for,
    guard_file,
    our_files,
    state_file,
    unfinished_after,
    unfinished_file,
)
from .rotation import rotate
from .spares import drop_spare, set_aside

# Ranks that wait for a slow disk keep meeting, since one long collective would time out.
_SECONDS_BETWEEN_MEETINGS = 1.0


class Save:
    """This rank's part of one checkpoint. A thread finishes it, and calls no other rank."""

    def __init__(self, step: int, folder: Path, previous_step: int, everyone: AllRanks) -> None:
        self.step, self.folder, self._rank = step, folder, everyone.rank
        self._file = state_file(folder, everyone.rank, everyone.size)
        self.mark = unfinished_file(self._file, previous_step)
        self.rotations: Sequence[Callable[[], None]] = ()
        self.ended, self.problem = threading.Event(), ""

    def start_finishing(self, state: bytes | None, waits: Sequence[Wait]) -> None:
        # A daemon, since a zero-cost save never ends if training fails first.
        threading.Thread(target=self._finish, args=(state, waits), daemon=True).start()

    def _finish(self, state: bytes | None, waits: Sequence[Wait]) -> None:
        try:
            if state is not None:
                self.mark.write_bytes(state)
                flush(self.mark)
            for wait in waits:
                wait()
            flush_trainer_files(self.folder, self._rank)
            if state is None:
                self.mark.unlink()
            else:
                self.mark.replace(self._file)
            flush(self.folder)
        except Exception as error:  # All ranks raise it when they next meet.
            self.problem = f"{self.folder}: {error}"
        finally:
            self.ended.set()


class Saves:
    """The saves of one run. `packed_state` gives this rank's state file, and one rank has none."""

    def __init__(
        self, trainer: Any, everyone: AllRanks, packed_state: Callable[[], bytes] | None
    ) -> None:
        self._trainer, self._everyone, self._packed_state = trainer, everyone, packed_state
        self._output = Path(trainer.args.output_dir or "")
        self._is_zero_cost = saves_at_zero_cost(trainer.args)
        self._complete_step = trainer.state.global_step
        self._used_steps = set(checkpoints_in(self._output))
        self._begun: Save | None = None
        self._pending: list[Save] = []
        self._last_step: int | None = None

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Hooks into the Trainer. `on_save` comes too late: older checkpoints are gone by then."""
        with ExitStack() as undo:
            undo.enter_context(around_reporting(self._trainer, self._report))
            if not self._is_zero_cost:
                undo.enter_context(around_saving(self._trainer, self._save))
                undo.callback(self._let_pending_end)
            for callback in callbacks_that_save(self._trainer):
                undo.enter_context(around_step_end(callback, self._save_in_callback))
            yield

    def complete(self, waits: bool) -> None:
        """Deletes what the saves that all ranks have finished replace. All ranks call it."""
        while self._pending:
            save = self._pending[0]
            has_ended = save.ended.wait(_SECONDS_BETWEEN_MEETINGS if waits else 0)
            told = self._everyone.gather([has_ended, save.problem], f"the checkpoint {save.folder}")
            self._everyone.raise_any("save", [problem for _, problem in told])
            if all(has_ended for has_ended, _ in told):
                self._complete_step = self._pending.pop(0).step
                with self._everyone.doing("delete older checkpoints", save.folder):
                    drop_spare(save.folder, self._everyone.rank)
                rotate(self._trainer, self._everyone, save.step, save.rotations)
            elif not waits:
                return

    def _report(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = self._trainer.control
        if control.should_log or control.should_evaluate:  # The ranks meet there anyway.
            self.complete(waits=False)
        return stock(*args, **kwargs)

    def _save(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_needless(kwargs.get("metrics")):
            return None
        save = self._begin()
        state = self._packed_state() if self._packed_state else None
        trainer = self._trainer
        with rotations_put_off(trainer) as save.rotations, background_writes(trainer) as waits:
            result = stock(*args, **kwargs)
        self._hand_over(save, state, waits)
        if not any(self._everyone.gather(bool(waits), "the end of a save")):
            self.complete(waits=True)
        return result

    def _save_in_callback(
        self, stock: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any
    ) -> Any:
        step_end = partial(stock, args, state, control, **kwargs)
        if not control.should_save:
            return step_end()
        if not self._is_zero_cost:  # It writes a part, and the Trainer's save follows.
            self._begin()
            return step_end()
        if not is_zero_cost_step(args, state.global_step):
            return step_end()
        save = self._begin()
        packed = self._packed_state() if self._packed_state else None
        result = step_end()
        wait = partial(wait_for_zero_cost_save, self._trainer, save.folder, self._everyone.rank)
        self._hand_over(save, packed, [wait])
        return result

    def _is_needless(self, metrics: Any) -> bool:
        """Whether this step has been saved, and a second save would record nothing new."""
        step, everyone = self._trainer.state.global_step, self._everyone
        if metrics is not None and self._trainer.args.metric_for_best_model is not None:
            return False
        if self._last_step is not None or step != self._complete_step:
            return step == self._last_step
        file = state_file(folder_for(self._output, step), everyone.rank, everyone.size)
        return all(everyone.gather(file.exists(), f"the checkpoint {file.parent}"))

    def _begin(self) -> Save:
        """Readies and marks the folder of the present step, unless a callback has had that done."""
        step = self._trainer.state.global_step
        if self._begun and self._begun.step == step:
            return self._begun
        # The Trainer waits for its last save now too, unless it has several zero-cost workers.
        self.complete(waits=not self._is_zero_cost)
        save = Save(step, folder_for(self._output, step), self._complete_step, self._everyone)
        was_used = self._make_room(save)
        with self._everyone.doing("save", save.mark):
            create_mark(save.mark)
        if was_used:
            with self._everyone.doing("save", save.folder):
                guard_file(save.folder, self._complete_step).unlink(missing_ok=True)
        self._used_steps.add(step)
        self._begun = save
        return save

    def _make_room(self, save: Save) -> bool:
        """Gets an earlier save of the same step out of the way. Returns whether there was one."""
        folder, everyone = save.folder, self._everyone
        is_used = save.step in self._used_steps and folder.exists()
        mine = is_used, trainer_state_in(folder) is not None, unfinished_after(folder) is not None
        told = everyone.gather(mine, f"the checkpoint {folder}")
        was_used, is_described, is_unfinished = map(any, zip(*told))
        if not was_used:
            return False
        if is_described and not is_unfinished:
            with everyone.doing("keep a checkpoint while its step is saved again", folder):
                try:
                    set_aside(folder)
                except OSError:  # Some file systems rename no folders.
                    if save.step == self._complete_step:  # Or else the run has that to go back to.
                        raise
        with everyone.doing("save", folder):
            if self._trainer.args.local_process_index == 0 and folder.exists():
                create_mark(guard := guard_file(folder, self._complete_step))
                for file in {*our_files(folder), *files_that_spoil_a_save(folder)} - {guard}:
                    file.unlink(missing_ok=True)
        return True

    def _hand_over(self, save: Save, state: bytes | None, waits: Sequence[Wait]) -> None:
        self._begun, self._last_step = None, save.step
        self._pending.append(save)
        save.start_finishing(state, waits)

    def _let_pending_end(self) -> None:
        """If training fails, a save that is under way still becomes a checkpoint."""
        for save in self._pending:
            save.ended.wait()
