"""Train finetune.py on two CPU ranks, stock and then quantized, and compare the runs."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

EXAMPLE = Path(__file__).with_name("finetune.py")
TIMEOUT_S = 1800
ON_ONE_MACHINE = {
    "PADDLE_DISTRI_BACKEND": "gloo",
    "POD_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "FLAGS_tcp_store_using_libuv": "0",  # With libuv, rank 0 sometimes aborts at exit.
    "OMP_NUM_THREADS": "1",
}


STOCK_JOB = (
    "--bf16 true --fp16_opt_level O2 --amp_master_grad true --sharding stage1 "
    "--sharding_parallel_config split_param"
)
"""PaddleFormers' default, and what most real jobs look like."""
JOBS = {
    "sharded bf16": f"{STOCK_JOB} --learning_rate 1e-5",
    "data parallel": "--learning_rate 1e-3",
}


class Result(NamedTuple):
    loss: float
    bytes_per_step: float
    seconds_per_step: float


def read_report(report: Path) -> list[dict[str, Any]]:
    # What follows the last newline is still being written.
    return [json.loads(line) for line in report.read_text().split("\n")[:-1]]


def summarize(records: list[dict[str, Any]]) -> Result:
    *steps, evaluation = records
    per_step = [
        median(after[key] - before[key] for before, after in zip(steps, steps[1:]))
        for key in ("bytes", "clock")
    ]
    return Result(evaluation["loss"], *per_step)


def train(job: str, qcomm: str, steps: int, folder: Path, progress: Progress) -> Result:
    report, log = folder / f"{qcomm}.jsonl", folder / f"{qcomm}.log"
    report.write_text("")
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    command += ["--log_dir", str(folder / qcomm), str(EXAMPLE), "--qcomm", qcomm, "--device", "cpu"]
    command += ["--max_steps", str(steps), *JOBS[job].split(), "--warmup_steps", "10"]
    command += ["--output_dir", str(folder / "output"), "--report", str(report)]
    bar = progress.add_task(f"{job}, --qcomm {qcomm}", total=steps)
    deadline = time.monotonic() + TIMEOUT_S
    environment = {**os.environ, **ON_ONE_MACHINE}
    with log.open("w") as output:
        launcher = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        while launcher.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
            progress.update(bar, completed=min(steps, len(read_report(report))))
    finally:
        launcher.terminate()
    lines = log.read_text(errors="replace").splitlines()
    if launcher.wait() or len(read_report(report)) <= steps:
        raise SystemExit("\n".join([*lines[-40:], f"The run with --qcomm {qcomm} did not finish."]))
    for line in lines:
        if "[qcomm]" in line:
            progress.console.out(line[line.index("[qcomm]") :], highlight=False)
    return summarize(read_report(report))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2")
    console = Console()
    console.print(f"Training a small Llama on Python's language reference, {steps} steps a run.")
    with tempfile.TemporaryDirectory() as folder, Progress(console=console) as progress:
        runs = {
            job: [train(job, way, steps, Path(folder), progress) for way in ("off", "int8")]
            for job in JOBS
        }
    table = Table("Job", "Sync", "Held-out loss", "Bytes per step", "Step time")
    for job, (stock, quantized) in runs.items():
        for name, (loss, sent, seconds) in (("stock", stock), ("int8", quantized)):
            cells = f"{loss:.4f}", f"{sent / 1e6:.2f} MB", f"{seconds * 1e3:.0f} ms"
            table.add_row(job * (name == "stock"), name, *cells)
        ratios = (f"{new / old:.3f}" for new, old in zip(quantized, stock))
        table.add_row("", "int8 / stock", *ratios, end_section=True)
    console.print(table)
    console.print(
        "Bytes are this machine's network counter, for both ranks. Ranks on one machine save bytes "
        "but not time, as no slow link lies between them. `make bench` puts one there."
    )


if __name__ == "__main__":
    main()
