"""Compares what `qcomm bench --params` predicts with the sharded Trainer step that is measured."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.jobs.finetune_runs import JOBS, PARAMS, reported, summarize
from harness.links import Link, add_link_options, run_on_hosts

UNLIMITED = Link("1000gbit", "32mb")


def step_seconds(qcomm: str, ranks: int, link: Link) -> float:
    job = f"{JOBS['sharded']} --piece_mib 0"  # Whole buffers, as `qcomm bench` times them.
    return summarize(reported(qcomm, 30, ranks, link, job)).seconds_per_step


def prediction(codecs: list[str], stock_seconds: float, ranks: int, link: Link) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as file:
        command = [str(Path(sys.executable).with_name("qcomm")), "bench", "--codecs", *codecs]
        command += ["--mib", "1", "--params", str(PARAMS), "--step-seconds", str(stock_seconds)]
        run_on_hosts([*command, "--json", file.name], ranks, link)
        return json.load(file)["prediction"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4"])
    add_link_options(parser)
    options = parser.parse_args()
    codecs, link = options.codecs, Link(options.rate, options.burst)
    columns = "Ranks", "--qcomm", "Measured ms", "From stock's step", "From an unlimited link's"
    table = Table(*columns, title=f"The sharded step at {options.rate}, and its predictions")
    for ranks in options.ranks:
        measured = {qcomm: step_seconds(qcomm, ranks, link) for qcomm in ["off", *codecs]}
        here = prediction(codecs, measured["off"], ranks, link)
        # With this, the model predicts stock's step too, and sees no step on the slow link.
        unlimited = prediction(codecs, step_seconds("off", ranks, UNLIMITED), ranks, UNLIMITED)
        for (qcomm, seconds), step in zip(measured.items(), here["steps"]):
            sync = step["seconds"] - here["compute_seconds"]
            cells = [
                f"{predicted * 1e3:.0f} ({predicted / seconds - 1:+.0%})"
                for predicted in (step["seconds"], sync + unlimited["compute_seconds"])
            ]
            first = cells[0] if qcomm != "off" else "Its input"
            table.add_row(str(ranks), qcomm, f"{seconds * 1e3:.0f}", first, cells[1])
    Console().print(table)


if __name__ == "__main__":
    main()
