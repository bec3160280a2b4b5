"""What one step's sync asks of a rank's host, for 7B weights on 8 hosts of 8.

The package's own planning and launch code runs, on a device that only counts.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

MODES = "data parallel", "data parallel, no overlap", "split_param", "stage 1", "stage 2", "stage 3"
EXPERTS = "experts"
HOSTS, RANKS_PER_HOST = 8, 8
SPARE_GIB = 40
SHRINK = 256
"""Paddle ops have to compute, so they get a model and buckets that are this much smaller."""
_SELECTED = re.compile(r"(\w+) API kernel key: \[")


def measure(
    mode: str,
    is_fused: bool,
    settings: dict[str, Any],
    hosts: int = HOSTS,
    spare_gib: float = SPARE_GIB,
) -> dict[str, float]:
    from harness.counting_device import CountingDevice
    from harness.jobs.counted_jobs import step_of

    if not is_fused:  # These weights never change. `weight_ops.py` counts the ops for real ones.
        settings = {"weights": "none", **settings}
    device = CountingDevice(hosts, RANKS_PER_HOST, is_fused, int(spare_gib * 2**30))
    with device.installed():
        step = step_of(mode, device, settings, 1 if is_fused else SHRINK)
        for _ in range(4):  # The first have small buckets, and check the memory.
            step()
        device.counts.clear()
        if not is_fused:
            launches = ops_in(step)
            return {**device.counts, "launches": launches}
        step()
        counts, times = dict(device.counts), []
        for _ in range(9):
            start = time.process_time()
            step()
            times.append(time.process_time() - start)
    return {**counts, "ms": median(times) * 1e3}


def measure_experts() -> dict[str, float]:
    """What `activations: int8` adds to one all-to-all."""
    from harness.counting_device import CountingDevice
    from harness.jobs.counted_jobs import EXPERT_CALLS, expert_steps

    def seconds_of(step: Callable[[], None]) -> float:
        start = time.process_time()
        step()
        return time.process_time() - start

    device = CountingDevice(HOSTS, RANKS_PER_HOST, True, SPARE_GIB << 30)
    with device.installed(), ExitStack() as undo:
        stock, ours = expert_steps(device, undo)
        ours()
        device.counts.clear()
        ours()
        counts = {key: count / EXPERT_CALLS for key, count in device.counts.items()}
        added = median(seconds_of(ours) - seconds_of(stock) for _ in range(9))
    return {**counts, "ms": added / EXPERT_CALLS * 1e3}


def ops_in(step: Callable[[], None]) -> int:
    """By Paddle's own log of the kernels that it selects. Views launch nothing, and copies do."""
    from unittest.mock import patch

    import paddle

    listed = ROOT / "harness" / "xpu_kernels.json"
    free = {*json.loads(listed.read_text())["views"], "empty", "empty_like"}
    copy, copies = paddle.Tensor.copy_, 0

    def counted_copy(*args: Any) -> Any:
        nonlocal copies
        copies += 1
        return copy(*args)

    with tempfile.TemporaryFile("w+") as log, patch.object(paddle.Tensor, "copy_", counted_copy):
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        paddle.base.core.set_vlog_level({"api": 6})
        try:
            step()
        finally:
            paddle.base.core.set_vlog_level({"api": 0})
            os.dup2(stderr, 2)
        log.seek(0)
        names = [found[1].rstrip("_") for line in log if (found := _SELECTED.search(line))]
    if not names:
        raise SystemExit("Paddle logged no kernel. Run this with GLOG_vmodule=api=0.")
    return sum(name not in free for name in names) + copies


def results_for(checkout: Path, options: argparse.Namespace) -> list[dict[str, float]]:
    """By that checkout's own copy of this script, in a process of its own."""
    (script,) = checkout.glob("benchmarks/**/host_cost.py")
    modes = [mode for mode in options.modes if mode != EXPERTS or checkout == ROOT]
    words = [sys.executable, str(script), "--measure", "--modes", *modes, "--codecs"]
    words += [*options.codecs, "--config", json.dumps(options.config)]
    words += [] if options.spare == SPARE_GIB else [f"--spare={options.spare}"]
    environment = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    environment["GLOG_vmodule"] = "api=0"  # Without it, a log line that was once off stays off.
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"The run on {checkout} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(checkouts: list[Path], options: argparse.Namespace) -> list[list[dict[str, float]]]:
    """For each checkout and row, the fastest of several runs."""
    turns = [[results_for(one, options) for one in checkouts] for _ in range(options.rounds)]
    return [
        [min(rows, key=lambda row: row.get("ms", 0)) for rows in zip(*runs)] for runs in zip(*turns)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=[*MODES, EXPERTS], default=[*MODES, EXPERTS])
    parser.add_argument(
        "--codecs", nargs="+", choices=["kernels", "ops"], default=["kernels", "ops"]
    )
    parser.add_argument("--config", type=json.loads, default={}, help="qcomm's, as JSON")
    parser.add_argument(
        "--spare",
        type=float,
        default=SPARE_GIB,
        help="GiB that are free at the job's peak, with kernels",
    )
    parser.add_argument("--baseline", type=Path, help="another checkout, to measure as well")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = [
        (mode, codecs) for codecs in options.codecs for mode in options.modes if mode != EXPERTS
    ]
    if options.measure:
        settings = options.config, HOSTS, options.spare
        rows = [measure(mode, how == "kernels", *settings) for mode, how in cases]
        print(json.dumps([*rows, measure_experts()] if EXPERTS in options.modes else rows))
        return
    checkouts = [ROOT, *filter(None, [options.baseline])]
    title = "One step of 7B weights on 8 x 8"
    title += " (the baseline in brackets)" if options.baseline else ""
    table = Table("Mode", "Codecs as", "Calls", "Launches", "Waits", "Host ms", title=title)
    results = in_turns(checkouts, options)
    for case, *rows in zip(cases, *results):
        cells = []
        for key in ("calls", "launches", "waits", "ms"):
            ours, *baseline = (f"{row.get(key, 0):,.0f}" for row in rows)
            is_known = key != "ms" or key in rows[0]
            cells.append(" ".join([ours, *map("({})".format, baseline)]) if is_known else "")
        table.add_row(*case, *cells)
    Console(width=110).print(table)
    for row in results[0][len(cases) :]:
        counts = ", ".join(f"{row.get(key, 0):g} {key}" for key in ("calls", "launches", "waits"))
        print(
            f"An all-to-all of tokens to experts takes {counts}, and {row['ms'] * 1e3:.0f} µs more"
        )


if __name__ == "__main__":
    main()
