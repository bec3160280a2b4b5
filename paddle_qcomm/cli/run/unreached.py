"""Finds the processes that load Paddle where `qcomm run` does not reach them, and the cause."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ...log import say
from .notes import Note, read_notes
from .settings import BOOTSTRAP, VARIABLE, Settings


class UnreachedProcesses:
    """Writes the notes for such processes. It has to look while they run, as they leave none."""

    def __init__(self, settings: Settings) -> None:
        self.notes: list[Note] = []
        self._folder, self._ours = settings.notes, settings.variables()[VARIABLE]
        self._verb = "compressed" if settings.profile_steps is None else "profiled"
        self._known: set[psutil.Process] = set()

    def look_at(self, processes: Iterable[psutil.Process]) -> None:
        running = set(processes)
        self._known &= running
        for process in running - self._known:
            with suppress(psutil.Error, OSError):  # It has ended, or is another user's.
                if _has_loaded_paddle(process):
                    self._known.add(process)
                    self._examine(process)

    def _examine(self, process: psutil.Process) -> None:
        # A process that we reach leaves its note before it loads Paddle.
        if process.pid in (notes := read_notes(self._folder)):
            return
        environment, words = process.environ(), process.cmdline()
        is_inner_runs = environment.get(VARIABLE, self._ours) != self._ours
        if is_inner_runs or not words:  # One that is ending has no words.
            return
        rank = environment.get("PADDLE_TRAINER_ID")
        cause = _what_rules_us_out(words, environment)
        if not cause and not self._could_leave_a_note(process):
            self.notes.append(Note(rank))  # It may well be compressed, and then says so itself.
            return
        cause = cause or _what_hid_us(words, environment)
        above = [notes[parent.pid] for parent in process.parents() if parent.pid in notes]
        is_first_rank = rank and not any(note.rank for note in [*above, *self.notes])
        self.notes.append(Note(rank, cause, is_reached=False))
        if is_first_rank:  # The job may run for days.
            say(f"rank {rank} is not {self._verb}: the command {cause}.", logging.WARNING)

    def _could_leave_a_note(self, process: psutil.Process) -> bool:
        """Whether a process shares our user, process IDs and folder, which a container need not."""
        return (
            process.uids().effective == os.geteuid()
            and os.path.samefile(f"/proc/{process.pid}/ns/pid", "/proc/self/ns/pid")
            and os.path.isdir(f"/proc/{process.pid}/root{self._folder}")
        )


def _has_loaded_paddle(process: psutil.Process) -> bool:
    """Whether a process has loaded Paddle itself. A fork, such as a data worker, inherits it."""
    parent = process.parent()
    if parent and parent.cmdline() == process.cmdline():
        return False
    return b"/libpaddle.so" in Path(f"/proc/{process.pid}/maps").read_bytes()


def _what_rules_us_out(words: Sequence[str], environment: Mapping[str, str]) -> str:
    flags = _flags_of_python(words[1:])
    if ignoring := [flag for flag in "IE" if flag in flags]:
        return (
            f"ran Python with -{ignoring[0]}, which makes it ignore the environment variables "
            "that carry qcomm. Drop that flag"
        )
    if VARIABLE not in environment:
        return (
            "cleared the environment before it ran Python, as `env -i` and `sudo` do. Put `qcomm "
            "run` after that step"
        )
    return ""


def _what_hid_us(words: Sequence[str], environment: Mapping[str, str]) -> str:
    if "S" in _flags_of_python(words[1:]):
        return "ran Python with -S, which skips the start-up files that load qcomm. Drop that flag"
    is_on_path = BOOTSTRAP in environment.get("PYTHONPATH", "").split(os.pathsep)
    change = "put a sitecustomize and Paddle first on" if is_on_path else "replaced"
    return (
        f"{change} PYTHONPATH, and {words[0]} lacks the paddle_qcomm.pth that makes up for that. "
        "Install paddle_qcomm into that Python with pip"
    )


def _flags_of_python(words: Iterable[str]) -> str:
    """The one-letter options that come before the script, the module or the code."""
    flags, rest = "", iter(words)
    for word in rest:
        if not (found := re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        letters, takes_a_value, value = found.groups()
        flags += letters
        if takes_a_value in ("c", "m"):
            break
        if takes_a_value and not value:
            next(rest, None)
    return flags
