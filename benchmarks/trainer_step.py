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
from demo import EXAMPLE, STOCK_JOB, Result, read_report, summarize

MOSTLY_SYNC = "--layers 2 --width 512 --tokens 64 --per_device_train_batch_size 1"
PARAMS = 2 * (4 * 512 + 3 * 1408 + 2) * 512 + (2 * 256 + 1) * 512
"""Of that model: its layers, its embedding and its head."""

JOBS = {
    "sharded": f"{MOSTLY_SYNC} {STOCK_JOB} --learning_rate 1e-5 --tokens 16 --max_grad_norm 0",
    "data-parallel": f"{MOSTLY_SYNC} --learning_rate 1e-4",
}
CONFIGS = {
    "sharded": ['{"weights": "none"}', "int8", "int4"],
    "data-parallel": ["int8"],
}


def reported(
    qcomm: str, steps: int, ranks: int, link: Link, job: str = JOBS["data-parallel"]
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.jsonl")
        command = [str(EXAMPLE), *job.split(), "--device", "cpu", "--qcomm", qcomm]
        command += ["--max_steps", str(steps)]
        command += ["--output_dir", folder, "--report", str(report)]
        run_on_hosts(command, ranks, link)
        return read_report(report)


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
    table = Table(*columns, "Its estimate of stock's ms", title=title)
    for qcomm, result in medians.items():
        table.add_row(
            qcomm,
            f"{result.seconds_per_step * 1e3:.0f}",
            f"{stock.seconds_per_step / result.seconds_per_step:.2f}x",
            f"{result.bytes_per_step / stock.bytes_per_step:.3f}",
            f"{result.loss:.4f}",
            f"{median(estimates[qcomm]):.0f}" * (qcomm != "off"),
        )
    Console().print(table)


if __name__ == "__main__":
    main()
