"""The notes that processes leave for `qcomm run`, and the closing lines that it makes of them."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

NO_TRAINING = (
    "built no Trainer of PaddleNLP or PaddleFormers, and synced no gradients through DataParallel, "
    "fleet or sharding. `qcomm profile` shows what it does send"
)
NO_STEP = "took no step with one of Paddle's optimizers"


@dataclass(frozen=True)
class Note:
    """What became of one process that imported Paddle."""

    rank: str | None
    why_not: str = ""
    """Why it compressed nothing, in words that follow the command's name."""
    failure: str = ""
    has_exited: bool = True
    """Whether it has run Python's exit handlers. Until then, the fields above are not final."""
    is_reached: bool = True
    """Whether qcomm ran in it at all."""


def own_rank() -> str | None:
    return os.environ.get("PADDLE_TRAINER_ID")


def leave_note(folder: str, note: Note) -> None:
    # A note must never fail a job. `qcomm run` may have ended, or may be another user's.
    with suppress(OSError):
        draft = Path(folder, str(os.getpid()))
        draft.write_text(json.dumps(asdict(note)))
        draft.replace(draft.with_suffix(".json"))


def read_notes(folder: str) -> dict[int, Note]:
    """The notes by process ID."""
    notes = {}
    for file in Path(folder).glob("*.json"):
        with suppress(OSError, ValueError):  # It is being written.
            notes[int(file.stem)] = Note(**json.loads(file.read_text()))
    return notes


def why_not_compressed(notes: Sequence[Note]) -> str:
    """The cause that the notes give, or nothing if the job was compressed."""
    ranks = [note for note in notes if note.rank]
    answers = [note for note in ranks or notes if note.has_exited]
    if not all(note.why_not for note in answers):
        return ""
    # A launcher, which imports Paddle too, does no training. So any other answer says more.
    answers.sort(key=lambda note: (note.why_not in (NO_TRAINING, NO_STEP), not note.is_reached))
    return answers[0].why_not if answers else ""


def causes_of_failure(notes: Sequence[Note]) -> list[str]:
    """A line for each thing that went wrong in a rank."""
    ranks = sorted((note for note in notes if note.rank), key=lambda note: int(note.rank or 0))
    causes = [f"Rank {note.rank}: {note.failure}" for note in ranks if note.failure]
    causes += [f"It also {note.why_not}." for note in ranks if not note.is_reached]
    if killed := dict.fromkeys(str(note.rank) for note in ranks if not note.has_exited):
        causes.append(f"Crashed or killed, perhaps by the launcher: rank {', '.join(killed)}")
    return list(dict.fromkeys(causes))
