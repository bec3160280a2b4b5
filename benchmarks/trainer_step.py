"""Time the Trainer's step behind rate-limited links, stock and quantized in turns."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from links import Link, add_link_options, run_on_hosts
from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from demo import EXAMPLE, Result, read_report, summarize

MOSTLY_SYNC = "--layers 2 --width 512 --tokens 64 --per_device_train_batch_size 1"


def reported(qcomm: str, steps: int, ranks: int, link: Link) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.jsonl")
        command = [str(EXAMPLE), *MOSTLY_SYNC.split(), "--device", "cpu", "--qcomm", qcomm]
        command += ["--max_steps", str(steps), "--learning_rate", "1e-4"]
        command += ["--output_dir", folder, "--report", str(report)]
        run_on_hosts(command, ranks, link)
        return read_report(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--codecs", nargs="+", default=["int8"], help="names or config files")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    add_link_options(parser)
    options = parser.parse_args()
    runs: dict[str, list[Result]] = {qcomm: [] for qcomm in ["off", *options.codecs]}
    link = Link(options.rate, options.burst)
    for _ in range(options.rounds):
        for qcomm, results in runs.items():
            results.append(summarize(reported(qcomm, options.steps, options.ranks, link)))
    medians = {qcomm: Result(*map(median, zip(*results))) for qcomm, results in runs.items()}
    stock = medians["off"]
    title = f"Trainer step on {options.ranks} ranks at {options.rate}"
    table = Table("--qcomm", "Median ms", "Speed-up", "Bytes / stock", "Held-out loss", title=title)
    for qcomm, result in medians.items():
        table.add_row(
            qcomm,
            f"{result.seconds_per_step * 1e3:.0f}",
            f"{stock.seconds_per_step / result.seconds_per_step:.2f}x",
            f"{result.bytes_per_step / stock.bytes_per_step:.3f}",
            f"{result.loss:.4f}",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
