"""Tells a signal to the whole process group, as from a terminal, from one to qcomm alone."""

from __future__ import annotations

import re
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

_SECONDS_TO_REACH_ALL = 0.02


class SignalWitness:
    """An idle process in this group. It inherits the blocked signals, which stay pending in it."""

    def __init__(self) -> None:
        self.process = _idle_process()

    def has_got(self, number: int) -> bool:
        """Whether it has got that signal too, since it was last asked."""
        time.sleep(_SECONDS_TO_REACH_ALL)
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        (pending,) = re.findall(r"^ShdPnd:\s*(\w+)", status, re.MULTILINE)
        if has_got := bool(int(pending, 16) >> (number - 1) & 1):
            fresh = _idle_process()  # Nothing else clears a pending signal.
            self.close()
            self.process = fresh
        return has_got

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def _idle_process() -> psutil.Popen:
    """Starts a process that ends with this one, and that `pkill -f qcomm` does not match."""
    return psutil.Popen(["cat"], stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)
