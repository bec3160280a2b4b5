"""Compares what `qcomm profile` reports and predicts with runs of the same jobs behind links."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness import ROOT
from harness.jobs.finetune_runs import EXAMPLE, JOBS, read_report
from harness.links import Link, run_on_hosts

QCOMM = str(Path(sys.executable).with_name("qcomm"))
# A token bucket sends its burst at once, which no real link does, so each is as small as will work.
LINKS = {
    "200mbit": Link("200mbit", "64kb"),
    "1gbit": Link("1gbit", "256kb"),
    "unlimited": Link("1000gbit", "32mb"),
}
JOB_NAMES = "data-parallel", "gan", "sharded", "experts"


class Measured(NamedTuple):
    seconds: float
    bytes: float


def measure(job: str, rate: str, steps: int, before: Sequence[str] = ()) -> Measured:
    """The median step of the job on two hosts, with these words before its script."""
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "records.0")
        command = [str(ROOT / "harness/jobs/whole_jobs.py"), job, str(records.with_suffix(""))]
        command += ["--width", "768", "--steps", str(steps)]
        if job == "sharded":
            command = [str(EXAMPLE), *JOBS[job].split(), "--device", "cpu", "--output_dir", folder]
            command += ["--piece_mib", "0" if rate == "unlimited" else "1"]
            command += ["--max_steps", str(steps), "--report", str(records)]
        run_on_hosts([*before, *command], 2, LINKS[rate])
        # Without the first steps, in which `auto` makes its trials.
        *after_steps, _ = read_report(records)[10:]
    pairs = list(zip(after_steps, after_steps[1:]))
    return Measured(*(median(b[key] - a[key] for a, b in pairs) for key in ("clock", "bytes")))


def compare(job: str, rate: str, steps: int, tries_auto: bool) -> list[str]:
    with tempfile.NamedTemporaryFile() as file:
        profiled = measure(job, rate, steps, [QCOMM, "profile", "--json", file.name])
        profile = json.load(file)
    stock = measure(job, rate, steps)
    predicted = {one["name"]: one["speed_up"] for one in profile["predictions"]}

    def speed_up(config: str) -> float:
        return stock.seconds / measure(job, rate, steps, [QCOMM, "run", "--qcomm", config]).seconds

    int8 = speed_up("int8")
    return [
        f"{stock.seconds * 1e3:.0f}",
        f"{profiled.seconds / stock.seconds:.2f}",
        f"{sum(row['bytes'] for row in profile['traffic']) / stock.bytes:.2f}",
        f"{profile['traffic'][0]['gbit']:.3g}",
        f"{predicted['int8']:.2f}x",
        f"{int8:.2f}x",
        f"{predicted['int8'] / int8 - 1:+.0%}",
        profile["recommended"] or "nothing",
        f"{speed_up('auto'):.2f}x" if tries_auto else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOB_NAMES, default=JOB_NAMES)
    parser.add_argument("--rates", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--auto", action="store_true", help="also measure `--qcomm auto`")
    options = parser.parse_args()
    table = Table("Job", "Link", "Stock's ms", "Profiled / stock", "Bytes / counter", "Gbit/s")
    for column in ("int8, predicted", "Measured", "Off by", "It recommends", "auto"):
        table.add_column(column)
    for job in options.jobs:
        for rate in options.rates:
            row = job, rate, *compare(job, rate, options.steps, options.auto)
            print(*row, flush=True)
            table.add_row(*row)
    Console(width=160).print(table)


if __name__ == "__main__":
    main()
