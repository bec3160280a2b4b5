"""Runs files named `ranks_*.py` in pytest on every rank of a real job.

As a script: `python tests/helpers/launch.py 4 hierarchy`.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from harness import ROOT
from harness.launcher import fleetrun

RANK_FILES = {file.stem.removeprefix("ranks_"): file for file in ROOT.glob("tests/**/ranks_*.py")}


def run_on_ranks(ranks, names, folder, device_lacks=None, selection="", **environment):
    """Runs pytest on every rank, and expects it to pass. A name is `file` or `file::test`."""
    wanted = [name.partition("::") for name in names.split()]
    tests = [f"{RANK_FILES[file]}{colons}{test}" for file, colons, test in wanted]
    command = [Path(__file__).with_name("rank_main.py"), *tests, "-k", selection]
    code, logs = fleetrun(ranks, command, folder, device_lacks=device_lacks, **environment)
    for rank, log in enumerate(logs):
        print(f"----- rank {rank}\n{log[-7000:]}")
    assert code == 0
    assert all(re.search(r"^\d+ passed", log, re.MULTILINE) for log in logs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run files named ranks_*.py on real ranks.")
    parser.add_argument("ranks", type=int)
    parser.add_argument("files", nargs="+", help="each a path, or its name without `ranks_`")
    parser.add_argument("--device", action="store_true", help="the test device, and not Gloo")
    parser.add_argument("-k", default="", help="which tests, as pytest takes it")
    given = parser.parse_args()
    names = " ".join(re.sub(r"^(.*/)?ranks_|\.py", "", file) for file in given.files)
    folder = Path(tempfile.mkdtemp(prefix="qcomm-ranks-"))
    print(f"Each rank's whole output goes to {folder}/log", flush=True)
    run_on_ranks(given.ranks, names, folder, "bool" if given.device else None, given.k)
