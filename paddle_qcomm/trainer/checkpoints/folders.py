"""The names of checkpoint folders, and of our files in them."""

from __future__ import annotations

import re
from pathlib import Path

_FOLDER = re.compile(r"checkpoint-(\d+)")
_OURS = re.compile(r"qcomm_rank\d+_of_(\d+)\.(?:safetensors|after(\d+)\.unfinished)")
_FINISHED = re.compile(r"qcomm_rank(\d+)_of_(\d+)\.safetensors")
_SPARE_DIGITS = 20


def folder_for(output_dir: str | Path, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}")


def step_of(folder: Path) -> int | None:
    found = _FOLDER.fullmatch(folder.name)
    return int(found[1]) if found else None


def spare_for(folder: Path) -> Path:
    """Where a complete checkpoint waits while its step is saved again.

    The name only gains zeros, so that a script's `get_last_checkpoint` still finds the step.
    """
    return folder.with_name(f"checkpoint-{step_of(folder):0{_SPARE_DIGITS}}")


def is_spare(folder: Path) -> bool:
    return step_of(folder) is not None and folder == spare_for(folder)


def checkpoints_in(parent: Path, spares: bool = False) -> dict[int, Path]:
    """The checkpoints' folders by step, or else their spares."""
    return {
        step: folder
        for folder in parent.glob("checkpoint-*")
        if (step := step_of(folder)) is not None and is_spare(folder) == spares and folder.is_dir()
    }


def state_file(folder: Path, rank: int, ranks: int) -> Path:
    return folder / f"qcomm_rank{rank}_of_{ranks}.safetensors"


def saved_states(folder: Path) -> dict[tuple[int, int], Path]:
    """The finished files, by the number of ranks and the rank that wrote each."""
    matches = {file: _FINISHED.fullmatch(file.name) for file in folder.glob("qcomm_rank*")}
    return {(int(found[2]), int(found[1])): file for file, found in matches.items() if found}


def unfinished_file(state: Path, previous_step: int) -> Path:
    """The name of a state file until all that its rank has saved is on disk."""
    return state.with_suffix(f".after{previous_step}.unfinished")


def guard_file(folder: Path, previous_step: int) -> Path:
    """A mark of no rank's, which keeps a folder unfinished while the ranks' files are removed."""
    return unfinished_file(state_file(folder, 0, 0), previous_step)


def our_files(folder: Path) -> dict[Path, tuple[int, int | None]]:
    """Our files, each with its world size and, if unfinished, the previous checkpoint's step."""
    matches = {file: _OURS.fullmatch(file.name) for file in folder.glob("qcomm_rank*")}
    return {
        file: (int(found[1]), None if found[2] is None else int(found[2]))
        for file, found in matches.items()
        if found
    }


def unfinished_after(folder: Path) -> int | None:
    """The step of the checkpoint before a save into this folder that was cut short, or None."""
    return max((step for _, step in our_files(folder).values() if step is not None), default=None)
