"""`qcomm run -- COMMAND`: runs any command, with compression in the ranks that it starts."""

from __future__ import annotations

import logging
import os
import signal
import tempfile
from collections.abc import Sequence

from ...log import say
from .notes import causes_of_failure, read_notes, why_not_compressed
from .settings import Settings
from .supervisor import Supervisor, exit_like_command
from .unreached import UnreachedProcesses

_NO_PADDLE = (
    "started no Python process that imported Paddle, as far as qcomm can see. If it starts ranks "
    "through ssh, sudo, a scheduler or a container, put `qcomm run` after that step"
)


def run_command(name: str, words: Sequence[str], source: str | None, codec_file: str | None) -> int:
    """Runs the command, prints what its processes noted about `name`, and ends as it did."""
    folder = tempfile.TemporaryDirectory(prefix="qcomm-run-")
    with folder:
        code, reason = supervise(name, words, Settings(source, codec_file, folder.name), folder)
    if reason and not code and source != "off":
        say(f"nothing was compressed: {name} {reason}.", logging.WARNING)
    return exit_like_command(code)


def supervise(
    name: str, words: Sequence[str], settings: Settings, folder: tempfile.TemporaryDirectory[str]
) -> tuple[int, str]:
    """Runs the command, and names any failure. Returns its exit code, and why qcomm did nothing."""
    unreached = UnreachedProcesses(settings)
    has_work = settings.source != "off" or settings.profile_steps is not None
    supervisor = Supervisor(words, {**os.environ, **settings.variables()}, folder.cleanup)
    code = supervisor.wait(unreached.look_at if has_work else lambda processes: None)
    goes_on = supervisor.close(has_failed=code != 0)
    notes = [*read_notes(folder.name).values(), *unreached.notes]
    if code:
        say("\n".join([f"{name} {_ending(code)}.", *causes_of_failure(notes)]), logging.ERROR)
    # While something goes on in the background, only ranks that have answered can tell.
    if goes_on and not any(note.rank and note.has_exited for note in notes):
        return code, ""
    return code, why_not_compressed(notes) if notes else _NO_PADDLE


def _ending(code: int) -> str:
    if code > 0:
        return f"ended with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was ended by {names.get(-code, f'signal {-code}')}"
