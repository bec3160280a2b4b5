"""Counts what lossless weights cost as Paddle ops, and predicts their transfer on XPUs.

Nothing here runs on an XPU. The options are assumptions about one.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))

from harness.cost_model import BUFFER_VALUES, CodecCost, Fleet, compressed_sync, stock_sync
from harness.weight_ops import Work, passes, work_of
from paddle_qcomm.paddle_compat import tensors

PARAMS, RANKS_PER_HOST, PAYLOAD_SHARE = 6.74e9, 8, 1448 / 1514
BATCH_VALUES = 32 << 20
"""Where memory is plentiful."""
SLICES, COUNT = 4, 1 << 18


def buffer_launches(work: dict[str, Work], ranks: int) -> float:
    """For one of Paddle's buffers, in which each rank owns a shard."""
    batches, own_batches = BUFFER_VALUES / BATCH_VALUES, BUFFER_VALUES / ranks / BATCH_VALUES
    ops = batches * (work["checksum"].ops + work["decode"].ops)
    ops += math.ceil(own_batches) * (work["measure"].ops + work["encode"].ops)
    return ops + (work["decode"].copies * (ranks - 1) + work["encode"].copies) / SLICES


def seconds(
    work: dict[str, Work], hosts: int, gbit: float, options: argparse.Namespace
) -> tuple[float, float]:
    """Of stock's transfer and of ours."""
    link, memory = 8 / (gbit * 1e9 * PAYLOAD_SHARE), 1e-9 / options.memory
    host = buffer_launches(work, hosts * RANKS_PER_HOST) * options.launch * 1e-6
    fleet = Fleet(hosts, RANKS_PER_HOST, link, link, link, 0.0, memory, 0.0, host, False)
    ours = compressed_sync(fleet, PARAMS, 4, CodecCost(8, 0.0), options.bits)
    return stock_sync(fleet, PARAMS, 4).weights, ours.weights + ours.host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=float, default=1000, help="GB/s that an op moves")
    parser.add_argument("--launch", type=float, default=20, help="microseconds for an op or copy")
    parser.add_argument("--bits", type=float, default=2.5, help="that a weight takes")
    options = parser.parse_args()
    with tensors.plain_ops():
        work = {name: work_of(one) for name, one in passes(SLICES, COUNT).items()}
    counts = Table("Pass", "Ops for a batch", "Copies for a slice", "Bytes for a bf16 weight")
    for name, (ops, copies, nbytes) in work.items():
        counts.add_row(name, str(ops), str(copies // SLICES), f"{nbytes / SLICES / COUNT:.0f}")
    rates = 10, 25, 50, 100, 200
    title = "Predicted seconds for 7B weights, with stock's in brackets"
    times = Table("Ranks", "Launches", *map("{} Gbit".format, rates), title=title)
    for hosts in (2, 8, 32):
        ranks = hosts * RANKS_PER_HOST
        launches = buffer_launches(work, ranks) * math.ceil(PARAMS / BUFFER_VALUES)
        cells = ["{1:.2f} ({0:.2f})".format(*seconds(work, hosts, one, options)) for one in rates]
        times.add_row(str(ranks), f"{launches:,.0f}", *cells)
    Console(width=110).print(counts, times)


if __name__ == "__main__":
    main()
