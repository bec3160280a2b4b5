"""What each rank of a launch has done so far, in a file that outlasts a crash or a kill.

A test is known by its number in the collection, which all ranks and relaunches share.
"""

import faulthandler
import json
import os
import signal
import time

import pytest

# A launcher ends all ranks when one exits with an error, so that one waits first. These are its
# seconds for peers that have yet to reach the test, for those in it, and for its whole exit.
TO_CATCH_UP, TO_FINISH, TO_EXIT = 20, 3, 60


def prepare(folder, left_out):
    """Makes the folder of a launch that leaves out the tests with these numbers."""
    (folder / "journal").mkdir(parents=True)
    (folder / "journal/left_out.json").write_text(json.dumps(sorted(left_out)))


class Writer:
    """The pytest plugin of a rank. It stops at a failure, since the ranks may be out of step."""

    def __init__(self, folder):
        self.folder, self.rank = folder, int(os.environ["PADDLE_TRAINER_ID"])
        self.ranks = int(os.environ["PADDLE_TRAINERS_NUM"])
        self.file = (folder / f"journal/events.{self.rank}").open("w", buffering=1)
        self.stacks = (folder / f"journal/stacks.{self.rank}").open("w")
        self.numbers, self.current, self.session = {}, None, None

    def write(self, event, **facts):
        self.file.write(json.dumps({"event": event, "test": self.current, **facts}) + "\n")

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write("file", name=report.nodeid, outcome=report.outcome, text=_text_of(report))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session, items):
        """After all else has chosen and ordered them, so that a relaunch keeps their order."""
        yield
        self.write("collected", names=[item.nodeid for item in items])
        left_out = set(json.loads((self.folder / "journal/left_out.json").read_text()))
        self.session, self.numbers = session, {item: at for at, item in enumerate(items)}
        items[:] = [item for item in items if self.numbers[item] not in left_out]
        # Only now, since importing Paddle replaces the handler.
        faulthandler.register(signal.SIGTERM, self.stacks, chain=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.current, start = self.numbers[item], time.monotonic()
        self.write("started")
        result = yield
        order = self.folder / f"order.{self.rank}"
        order_bytes = order.stat().st_size if order.exists() else 0
        self.write("finished", seconds=time.monotonic() - start, order_bytes=order_bytes)
        return result

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self.write(report.outcome, text=_text_of(report))
        if report.failed:
            self.session.shouldfail = "the ranks may be out of step"
            signal.alarm(TO_EXIT)  # Its teardown may wait for a peer for ever.

    def pytest_sessionfinish(self, exitstatus):
        if exitstatus and self.current is not None:
            self._wait_for_peers("started", TO_CATCH_UP)
            self._wait_for_peers("finished", TO_FINISH)

    def _wait_for_peers(self, event, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            journals = [Journal(self.folder, rank) for rank in range(self.ranks)]
            if all(one.find(event, self.current) or one.all("failed") for one in journals):
                return
            time.sleep(0.05)


def _text_of(report):
    return report.longrepr[2] if report.skipped else report.longreprtext


class Journal:
    """One rank's events, as far as it got."""

    def __init__(self, folder, rank):
        self.rank, self._events = rank, {}
        for line in _read(folder / f"journal/events.{rank}").split("\n")[:-1]:
            event = json.loads(line)
            self._events.setdefault(event["event"], {}).setdefault(event["test"], []).append(event)
        self.stacks = _read(folder / f"journal/stacks.{rank}")
        """Of its threads, if the launcher ended it."""
        self.log = _read(folder / f"log/workerlog.{rank}")
        self.names = next((event["names"] for event in self.all("collected")), None)

    def all(self, event):
        return [one for found in self._events.get(event, {}).values() for one in found]

    def find(self, event, test):
        return self._events.get(event, {}).get(test, [])

    def first_unsound(self, tests):
        """The first of these that it failed or did not finish, or None."""
        unsound = (at for at in tests if self.find("failed", at) or not self.find("finished", at))
        return next(unsound, None)


def _read(file):
    return file.read_text(errors="replace") if file.exists() else ""
