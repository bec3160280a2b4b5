"""What `qcomm check` prints, also if it fails or hangs."""

from __future__ import annotations

import faulthandler
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STDERR = 2
_SECONDS_TO_PRINT = 1.0


class CheckReport:
    """Prints facts and progress at once, and everything in one block at the end."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._timeout, self._rank = timeout, rank
        self._facts: list[tuple[str, str]] = []
        self._results: list[tuple[str, str]] = []

    @property
    def failures(self) -> int:
        return sum(topic == "FAILED" for topic, _ in self._results)

    def fact(self, topic: str, text: str) -> None:
        self._facts.append((topic, text))
        self._say(topic, text)

    def result(self, topic: str, text: str) -> None:
        self._results.append((topic, text))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """A block that fails the check if it raises or hangs."""
        self._say("running", name)
        try:
            with self.time_limit(name):
                yield
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            self.result("FAILED", f"{name}: {type(error).__name__}: {cause}")
            self.result("at", _our_frames(error))
            self.show()
            raise

    @contextmanager
    def time_limit(self, name: str) -> Iterator[None]:
        """A block that, if it hangs, ends the process with the report so far and a traceback."""

        def on_hang() -> None:
            self.result("FAILED", f"{name}: no end after {self._timeout:g} s (see --timeout)")
            self.show()

        timer = threading.Timer(self._timeout, on_hang)
        timer.daemon = True
        timer.start()
        # Unlike the timer it needs no GIL, which a call that hangs may hold.
        seconds = self._timeout + _SECONDS_TO_PRINT
        faulthandler.dump_traceback_later(seconds, file=_STDERR, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            timer.cancel()

    def show(self) -> None:
        """Print the block. A failure shows on all ranks, as the launcher hides some ranks' logs."""
        if self._rank and not self.failures:
            return
        passed = sum(topic == "ok" for topic, _ in self._results)
        verdict = f"{passed} passed" + (f", {self.failures} failed" if self.failures else "")
        rows = [*self._facts, *self._results, ("result", verdict)]
        title = f"----- qcomm check, rank {self._rank}: paste this into a bug report -----"
        print("\n".join(["", title, *(_line(*row) for row in rows), "-" * len(title)]), flush=True)

    def _say(self, topic: str, text: str) -> None:
        if self._rank == 0:
            print(_line(topic, text), flush=True)


def _our_frames(error: Exception) -> str:
    """The way to an error through this package, without the paths of the user's machine."""
    package, stack = Path(__file__).parents[2], traceback.extract_tb(error.__traceback__)
    frames = [(Path(frame.filename), frame.lineno) for frame in stack[1:]]
    ours = [(file, line) for file, line in frames if file.is_relative_to(package)]
    return " > ".join(f"{file.relative_to(package)}:{line}" for file, line in ours[-6:])


def _line(topic: str, text: str) -> str:
    return f"{topic:9}{text}"
