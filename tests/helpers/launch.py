"""Runs files named `ranks_*.py` in pytest on every rank of a real job.

The tests share a launch. A failure ends it, and a new one takes the rest in the same order.
As a script: `python tests/helpers/launch.py 4 hierarchy`.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
from rank_journal import Journal, prepare

sys.path.append(str(Path(__file__).parents[2]))
from rank_results import UNREPORTED, Result, results_of_files, results_of_tests

from harness import ROOT
from harness.launcher import CallOrderError, fleetrun

RANK_FILES = {file.stem.removeprefix("ranks_"): file for file in ROOT.glob("tests/**/ranks_*.py")}
MOST_TIMEOUTS = 2


def run_on_ranks(ranks, names, folder, device_lacks=None, selection="", **options):
    """Has pytest report each test's result, and fails unless all is well.

    A name is `file` or `file::test`. The options are `fleetrun`'s, with environment variables.
    """
    __tracebackhide__ = True
    job = Job(ranks, names, device_lacks, selection, **options)
    UNREPORTED.extend((job.title, result) for result in job.run(folder))
    if job.problems:
        pytest.fail("\n".join(job.problems), pytrace=False)


class Job:
    def __init__(self, ranks, names, device_lacks, selection, timeout=600, **options):
        wanted = [name.partition("::") for name in names.split()]
        tests = [f"{RANK_FILES[file]}{colons}{test}" for file, colons, test in wanted]
        self.command = [Path(__file__).with_name("rank_main.py"), "-p", "rank_fixtures", *tests]
        self.command += ["-k", selection]
        self.ranks, self.timeout = ranks, timeout
        self.options = {"device_lacks": device_lacks, **options}
        backend = "Gloo" if device_lacks is None else f"test device without {device_lacks}"
        variables = [f"{name}={value}" for name, value in options.items() if name.isupper()]
        self.title = ", ".join([f"{ranks} rank{'s' if ranks > 1 else ''}", backend, *variables])
        self.problems = []
        self._names, self._decided, self._timeouts = [], set(), 0

    def run(self, folder):
        """Yields each test's result. After that, `problems` is empty if all is well."""
        results = []
        for result in self._launch_until_done(folder):
            results.append(result)
            yield result
        if failed := [f"  {result.name}" for result in results if result.outcome == "failed"]:
            self.problems[:0] = [f"{len(failed)} failed ({self.title}):", *failed]
        if not self.problems and all(result.outcome != "passed" for result in results):
            self.problems.append("No test passed.")

    def _launch_until_done(self, folder):
        relaunches = int(os.environ.get("RELAUNCHES", 10))
        why = f"the job had used its {relaunches} relaunches. RELAUNCHES sets that number"
        for number in range(1 + relaunches):
            before = len(self._decided)
            yield from self._launch(folder / f"relaunch-{number}" if number else folder)
            if len(self._decided) == before or not self._left():
                why = "the ranks did not start again"
                break
            if self._timeouts == MOST_TIMEOUTS:
                why = f"{MOST_TIMEOUTS} launches had run out of time"
                break
        if names := [self._names[test] for test in self._left()]:
            self.problems += [f"{len(names)} not run, since {why}:", *(f"  {one}" for one in names)]
            yield from (Result(name, "skipped", f"Not run, since {why}.") for name in names)

    def _left(self):
        return [test for test in range(len(self._names)) if test not in self._decided]

    def _launch(self, folder):
        prepare(folder, self._decided)
        start, ending = time.monotonic(), ""
        try:
            code, _ = fleetrun(self.ranks, self.command, folder, self.timeout, **self.options)
        except CallOrderError:
            code = 1  # The test that made the calls is charged with it.
        if code and time.monotonic() - start >= self.timeout:
            self._timeouts += 1
            ending = f"The launch ran out of time: all its tests together have {self.timeout} s."
        journals = [Journal(folder, rank) for rank in range(self.ranks)]
        results = [] if self._names else list(results_of_files(journals))
        names = self._names or journals[0].names
        if not names or any(len(journal.names or ()) != len(names) for journal in journals):
            self._note(ending or "The ranks collected no tests, or not the same.", journals)
            return results
        self._names = names
        decided = results_of_tests(journals, self._left(), folder, ending)
        self._decided.update(decided)
        results += decided.values()
        is_explained = any(result.outcome == "failed" for result in results_of_files(journals))
        if code and not is_explained and all(result.outcome != "failed" for result in results):
            self._note(ending or f"The launch ended with code {code} after its tests.", journals)
        return results

    def _note(self, problem, journals):
        self.problems += [
            problem,
            *(f"----- rank {one.rank}\n{one.log[-7000:]}" for one in journals),
        ]


def main():
    parser = argparse.ArgumentParser(description="Run files named ranks_*.py on real ranks.")
    parser.add_argument("ranks", type=int)
    parser.add_argument("files", nargs="+", help="each a path, or its name without `ranks_`")
    parser.add_argument("--device", action="store_true", help="the test device, and not Gloo")
    parser.add_argument("-k", default="", help="which tests, as pytest takes it")
    given = parser.parse_args()
    names = " ".join(re.sub(r"^(.*/)?ranks_|\.py", "", file) for file in given.files)
    folder = Path(tempfile.mkdtemp(prefix="qcomm-ranks-"))
    print(f"Each rank's whole output goes to {folder}/log", flush=True)
    job, counts = Job(given.ranks, names, "bool" if given.device else None, given.k), Counter()
    for result in job.run(folder):
        counts[result.outcome] += 1
        print(f"{result.outcome.upper()} {result.name} ({job.title})", flush=True)
        if result.text:
            print(result.text, end="\n\n", flush=True)
    print(*job.problems, ", ".join(f"{count} {word}" for word, count in counts.items()), sep="\n")
    sys.exit(1 if job.problems else 0)


if __name__ == "__main__":
    main()
