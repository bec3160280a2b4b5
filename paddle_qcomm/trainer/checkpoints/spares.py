"""Keeps a complete checkpoint as a spare, until a second save of its step is complete too."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ...comm.all_ranks import AllRanks
from ...paddle_compat.trainers import TRAINER_STATES
from .disk import create_mark, discard, empty_trash, flush
from .folders import checkpoints_in, folder_for, guard_file, our_files, spare_for, unfinished_after


def set_aside(folder: Path) -> None:
    """Makes a checkpoint the spare. Each rank tries, since a host may have cached the old name."""
    _rename(folder, spare_for(folder))


def drop_spare(folder: Path, rank: int) -> None:
    """Deletes the spare. The files that the new save lacks move over, as in stock they stay."""
    spare = spare_for(folder)
    if not spare.exists():
        return
    outdated = {*TRAINER_STATES, *(file.name for file in our_files(spare))}
    with suppress(FileNotFoundError):  # Another rank has finished.
        for entry in list(spare.iterdir()):
            if entry.name not in outdated and not (folder / entry.name).exists():
                _rename(entry, folder / entry.name)
    discard(spare, rank)


def put_back_spares(output: Path, everyone: AllRanks) -> None:
    """After a kill, gives each step one folder again: of the same save on all hosts."""
    empty_trash(output, everyone.rank)
    told = everyone.gather(list(checkpoints_in(output, spares=True)), "the start of training")
    for step in sorted({step for steps in told for step in steps}):
        folder = folder_for(output, step)
        spare = spare_for(folder)
        mine = unfinished_after(folder) is not None, spare.exists() and not folder.exists()
        is_cut_short, is_missing = map(any, zip(*everyone.gather(mine, f"the checkpoint {folder}")))
        if is_cut_short:
            # All hosts mark theirs first, so that a kill in between leads to the same decision.
            with everyone.doing("resume", folder):
                if folder.exists():
                    create_mark(guard_file(folder, step))
            with everyone.doing("resume", folder):
                discard(folder, everyone.rank)
        with everyone.doing("resume", spare):
            if is_cut_short or is_missing:
                _rename(spare, folder)
            else:
                drop_spare(folder, everyone.rank)


def _rename(old: Path, new: Path) -> None:
    with suppress(FileNotFoundError):  # This host has none, or another rank was first.
        old.rename(new)
        flush(new.parent)
