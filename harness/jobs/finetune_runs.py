"""Runs examples/finetune.py behind rate-limited links, and reads what it reports."""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from harness import ROOT
from harness.links import Link, run_on_hosts, run_without_links

EXAMPLE = ROOT / "examples/finetune.py"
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
