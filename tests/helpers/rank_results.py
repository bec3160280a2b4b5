"""Joins the ranks' journals into one result for each test.

As a pytest plugin, it reports those results as tests of the run that launched the ranks.
"""

from typing import NamedTuple

import pytest

from harness.call_order import first_conflict

UNREPORTED = []
"""The job and the result of each rank test that the current test has launched."""


class Result(NamedTuple):
    name: str
    outcome: str
    text: str = ""
    seconds: float = 0


def results_of_files(journals):
    """Of the files that some rank could not collect, or skipped as a whole."""
    by_name = {}
    for journal in journals:
        for event in journal.all("file"):
            by_name.setdefault(event["name"], []).append((journal.rank, event))
    for name, events in by_name.items():
        texts = [
            f"rank {rank}:\n{one['text']}" for rank, one in events if one["outcome"] == "failed"
        ]
        outcome = ("failed", "\n\n".join(texts)) if texts else ("skipped", events[0][1]["text"])
        yield Result(name, *outcome)


def results_of_tests(journals, tests, folder, ending):
    """By number, for those of `tests` that this launch decides: none after the first failure.

    `ending` says what stopped the launch, if no rank did.
    """
    culprit, conflict = _culprit(journals, tests), ""
    if first_conflict(folder):
        in_conflict, conflict = _first_in_conflict(journals, tests, folder)
        if culprit is None or in_conflict <= culprit:
            culprit = in_conflict
        else:  # It only follows from the failure.
            conflict = ""
    results = {}
    for test in tests:
        name = journals[0].names[test]
        finished = [event for journal in journals for event in journal.find("finished", test)]
        seconds = max((event["seconds"] for event in finished), default=0)
        if test == culprit:
            parts = [conflict or ending, *(_account(journal, test) for journal in journals)]
            text = "\n\n".join([*filter(None, parts), f"Whole output: {folder / 'log'}"])
            results[test] = Result(name, "failed", text, seconds)
            break
        if len(finished) == len(journals):
            skips = [journal.find("skipped", test) for journal in journals]
            outcome = ("skipped", skips[0][0]["text"]) if all(skips) else ("passed", "")
            results[test] = Result(name, *outcome, seconds)
    return results


def _culprit(journals, tests):
    """The first test that went wrong on some rank. Peers that ran ahead fail for that reason."""
    places = {one: at for one in journals if (at := one.first_unsound(tests)) is not None}
    failed = [at for one, at in places.items() if one.find("failed", at)]
    crashed = [at for one, at in places.items() if not one.stacks and not one.find("failed", at)]
    # A rank that crashes cannot wait for its peers, so one that is behind may just be slow.
    return min([*crashed, *failed] if crashed else places.values(), default=None)


def _first_in_conflict(journals, tests, folder):
    """The test by whose end the ranks' orders of calls differ, and how they do."""

    def conflict_after(test):
        ends = {one.rank: one.find("finished", test) for one in journals}
        sizes = {rank: found[0]["order_bytes"] for rank, found in ends.items() if found}
        return first_conflict(folder, sizes)

    low, high = 0, len(tests) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if conflict_after(tests[middle]) else (middle + 1, high)
    return tests[low], first_conflict(folder)


def _account(journal, test):
    rank = f"rank {journal.rank}"
    if failures := journal.find("failed", test):
        return "\n".join([f"{rank} failed:", *(event["text"] for event in failures)])
    if journal.find("finished", test):
        return f"{rank} finished this test."
    if not journal.stacks:
        return f"{rank} died. Its output ends:\n{journal.log[-4000:]}"
    if not journal.find("started", test):
        return f"{rank} was stopped before this test."
    lines = [line for line in journal.stacks.splitlines() if not _is_pytests(line)]
    return "\n".join([f"{rank} was stopped in this test:", *filter(None, lines)])


def _is_pytests(line):
    return "/_pytest/" in line or "/pluggy/" in line or "/rank_main.py" in line


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    outcome = yield
    results, UNREPORTED[:] = list(UNREPORTED), []
    item.session.testscollected += len(results)
    for job, result in results:
        _report(item.config.hook, job, result)
    return outcome


def _report(hook, job, result):
    file, _, test = result.name.partition("::")
    place = {
        "nodeid": f"{result.name} ({job})",
        "location": (file, None, f"{test or file} ({job})"),
    }
    text = {"passed": None, "failed": result.text, "skipped": (file, 0, result.text)}[
        result.outcome
    ]
    hook.pytest_runtest_logstart(**place)
    for when, outcome, longrepr, seconds in [
        ("call", result.outcome, text, result.seconds),
        ("teardown", "passed", None, 0),
    ]:
        facts = {"when": when, "outcome": outcome, "longrepr": longrepr, "duration": seconds}
        hook.pytest_runtest_logreport(report=pytest.TestReport(**place, **facts, keywords={}))
    hook.pytest_runtest_logfinish(**place)
