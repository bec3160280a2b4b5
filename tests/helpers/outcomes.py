"""Finds the tests that every launch skipped.

As a pytest plugin, it has each process write its outcomes to the folder `QCOMM_TEST_OUTCOMES`, if
that is set. As a script, it reads that folder, and fails if a test never ran.
"""

import json
import os
import sys
import uuid
from pathlib import Path

VARIABLE = "QCOMM_TEST_OUTCOMES"
ON_RANKS = "/ranks_"
# The first needs a GPU, and the second a machine without one.
DEPEND_ON_A_GPU = (
    "tests/kernels/test_gpu.py",
    "tests/kernels/test_cuda.py::test_kernels_that_cannot_load_say_why",
)
# A drawn case that stock Paddle gets wrong has nothing to be compared with. Another must have run.
UNUSABLE_DRAW = "stock's ranks make different calls"


def pytest_configure(config):
    if folder := os.environ.get(VARIABLE):
        config.pluginmanager.register(Recorder(Path(folder)))


class Recorder:
    def __init__(self, folder):
        self.folder, self.names, self.ran, self.skipped = folder, {}, set(), {}

    def pytest_itemcollected(self, item):
        self.names[item.nodeid] = name_of(item)

    def pytest_collectreport(self, report):
        if report.skipped:
            self.skipped[report.nodeid] = report.longrepr[2]

    def pytest_runtest_logreport(self, report):
        if report.nodeid not in self.names:  # A rank's test, which that rank has recorded.
            return
        name = self.names[report.nodeid]
        if report.skipped and not hasattr(report, "wasxfail"):
            why = report.longrepr[2]
            # A test whose cases depend on the launch may have none in this one.
            self.skipped[name.partition("[")[0] if "empty parameter set" in why else name] = why
        elif report.when == "call" or report.failed:
            self.ran.update([name, name.partition("[")[0], name.partition("::")[0]])

    def pytest_sessionfinish(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        # Renamed into place, since a launcher may stop this rank at any time.
        file = self.folder / uuid.uuid4().hex
        file.write_text(json.dumps({"ran": sorted(self.ran), "skipped": self.skipped}))
        file.rename(file.with_suffix(".json"))


def name_of(item):
    """Each case counts by itself, but for its `backend`: the launch decides which there are."""
    case = getattr(item, "callspec", None)
    if case is None or "backend" not in case.params:
        return item.nodeid
    words = [word for word in case.id.split("-") if word != case.params["backend"]]
    return item.nodeid.partition("[")[0] + (f"[{'-'.join(words)}]" if words else "")


def problems_in(folder):
    records = [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*.json"))]
    ran = {name for record in records for name in record["ran"]}
    skipped = {name: why for record in records for name, why in record["skipped"].items()}
    problems = [
        f"{name} never ran. {why}"
        for name, why in sorted(skipped.items())
        if (name.partition("[")[0] if UNUSABLE_DRAW in why else name) not in ran
        and not name.startswith(DEPEND_ON_A_GPU)
    ]
    # Or this check would pass just because the recording has broken.
    if {ON_RANKS in name for name in ran} != {True, False}:
        problems.append(f"{folder} lacks the outcomes of the ranks, or those of the other tests.")
    return problems


if __name__ == "__main__":
    if problems := problems_in(os.environ[VARIABLE]):
        sys.exit("\n".join([*problems, "Each test needs a launch that runs it: see JOBS."]))
    print("Each test that was skipped ran in another launch, or depends on a GPU.")
