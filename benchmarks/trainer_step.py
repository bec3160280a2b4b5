"""Time the Trainer's step behind rate-limited links, stock and quantized in turns."""

from __future__ import annotations

import argparse
import json
import re
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from links import Link, add_link_options, run_on_hosts, run_without_links
from rich.console import Console
from rich.table import Table

EXAMPLE = Path(__file__).parents[1] / "examples/finetune.py"
STOCK_JOB = (
    "--bf16 true --fp16_opt_level O2 --amp_master_grad true --sharding stage1 "
    "--sharding_parallel_config split_param"
)
"""PaddleFormers' default, and what most real jobs look like."""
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


class Result(NamedTuple):
    loss: float
    bytes_per_step: float
    seconds_per_step: float


def train(qcomm: str, steps: int, ranks: int, link: Link | None, job: str, report: Path) -> None:
    """Runs finetune.py on a host for each rank, or without a link on this host alone."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(EXAMPLE), "--piece_mib", _piece_mib(link), *job.split()]
        command += ["--device", "cpu", "--qcomm", qcomm]
        command += ["--max_steps", str(steps), "--output_dir", folder, "--report", str(report)]
        timeout = 900 + 5 * steps
        if link:
            run_on_hosts(command, ranks, link, timeout=timeout)
        else:
            run_without_links(command, ranks, timeout)


def _piece_mib(link: Link | None) -> str:
    """Whichever makes stock's sharded step the faster: pieces up to 1 Gbit, else whole buffers."""
    gigabits = link and re.fullmatch(r"([\d.]+)gbit", link.rate.lower())
    return "0" if link is None or (gigabits and float(gigabits[1]) > 1) else "1"


def read_report(report: Path) -> list[dict[str, Any]]:
    # What follows the last newline is still being written.
    return [json.loads(line) for line in report.read_text().split("\n")[:-1]]


def reported(
    qcomm: str, steps: int, ranks: int, link: Link, job: str = JOBS["data-parallel"]
) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile() as file:
        train(qcomm, steps, ranks, link, job, Path(file.name))
        return read_report(Path(file.name))


def summarize(records: list[dict[str, Any]]) -> Result:
    *steps, evaluation = records
    per_step = [
        median(after[key] - before[key] for before, after in zip(steps, steps[1:]))
        for key in ("bytes", "clock")
    ]
    return Result(evaluation["loss"], *per_step)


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
            f"{median(estimates[qcomm]):.0f}" if qcomm != "off" else "",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
