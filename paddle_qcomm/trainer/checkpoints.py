"""Each rank's state, as a file in the Trainer's checkpoint.

The file also marks the checkpoint as whole: it is written first, under another name, and renamed
when all ranks have saved everything. Only then are older checkpoints deleted.
"""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..collectives.flags import all_ranks, by_rank, gather_json
from ..collectives.transport import Transport
from ..hooks.trainer import around_saving, rotations_put_off
from ..paddle_compat.trainers import saves_in_background
from ..serialization.state import pack, unpack
from ..sync.strategy import Strategy
from .folders import (
    checkpoints_in,
    folder_for,
    our_files,
    saved_states,
    state_file,
    unfinished_file,
)


class Checkpoints:
    def __init__(self, trainer: Any, strategy: Strategy, world: Transport) -> None:
        self._trainer, self._strategy, self._world = trainer, strategy, world
        self._channel, self._policy = strategy.channel, strategy.channel.policy
        self._previous_step = trainer.state.global_step

    def load(self, checkpoint: str) -> str:
        """Raises on every rank if any rank's file is damaged. Returns what has changed, if any."""
        folder, changes = Path(checkpoint), ""
        if folder.name == "local_tempdir":  # The Trainer's stand-in on a host that was given none.
            folder = folder_for(self._trainer.args.output_dir, self._previous_step)
        file, is_own = self._file_to_load(folder)
        remedy = " Without that file, its rank starts with no error feedback and no statistics."
        if self._channel.config.diloco:
            remedy = (
                " Without that file, its rank starts from another island's anchor. Without any of "
                "qcomm's files, DiLoCo starts anew from the checkpoint's model."
            )
        with self._on_all_ranks("resume", file, remedy):
            if file.exists():
                state = unpack(file.read_bytes(), "numpy")
                if is_own:
                    self._strategy.set_state_dict(state)
                else:
                    warnings.warn(
                        f"rank {self._world.rank} has no state of its own in the checkpoint, and "
                        f"starts from the anchor in {file.name}",
                        stacklevel=2,
                    )
                    self._strategy.start_from(state)
                changes = self._changes_since(state.get("config", {}))
            else:
                self._announce_reset(folder, file)
        if self._policy.tuner:
            self._policy.tuner.agree(self._world)
        return changes

    def saving(self) -> AbstractContextManager[None]:
        """Take part in each save. `on_save` comes too late: older checkpoints are gone by then."""
        if saves_in_background(self._trainer.args):
            warnings.warn(
                "qcomm cannot tell when an asynchronous save is whole. If the job is killed during "
                "one, delete that checkpoint before you resume.",
                stacklevel=2,
            )
        return around_saving(self._trainer, self._save)

    def _save(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, step = self._trainer, self._trainer.state.global_step
        file = self._file_in(folder_for(trainer.args.output_dir, step))
        if step == self._previous_step and self._is_needless(file, kwargs.get("metrics")):
            return None
        self._strategy.before_saving()
        unfinished = unfinished_file(file, self._previous_step)
        with self._on_all_ranks("save", unfinished):
            config = self._channel.config.model_dump(mode="json")
            _write(unfinished, pack({**self._strategy.state_dict(), "config": config}, "none"))

        with rotations_put_off(trainer) as rotations:
            result = stock(*args, **kwargs)
        self._strategy.wait_for_all_ranks("the end of a save")
        gather_json(None, self._world)  # Waits for the slowest rank.
        with self._on_all_ranks("save", file):
            self._remove_leftovers(file.parent, unfinished)
            unfinished.replace(file)
        self._previous_step = step
        # In turns. Deleting refreshes a folder's time, by which another host on the same disk
        # would take the new checkpoint for the oldest.
        for rank, rotates in enumerate(gather_json(bool(rotations), self._world)):
            if rotates:
                with self._on_all_ranks("delete older checkpoints", file.parents[1]):
                    for rotation in rotations * (rank == self._world.rank):
                        rotation()
        self._rotate_own_files(has_rotated=bool(rotations))
        return result

    def _is_needless(self, file: Path, metrics: Any) -> bool:
        """Saving a step again would overwrite what may be the only checkpoint."""
        may_be_best = metrics is not None and self._trainer.args.metric_for_best_model is not None
        return all_ranks(file.exists() and not may_be_best)

    def _remove_leftovers(self, folder: Path, unfinished: Path) -> None:
        """Of an earlier run that saved this step, perhaps on other ranks, or was cut short."""
        if self._trainer.args.local_process_index == 0:
            for file, (ranks, before) in our_files(folder).items():
                if ranks != self._world.size or before not in (None, self._previous_step):
                    file.unlink(missing_ok=True)

    def _rotate_own_files(self, has_rotated: bool) -> None:
        """On a host where the Trainer saves nothing, it deletes nothing either."""
        args = self._trainer.args
        if not args.save_total_limit or args.save_total_limit <= 0:
            return
        folders = checkpoints_in(Path(args.output_dir))
        kept = gather_json(list(folders) * has_rotated, self._world)
        for step, folder in folders.items():
            if any(kept) and not any(step in steps for steps in kept):
                self._file_in(folder).unlink(missing_ok=True)
                with suppress(OSError):  # Other ranks' files may still be there.
                    folder.rmdir()

    def _file_in(self, folder: Path) -> Path:
        return state_file(folder, self._world.rank, self._world.size)

    def _file_to_load(self, folder: Path) -> tuple[Path, bool]:
        """And whether this rank wrote it. The file may be missing."""
        exact, own = self._file_in(folder), self._world.rank
        usable = [
            (rank != own, file != exact, rank, file)
            for (_, rank), file in saved_states(folder).items()
            if self._strategy.can_start_from(rank)
        ]
        is_borrowed, _, _, file = min(usable, default=(False, False, own, exact))
        return file, not is_borrowed

    def _announce_reset(self, folder: Path, file: Path) -> None:
        if self._channel.config.diloco:  # It says at its first step where the rank starts from.
            warnings.warn(
                f"qcomm finds no state for rank {self._world.rank} in {folder}", stacklevel=2
            )
            return
        sizes = {ranks for ranks, _ in our_files(folder).values()} - {self._world.size}
        cause = f"the checkpoint is from {min(sizes)} ranks" if sizes else f"there is no {file}"
        lost = "error feedback and statistics" if self._policy.has_feedback else "statistics"
        warnings.warn(f"qcomm's {lost} start from zero, as {cause}", stacklevel=2)

    def _changes_since(self, saved: dict[str, Any]) -> str:
        now = self._channel.config.model_dump(mode="json")
        changed = [key for key in now if saved.get(key, now[key]) != now[key]]
        if not changed:
            return ""
        text = ", ".join(f"{key} was {saved[key]} and is {now[key]}" for key in changed)
        kept = "is kept" if self._channel.feedback else "starts from zero"
        return (
            f"{text}; the statistics are kept"
            + f", and error feedback {kept}" * self._policy.has_feedback
        )

    @contextmanager
    def _on_all_ranks(self, action: str, path: Path, remedy: str = "") -> Iterator[None]:
        """Wait for all ranks, and if the block failed on any, raise on all."""
        problem = ""
        try:
            yield
        except (OSError, ValueError) as error:
            problem = f"{path}: {error}"
        self._strategy.wait_for_all_ranks(f"the checkpoint {path}")
        if problems := by_rank(gather_json(problem, self._world), self._world.group.ranks):
            raise ValueError(f"qcomm cannot {action}. {problems}.{remedy}")


def on_one_rank(trainer: Any, checkpoint: str | None) -> AbstractContextManager[None]:
    """One rank has no state, but may meet the files of a run on more."""
    if checkpoint and (sizes := [ranks for ranks, _ in our_files(Path(checkpoint)).values()]):
        warnings.warn(
            f"qcomm's state is dropped, as the checkpoint is from {sizes[0]} ranks", stacklevel=2
        )

    def save(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for file in our_files(folder_for(trainer.args.output_dir, trainer.state.global_step)):
            file.unlink()
        return result

    return around_saving(trainer, save)


def _write(path: Path, data: bytes) -> None:
    if not path.parent.exists():
        # The folder appears with the file in it, or a kill could leave an unmarked, empty one.
        staging = path.parent.with_name(f".{path.name.partition('.')[0]}")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        (staging / path.name).touch()
        try:
            staging.rename(path.parent)
        except OSError:  # Another rank was first, or this file system renames no folders.
            shutil.rmtree(staging)
            path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
