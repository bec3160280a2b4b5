"""The process between `qcomm run` and its command, which kills the job if qcomm is killed.

Nothing can catch SIGKILL, and a launcher gives each rank a session of its own, so not even a signal
to the process group gets to them. The keeper leaves that group, and adopts the job's orphans.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_SECONDS_TO_DIE = 10


def adopt_orphans() -> None:
    """Keeps every descendant below this process, also once its own parent has ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def descendants() -> list[psutil.Process]:
    """The processes below this one that have not ended."""
    running = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    """Kills until `find` finds no more, since a process may start another as it dies."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (processes := find()) and time.monotonic() < deadline:
        send(signal.SIGKILL, processes)
        time.sleep(0.02)


def run_keeper(
    words: Sequence[str],
    environment: Mapping[str, str],
    mask: Iterable[int],
    parent: int,
    tell: Callable[[int], None],
) -> None:
    """Runs the command, and tells its ID and later its exit code. Returns once `parent` has died.

    Call it in a new process, with SIGCHLD blocked. `mask` is what the command gets blocked.
    """
    adopt_orphans()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    _prctl(_PR_SET_NAME, b"job-keeper")  # So that `killall -9 qcomm` spares it.
    gate, latch = os.pipe()
    if not (command := os.fork()):
        # It stays in the user's process group, but starts only once we have left.
        os.close(latch)
        os.read(gate, 1)
        _exec(words, environment, mask)
    try:
        os.setsid()
        os.close(latch)
        tell(command)
        while os.getppid() == parent:
            signal.sigwait({signal.SIGCHLD})
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == command:
                        tell(os.waitstatus_to_exitcode(ended[1]))
    finally:
        kill_all(descendants)


def _exec(words: Sequence[str], environment: Mapping[str, str], mask: Iterable[int]) -> NoReturn:
    try:
        # For when qcomm and the keeper are killed at once. A launcher then ends its own ranks.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execvpe(words[0], list(words), environment)
    except OSError as error:
        print(f"qcomm run: {words[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(126)  # A shell's code for what it finds and cannot start.


def _prctl(option: int, value: int | bytes) -> None:
    argument = ctypes.c_ulong(value) if isinstance(value, int) else value
    if ctypes.CDLL(None, use_errno=True).prctl(option, argument, 0, 0, 0):
        raise OSError(f"prctl({option}) failed: {os.strerror(ctypes.get_errno())}")
