"""`qcomm profile`: runs a command as `qcomm run` does, and then reports on its steps."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...log import say
from ...requirements import require_paddle
from ..outputs import check_outputs
from ..run.command import supervise
from ..run.main import leave_outer_run
from ..run.programs import command_for
from ..run.settings import Settings
from ..run.supervisor import exit_like_command
from .report import PROFILE_FILE, Profile


def run_profile(
    words: Sequence[str], is_command: bool, steps: int, json: str | None, plot: str | None
) -> int:
    """Profile the script or command in `words`, and end as it did. 0 `steps` are no limit."""
    leave_outer_run()
    require_paddle()
    check_outputs(json, plot)
    command = command_for(words, prefers_path=is_command)
    folder = tempfile.TemporaryDirectory(prefix="qcomm-profile-")
    with folder:
        code, reason = supervise(
            words[0], command, Settings("off", None, folder.name, steps), folder
        )
        file = Path(folder.name, PROFILE_FILE)
        profile = Profile.read(file) if file.exists() else None
    if profile:
        profile.show(["--", *words] if is_command else words)
        try:
            if json:
                profile.write_json(Path(json))
            if plot:
                profile.write_plot(Path(plot))
        except OSError as error:
            say(f"the profile cannot be saved: {error}", logging.ERROR)
            code = code or 1
    elif os.environ.get("PADDLE_LOCAL_RANK", "0") == "0":  # Under fleetrun, one rank speaks.
        say(f"there is no profile: {words[0]} {reason or 'ended too early'}.", logging.WARNING)
    return exit_like_command(code)
