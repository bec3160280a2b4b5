"""A whole Trainer run behind slow links: stock, DiLoCo, and DiLoCo with streaming."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.jobs.finetune_runs import reported
from harness.links import Link, add_link_options

CONFIGS = {
    "stock": "off",
    "DiLoCo": json.dumps({"diloco": {"local_steps": 50}}),
    "5 fragments": json.dumps({"diloco": {"local_steps": 50, "fragments": 5}}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stock-steps", type=int, default=20, help="each is slow, and all alike")
    add_link_options(parser)
    parser.set_defaults(rate="100mbit", burst="64kb")
    options = parser.parse_args()
    columns = "Sync", "Mean step ms", "Speed-up", "Stock's bytes / ours", "Time in sync"
    table = Table(*columns, title=f"Trainer on {options.ranks} ranks at {options.rate}")
    stock: list[float] = []
    for name, config in CONFIGS.items():
        steps = options.steps if stock else options.stock_steps
        link = Link(options.rate, options.burst)
        first, *_, last, evaluation = reported(config, steps, options.ranks, link)
        seconds, sent = ((last[key] - first[key]) / (steps - 1) for key in ("clock", "bytes"))
        waiting = f"{evaluation['sync_ms'] / 1e3 / seconds:.1%}" if stock else ""
        stock = stock or [seconds, sent]
        ratios = f"{stock[0] / seconds:.1f}x", f"{stock[1] / sent:.0f}"
        table.add_row(name, f"{seconds * 1e3:.0f}", *ratios, waiting)
    Console().print(table)


if __name__ == "__main__":
    main()
