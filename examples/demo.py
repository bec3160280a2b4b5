"""Train finetune.py on two CPU ranks behind a slow link, stock and with int8, and compare."""

from __future__ import annotations

import argparse
import sys
import tempfile
import threading
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

sys.path.append(str(Path(__file__).parents[1]))
from harness.jobs.finetune_runs import JOBS, PARAMS, Result, read_report, summarize, train
from harness.links import Link, why_no_links

RANKS = 2
LINK, BITS_PER_SECOND = Link("1gbit"), 1e9
SAME_LOSS = 0.005
"""The relative difference up to which two losses count as the same."""


def measure(qcomm: str, job: str, steps: int, link: Link | None, progress: Progress) -> Result:
    """Trains once, and prints what qcomm has logged. The bytes are one rank's."""
    bar, has_ended = progress.add_task(f"--qcomm {qcomm}", total=steps), threading.Event()
    with tempfile.NamedTemporaryFile() as file:
        report = Path(file.name)

        def follow() -> None:
            while not has_ended.wait(1):
                progress.update(bar, completed=min(steps, len(read_report(report))), refresh=True)

        follower = threading.Thread(target=follow)
        follower.start()
        try:
            train(qcomm, steps, RANKS, link, job, report)
        finally:
            has_ended.set()
            follower.join()
        records = read_report(report)
    progress.update(bar, completed=steps, refresh=True)
    result = summarize(records)
    if link is None:  # The ranks share one counter, and qcomm's estimate is of the loopback.
        return result._replace(bytes_per_step=result.bytes_per_step / RANKS)
    for line in records[-1]["lines"]:
        progress.console.print(f"[qcomm] {line}", markup=False)
    return result


def table_of(stock: Result, ours: Result, has_link: bool) -> Table:
    columns = ["Sync", "Held-out loss", "Sent per rank and step"]
    table = Table(*columns, *(["Those bytes need", "Step time"] if has_link else []))
    for name, (loss, sent, seconds) in (("stock", stock), ("int8", ours)):
        times = [f"{8e3 * sent / BITS_PER_SECOND:.0f} ms", f"{seconds * 1e3:.0f} ms"]
        table.add_row(name, f"{loss:.4f}", f"{sent / 1e6:.1f} MB", *(times if has_link else []))
    return table


def verdict(stock: Result, ours: Result, has_link: bool) -> str:
    change = ours.loss / stock.loss - 1
    loss = "the same loss" if abs(change) <= SAME_LOSS else "a different loss"
    gains = []
    if has_link:
        gains.append(f"is {stock.seconds_per_step / ours.seconds_per_step:.2f}x as fast")
    if ours.bytes_per_step:  # Some sandboxes count no bytes.
        gains.append(f"sends {stock.bytes_per_step / ours.bytes_per_step:.2f}x fewer bytes")
    gain = " and ".join(gains) or "sends bytes that this system does not count"
    return f"With int8 a step {gain}, with {loss} ({change:+.3%})."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, default="data-parallel")
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    console = Console(highlight=False, soft_wrap=True)
    console.print(
        f"Training a Llama of {PARAMS / 1e6:.1f}M weights on Python's language reference: "
        f"{options.job}, {RANKS} CPU ranks, {options.steps} steps a run."
    )
    if problem := why_no_links():
        console.print(f"No link can be simulated here: {problem}.", markup=False)
        console.print("So this run compares the bytes and the loss, and not the time.")
    else:
        console.print(
            "A simulated 1 Gbit link joins the ranks. Each takes one sample a step, so that the "
            "link limits the step, as it does in the jobs that compression is for."
        )
    link = None if problem else LINK
    with Progress(console=console, auto_refresh=False) as progress:
        stock, ours = (
            measure(qcomm, JOBS[options.job], options.steps, link, progress)
            for qcomm in ("off", "int8")
        )
    console.print(table_of(stock, ours, has_link=not problem), soft_wrap=False)
    console.print(verdict(stock, ours, has_link=not problem))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
