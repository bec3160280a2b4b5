"""The sync's extra memory on the test device: the job's peak with qcomm, less stock's.

Each job runs with 80 GiB, with some memory to spare, and with little more than stock needs.
Overlap is left out, since Paddle does not count a custom device's second stream in its peak.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))

MIB = 2**20
GRADIENTS_ONLY = {"overlap": False, "weights": "none"}
# The mode, the hosts of the four ranks, and the config.
JOBS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "data parallel": ("data parallel", "aaaa", GRADIENTS_ONLY),
    "data parallel, 2 x 2": ("data parallel", "aabb", GRADIENTS_ONLY),
    "split_param": ("split_param", "aaaa", GRADIENTS_ONLY),
    "split_param, 2 x 2": ("split_param", "aabb", GRADIENTS_ONLY),
    "stage 1, 3 + 1": ("stage 1", "aaab", GRADIENTS_ONLY),
    "stage 2": ("stage 2", "aaaa", GRADIENTS_ONLY),
    "stage 3": ("stage 3", "aaaa", GRADIENTS_ONLY),
    "split_param with weights": ("split_param", "aaaa", {}),
}
SLACK = 4 * MIB
"""What the tightest limit has beyond stock's peak, for the allocator's gaps."""


def measure(name: str, how: str, options: argparse.Namespace) -> dict[str, Any]:
    """On each rank. The figures are the largest of any rank, in MiB."""
    from harness.jobs.memory_jobs import on_hosts, train
    from harness.ranks import gather
    from paddle_qcomm.codecs import backends
    from paddle_qcomm.kernels.cpu import run_on_cpu

    mode, layout, config = JOBS[name]
    config = {**config, **options.config}
    # The device's memory is the host's, and the CPU's kernels take the same buffers as CUDA's.
    kernels = patch.object(backends, "kernels_for", lambda tensor: run_on_cpu)
    with on_hosts(layout), kernels if how == "kernels" else nullcontext():
        stock = train(mode, None, layers=options.layers).peak
        row: dict[str, Any] = {"job": name, "how": how}
        limits = {"plenty": None, "some": stock + options.spare * MIB, "none": stock + SLACK}
        for case in options.cases:
            ours = train(mode, config, [limits[case]], options.layers)
            row[case] = max(gather(ours.peak - stock)) / MIB
    return row


def on_a_rank(options: argparse.Namespace) -> None:
    import paddle.distributed as dist

    dist.init_parallel_env()
    for how in options.codecs:
        for name in options.jobs:
            if how == "kernels" or JOBS[name][2] == GRADIENTS_ONLY:
                print(f"ROW {json.dumps(measure(name, how, options))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--codecs", nargs="+", choices=["kernels", "ops"], default=["kernels", "ops"]
    )
    cases = ["plenty", "some", "none"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="memory to spare")
    parser.add_argument("--spare", type=float, default=64, help="the MiB of the case `some`")
    parser.add_argument("--layers", type=int, default=64, help="each has half a MiB of gradients")
    parser.add_argument("--config", type=json.loads, default={}, help="qcomm's, as JSON")
    options = parser.parse_args()
    if "PADDLE_TRAINER_ID" in os.environ:
        on_a_rank(options)
        return
    from harness.launcher import fleetrun

    with tempfile.TemporaryDirectory() as folder:
        command = [Path(__file__).resolve(), *sys.argv[1:]]
        code, logs = fleetrun(4, command, Path(folder), timeout=900, device_lacks="bool")
    rows = [json.loads(line[4:]) for line in logs[0].splitlines() if line.startswith("ROW ")]
    titles = {
        "plenty": "80 GiB",
        "some": f"{options.spare:g} MiB to spare",
        "none": f"{SLACK / MIB:g} MiB to spare",
    }
    table = Table("Job", "Codecs as", *(titles[case] for case in options.cases))
    table.title = f"Extra MiB on 4 ranks, for {options.layers / 2:g} MiB of gradients"
    for row in rows:
        table.add_row(row["job"], row["how"], *(f"{row[key]:.1f}" for key in options.cases))
    Console(width=110).print(table)
    if code:
        raise SystemExit("\n".join(log[-2500:] for log in logs))


if __name__ == "__main__":
    main()
