"""Each rank's state, as a file in the Trainer's checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...collectives.plans.bucket_size import SMALL_BUCKET_MB
from ...comm.all_ranks import AllRanks
from ...comm.transport import Transport
from ...serialization.state import pack, unpack
from ...sync.own_state import own_state, why_not_own
from ...sync.strategy import Strategy
from .folders import folder_for, our_files, saved_states, state_file


class StateFiles:
    def __init__(self, trainer: Any, strategy: Strategy, world: Transport) -> None:
        self._trainer, self._strategy, self._world = trainer, strategy, world
        self._channel, self._policy = strategy.channel, strategy.channel.policy
        self.everyone = AllRanks(world, strategy.wait_for_all_ranks)

    def load(self, checkpoint: str) -> str:
        """Resume, and return what has changed. All raise if a file is damaged or another rank's."""
        folder, changes = Path(checkpoint), ""
        if folder.name == "local_tempdir":  # The Trainer's stand-in on a host that was given none.
            folder = folder_for(self._trainer.args.output_dir, self._trainer.state.global_step)
        file, is_own = self._file_to_load(folder)
        remedy = " Without that file, its rank starts with no error feedback and no statistics."
        if self._channel.config.diloco:
            remedy = (
                " Without that file, its rank starts from another island's anchor. Without any of "
                "qcomm's files, DiLoCo starts anew from the checkpoint's model."
            )
        with self.everyone.doing("resume", file, remedy):
            if file.exists():
                state = unpack(file.read_bytes(), "numpy")
                if is_own:
                    if refusal := why_not_own(self._strategy, state):
                        raise ValueError(refusal)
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
        self._strategy.agree_on_choices(self._world)
        return changes

    def packed_state(self) -> bytes:
        """This rank's file. All ranks call it, before the Trainer saves the model."""
        self._strategy.before_saving()
        return pack({**own_state(self._strategy), "config": self._config_in_effect()}, "none")

    def _file_to_load(self, folder: Path) -> tuple[Path, bool]:
        """The file to load, which may be missing, and whether this rank wrote it."""
        own = self._world.rank
        exact = state_file(folder, own, self._world.size)
        usable = [
            (rank != own, file != exact, rank, file)
            for (_, rank), file in saved_states(folder).items()
            if self._strategy.can_start_from(rank)
        ]
        is_borrowed, _, _, file = min(usable, default=(False, False, own, exact))
        return file, not is_borrowed

    def _announce_reset(self, folder: Path, file: Path) -> None:
        if self._channel.config.diloco:  # It says at its first step where the rank starts from.
            message = f"qcomm finds no state for rank {self._world.rank} in {folder}"
            warnings.warn(message, stacklevel=2)
            return
        sizes = {ranks for ranks, _ in our_files(folder).values()} - {self._world.size}
        cause = f"the checkpoint is from {min(sizes)} ranks" if sizes else f"there is no {file}"
        lost = "error feedback and statistics" if self._policy.has_feedback else "statistics"
        warnings.warn(f"qcomm's {lost} start from zero, as {cause}", stacklevel=2)

    def _config_in_effect(self) -> dict[str, Any]:
        """The config as a state file holds it. Loading a state may bring back saved settings."""
        config = self._channel.config
        return config.model_dump(mode="json") | {"bucket_mb": config.bucket_mb or SMALL_BUCKET_MB}

    def _changes_since(self, saved: Mapping[str, Any]) -> str:
        if not (text := ", ".join(_changes(saved, self._config_in_effect()))):
            return ""
        kept = "is kept" if self._channel.feedback else "starts from zero"
        feedback = f", and error feedback {kept}" if self._policy.has_feedback else ""
        return f"{text}; the statistics are kept{feedback}"


def warn_of_dropped_state(checkpoint: str | None) -> None:
    """Warn that a job of one rank, which has no state, drops that of a run on more."""
    if checkpoint and (sizes := [ranks for ranks, _ in our_files(Path(checkpoint)).values()]):
        warnings.warn(
            f"qcomm's state is dropped, as the checkpoint is from {sizes[0]} ranks", stacklevel=2
        )


def _changes(saved: Mapping[str, Any], now: Mapping[str, Any], section: str = "") -> Iterator[str]:
    """Describes each setting that differs. One that the saving release lacked has not changed."""
    for key, value in now.items():
        before = saved.get(key, value)
        if isinstance(before, Mapping) and isinstance(value, Mapping):
            yield from _changes(before, value, f"{section}{key}.")
        elif before != value:
            yield f"{section}{key} was {before} and is {value}"
