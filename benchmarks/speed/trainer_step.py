"""Time the Trainer's step behind rate-limited links, stock and quantized in turns."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.jobs.finetune_runs import JOBS, Result, reported, summarize
from harness.links import Link, add_link_options

CONFIGS = {
    "sharded": ['{"weights": "none"}', "int8", "int4"],
    "data-parallel": ["int8"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--codecs", nargs="+", help="names or config files")
    parser.add_argument("--job", choices=JOBS, default="data-parallel")
    parser.add_argument("--trainer-args", default="", help="further arguments of finetune.py")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    add_link_options(parser)
    options = parser.parse_args()
    configs = options.codecs or CONFIGS[options.job]
    runs: dict[str, list[Result]] = {qcomm: [] for qcomm in ["off", *configs]}
    estimates: dict[str, list[float]] = {qcomm: [] for qcomm in runs}
    link, job = Link(options.rate, options.burst), f"{JOBS[options.job]} {options.trainer_args}"
    for _ in range(options.rounds):
        for qcomm, results in runs.items():
            records = reported(qcomm, options.steps, options.ranks, link, job)
            results.append(summarize(records))
            estimates[qcomm].append(records[-1]["estimate_ms"])
    medians = {qcomm: Result(*map(median, zip(*results))) for qcomm, results in runs.items()}
    stock = medians["off"]
    title = f"A {options.job} Trainer step on {options.ranks} ranks at {options.rate}"
    columns = "--qcomm", "Median ms", "Speed-up", "Bytes / stock", "Held-out loss"
    caption = f"Stock sends {stock.bytes_per_step / 1e6:.1f} MB in a step."
    table = Table(*columns, "Its estimate of stock's ms", title=title, caption=caption)
    for qcomm, result in medians.items():
        table.add_row(
            qcomm,
            f"{result.seconds_per_step * 1e3:.0f}",
            f"{stock.seconds_per_step / result.seconds_per_step:.2f}x",
            f"{result.bytes_per_step / stock.bytes_per_step:.3f}",
            f"{result.loss:.4f}",
            f"{median(estimates[qcomm]):.0f}" if qcomm != "off" else "",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
