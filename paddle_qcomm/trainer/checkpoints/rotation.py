"""Deletes the checkpoints beyond `save_total_limit`, once a newer one is complete."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...comm.all_ranks import AllRanks
from ...hooks.trainer import around_listing_checkpoints
from .folders import checkpoints_in, is_spare, state_file, step_of, unfinished_after


def rotate(
    trainer: Any, everyone: AllRanks, step: int, rotations: Sequence[Callable[[], None]]
) -> None:
    """Runs the deletions that this rank's Trainer asked for when it saved `step`."""
    limit, output = trainer.args.save_total_limit, Path(trainer.args.output_dir)
    occasion = f"the deletion of older checkpoints in {output}"
    with around_listing_checkpoints(trainer, partial(_in_order_of_deletion, trainer.state, step)):
        # In turns, or a host would count a folder that another on the same disk is deleting.
        for rank, rotates in enumerate(everyone.gather(bool(rotations), occasion)):
            if rotates:
                with everyone.doing("delete older checkpoints", output):
                    for rotation in rotations if rank == everyone.rank else ():
                        rotation()
    if not limit or limit <= 0:
        return
    # On a host where the Trainer saves nothing, it deletes nothing either.
    folders = checkpoints_in(output)
    kept = everyone.gather(list(folders) if rotations else [], occasion)
    for other, folder in folders.items():
        if any(kept) and not any(other in steps for steps in kept):
            state_file(folder, everyone.rank, everyone.size).unlink(missing_ok=True)
            with suppress(OSError):  # Other ranks' files may still be there.
                folder.rmdir()


def _in_order_of_deletion(
    state: Any, step: int, stock: Callable[..., list[str]], *args: Any, **kwargs: Any
) -> list[str]:
    """The Trainer's list, which goes by the folders' times, with the new checkpoint last.

    After an asynchronous save, other folders may have been changed since.
    """

    def is_in_use(folder: Path) -> bool:
        return is_spare(folder) or step_of(folder) == state.global_step != step

    def worth(path: str) -> tuple[bool, bool, bool]:
        folder, best = Path(path), Path(state.best_model_checkpoint or "")
        was_passed_over = (step_of(folder) or 0) > step and unfinished_after(folder) is not None
        return step_of(folder) == step, folder == best, not was_passed_over

    return sorted((path for path in stock(*args, **kwargs) if not is_in_use(Path(path))), key=worth)
