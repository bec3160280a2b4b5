"""`qcomm run -- COMMAND`: runs any command, with compression in the ranks that it starts."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..config import names_file
from ..log import say
from .activation import BOOTSTRAP, VARIABLE

_RELAYED = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_STOP = 0.5, 10


def run_command(words: Sequence[str], source: str | None, codec_file: str | None) -> int:
    """Ends as the command does, and says what its processes have noted."""
    with tempfile.TemporaryDirectory(prefix="qcomm-run-") as folder:
        environment = _environment(source, codec_file, folder)
        command = subprocess.Popen(words, env=environment, close_fds=False)
        for number in _RELAYED:
            signal.signal(number, lambda number, frame: _relay(command, number))
        left = _wait_for(command)
        if command.returncode:
            _stop(left)
        notes = [json.loads(text) for file in Path(folder).iterdir() if (text := file.read_text())]
    if command.returncode:
        say(f"{words[0]} {_failure(command.returncode, notes)}", logging.ERROR)
    elif not left and (reason := _why_not_compressed(notes)):
        say(f"nothing was compressed: {words[0]} {reason}.", logging.WARNING)
    if command.returncode < 0:
        with suppress(OSError):  # SIGKILL has no handler to take back.
            signal.signal(-command.returncode, signal.SIG_DFL)
        signal.raise_signal(-command.returncode)
    return command.returncode


def _environment(source: str | None, codec_file: str | None, notes: str) -> dict[str, str]:
    """With absolute paths, since the command may change its folder."""
    source = (
        os.path.abspath(os.path.expanduser(source)) if source and names_file(source) else source
    )
    settings = {"source": source, "codec_file": codec_file and os.path.abspath(codec_file)}
    paths = [BOOTSTRAP, os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        VARIABLE: json.dumps({**settings, "notes": notes}),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def _relay(command: subprocess.Popen[bytes], number: int) -> None:
    with suppress(OSError):
        # Ctrl-C has reached the command already, and a second one would cut its clean-up short.
        if number == signal.SIGINT and os.tcgetpgrp(0) == os.getpgrp():
            return
    command.send_signal(number)


def _wait_for(command: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """Returns what it has started and left running. Those are then no longer its children."""
    started: set[psutil.Process] = set()
    while command.poll() is None:
        started = {process for process in started if process.is_running()}
        started.update(psutil.Process().children(recursive=True))
        with suppress(subprocess.TimeoutExpired):
            command.wait(_SECONDS_BETWEEN_LOOKS)
    return psutil.wait_procs(started, timeout=0)[1]


def _stop(processes: list[psutil.Process]) -> None:
    for process in list(processes):
        with suppress(psutil.Error):
            processes += process.children(recursive=True)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        processes = psutil.wait_procs(processes, timeout=_SECONDS_TO_STOP)[1]


def _failure(code: int, notes: list[dict[str, Any]]) -> str:
    ending = f"ended with code {code}" if code > 0 else f"was ended by {signal.Signals(-code).name}"
    ranks = sorted((note for note in notes if note["rank"]), key=lambda note: int(note["rank"]))
    causes = [f"Rank {note['rank']}: {note['failure']}" for note in ranks if note["failure"]]
    if killed := list(dict.fromkeys(note["rank"] for note in ranks if not note["has_exited"])):
        causes.append(f"Crashed or killed, perhaps by the launcher: rank {', '.join(killed)}")
    return "\n".join([f"{ending}.", *dict.fromkeys(causes)])


def _why_not_compressed(notes: list[dict[str, Any]]) -> str:
    if not notes:
        return (
            "started no Python process on this host that imported Paddle. qcomm reaches those "
            "through PYTHONPATH, which must not be replaced or ignored, as by `python -E`"
        )
    ranks = [note for note in notes if note["rank"]] or notes
    # A process that skipped Python's exit handlers has left no answer.
    answers = [note["why_not"] for note in ranks if note["has_exited"]]
    return min(answers, key=len, default="")
