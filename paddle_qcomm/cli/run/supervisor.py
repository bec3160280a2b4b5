"""Runs a command in this process's stead: it gets the signals, and leaves nothing if it fails."""

from __future__ import annotations

import os
import resource
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe

import psutil

from .keeper import adopt_orphans, descendants, kill_all, run_keeper, send
from .witness import SignalWitness

_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_HARMLESS = {signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH}
_RELAYED = signal.valid_signals() - _JOB_CONTROL - _HARMLESS - {signal.SIGKILL}
_AWAITED = _RELAYED | {signal.SIGCHLD}
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_SECONDS_TO_STOP, _SECONDS_TO_FOLLOW = 10, 1


class Supervisor:
    """Starts and watches a command. From then on, this process takes signals only in `wait`.

    `clean_up` runs in the keeper, if this process is killed.
    """

    def __init__(
        self, words: Sequence[str], environment: Mapping[str, str], clean_up: Callable[[], None]
    ) -> None:
        # A shell that has replaced itself with us may have left children, such as a `tee`.
        self._strangers = set(descendants())
        self._was_signalled = False
        adopt_orphans()  # For when the keeper is killed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit codes are lost.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._witness = SignalWitness()
        self._reports, reporter = Pipe(duplex=False)
        parent = os.getpid()

        def tell(number: int) -> None:
            with suppress(ProcessLookupError):
                reporter.send(number)
                os.kill(parent, signal.SIGCHLD)

        if not (keeper := os.fork()):
            try:
                run_keeper(words, environment, mask, parent, tell)
                clean_up()
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        reporter.close()
        self._keeper = psutil.Process(keeper)
        self._command: list[psutil.Process] = []
        with suppress(EOFError, psutil.NoSuchProcess):  # It has ended already.
            self._command.append(psutil.Process(self._reports.recv()))

    def wait(self, watch: Callable[[list[psutil.Process]], None]) -> int:
        """Returns the command's exit code. Meanwhile, `watch` is shown the job's processes."""
        pause = _FIRST_PAUSE
        while not self._reports.poll():
            watch(self._job())
            received = signal.sigtimedwait(_AWAITED, pause)
            if received and received.si_signo != signal.SIGCHLD:
                self._relay(received.si_signo)
            pause = min(_LONGEST_PAUSE, 1.05 * pause)
        try:
            return self._reports.recv()
        except EOFError:  # The keeper was killed.
            return -signal.SIGKILL

    def close(self, has_failed: bool) -> bool:
        """Ends what is left, after a failure or a signal. Returns whether anything still runs."""
        if has_failed or self._was_signalled:
            send(signal.SIGTERM, self._job())
            self._wait_for_the_rest(_SECONDS_TO_STOP)
            kill_all(self._job)
        else:
            self._wait_for_the_rest(_SECONDS_TO_FOLLOW)
        has_left_some = bool(self._job())
        self._witness.close()
        self._keeper.kill()
        self._keeper.wait()
        return has_left_some

    def _job(self) -> list[psutil.Process]:
        others = {self._keeper, self._witness.process, *self._strangers}
        for stranger in self._strangers:
            with suppress(psutil.Error):
                others.update(stranger.children(recursive=True))
        return [process for process in descendants() if process not in others]

    def _wait_for_the_rest(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._job() and time.monotonic() < deadline:
            time.sleep(_FIRST_PAUSE)

    def _relay(self, number: int) -> None:
        if number in _ENDING and signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
            self._was_signalled = True
        went_to_the_group = self._witness.has_got(number)
        for command in self._command:
            with suppress(ProcessLookupError):
                # A second signal would cut short a clean-up, or a save on preemption.
                if not (went_to_the_group and os.getpgid(command.pid) == os.getpgrp()):
                    send(number, [command])


def exit_like_command(code: int) -> int:
    """Dies of the signal that a negative exit code stands for. Else returns the exit code."""
    if code >= 0:
        return code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's.
    # SIGKILL has no handler to take back, and the C library keeps two signals for itself.
    if -code in _RELAYED:
        signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
    os.kill(os.getpid(), -code)
    return 128 - code  # A container's first process cannot be ended that way.
