"""Chooses the one checkpoint that all ranks resume from, before the Trainer reads any."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...comm.all_ranks import AllRanks
from ...comm.flags import by_rank
from ...comm.transport import Transport
from ...paddle_compat.trainers import (
    loads_from_its_own_disk,
    loads_unified_checkpoints,
    resumes_through_pdc,
    step_in,
    trainer_state_in,
)
from .folders import checkpoints_in, folder_for, is_spare, step_of, unfinished_after
from .spares import put_back_spares

_UNKNOWN = -1
"""The step of a folder that tells it neither by its name nor by its files."""


@dataclass
class DiskView:
    """What one rank was asked to resume from, and the steps that its disk holds."""

    is_asked: bool
    loads_its_own: bool
    """Whether it loads weights and optimizer state itself, as the first replica always does."""
    is_unified: bool
    named: int | None = None
    whole: list[int] = field(default_factory=list)
    described: list[int] = field(default_factory=list)
    """The whole steps that have the Trainer's state, which only some hosts save."""
    unfinished: list[int] = field(default_factory=list)
    begun_after: list[int] = field(default_factory=list)
    """For each save that was cut short, the step of the checkpoint before it, or 0."""
    problem: str = ""

    def can_resume(self, step: int) -> bool:
        if {step, _UNKNOWN} & set(self.unfinished):
            return False
        if {step, _UNKNOWN} & set(self.whole) or not self.loads_its_own:
            return True
        # The Trainer sends a unified checkpoint to a new host, if the others hold all of it.
        return self.is_unified and not (self.is_asked and self.whole)

    def __str__(self) -> str:
        def name(step: int) -> str:
            return "an unknown step" if step == _UNKNOWN else f"step {step}"

        unfinished = [f"{name(step)} unfinished" for step in self.unfinished]
        return ", ".join([*map(name, self.whole[-3:]), *unfinished]) or "no checkpoint"


def agree_on_checkpoint(args: Any, wish: Any) -> Any:
    """The checkpoint that this rank takes, given each rank's `resume_from_checkpoint`."""
    everyone = AllRanks(Transport.of())
    put_back_spares(Path(args.output_dir or ""), everyone)
    wish = _after_putting_back(wish)
    view, folders = _look(args, wish)
    views = [DiskView(**told) for told in everyone.gather(asdict(view), "the start of training")]
    asked, ranks = [other for other in views if other.is_asked], range(len(views))
    if not asked or resumes_through_pdc(args):
        return wish
    everyone.raise_any("resume", [other.problem for other in views])
    if _names_only_weights(views):
        return wish
    found = by_rank(list(map(str, views)), ranks)
    described = {step for other in asked for step in other.described}
    if steps := [step for step in described if all(other.can_resume(step) for other in views)]:
        step = max(steps)
        newest = {max([*other.whole, *other.unfinished], default=step) for other in asked}
        if newest - {step, _UNKNOWN}:
            warnings.warn(
                f"qcomm resumes from step {step}, the newest that all ranks can take. {found}",
                stacklevel=3,
            )
        folder = folders.get(step) or folders.get(_UNKNOWN) or folder_for(args.output_dir, step)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)
    unfinished = {step for other in views for step in other.unfinished}
    has_others = any(set(other.whole) - unfinished for other in asked)
    if has_others or {step for other in views for step in other.begun_after} != {0}:
        raise ValueError(f"qcomm finds no checkpoint that all ranks can resume from. {found}")
    warnings.warn(
        f"qcomm starts from the beginning, as the run's first save was cut short. {found}",
        stacklevel=3,
    )
    return None


def _after_putting_back(wish: Any) -> Any:
    """The wish, with a spare that the script has found under the name that it has again by now."""
    if wish and wish is not True and is_spare(folder := Path(wish)) and not folder.exists():
        return str(folder_for(folder.parent, step_of(folder) or 0))
    return wish


def _names_only_weights(views: Sequence[DiskView]) -> bool:
    """Whether the named folder has only weights, which we leave to the Trainer to judge."""
    named = {view.named for view in views if view.named in view.whole}
    return (
        bool(named)
        and not any(named & {*other.described, *other.unfinished} for other in views)
        and (_UNKNOWN not in named or not any(other.described for other in views if other.is_asked))
    )


def _look(args: Any, wish: Any) -> tuple[DiskView, dict[int, Path]]:
    view = DiskView(bool(wish), loads_from_its_own_disk(args), loads_unified_checkpoints(args))
    folders: dict[int, Path] = {}
    try:
        view.named, folders = _candidates(Path(args.output_dir), wish)
        for step, folder in sorted(folders.items()):
            if (before := unfinished_after(folder)) is not None:
                view.unfinished.append(step)
                view.begun_after.append(before)
            elif any(folder.iterdir()):
                view.whole.append(step)
                view.described += [step] if trainer_state_in(folder) else []
    except (OSError, ValueError, KeyError, TypeError) as error:
        view.problem = f"{wish}: {error!r}"
    return view, folders


def _candidates(output: Path, wish: Any) -> tuple[int | None, dict[int, Path]]:
    """The step that was named, if any, and by step the folders that this rank may resume from."""
    if not wish or wish is True:
        return None, checkpoints_in(output)
    folder = Path(wish)
    if not folder.is_dir() or not any(folder.iterdir()):
        # Another host may have it. If none does, the name is wrong.
        return None, {}
    if (named := step_of(folder)) is not None:
        earlier = {at: path for at, path in checkpoints_in(folder.parent).items() if at < named}
        return named, {**earlier, named: folder}
    state = trainer_state_in(folder)
    named = step_in(state) if state else _UNKNOWN
    return named, {named: folder}
