"""A cost model of the all-reduce: checked on this machine, and then used to predict for fleets."""

from __future__ import annotations

import argparse
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from all_reduce import measure
from links import Link, is_a_rank, report, results_of
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.formats import FP32, TILE, TILE_BYTES
from paddle_qcomm.kernels.tasks import Call, Task

PAYLOAD_SHARE = 1448 / 1514
"""Of an Ethernet frame, after its own header and those of IP and TCP."""
CHECKED_VALUES, PREDICTED_VALUES = 8 << 20, 10**9
ROUND_VALUES = 25 << 18
"""What one rank takes across in a round: the default bucket."""


@dataclass(frozen=True)
class Fleet:
    hosts: int
    ranks_per_host: int
    gbit: float
    """Of each host's link."""
    kernel_seconds: float
    """For one pass over one value."""
    hop_seconds: float
    copy_seconds: float = 0.0
    """What a rank's processor spends on each byte that it sends, where no NIC does that."""
    ranks_per_processor: float = 1.0
    inside_bytes_per_second: float = math.inf

    def wire_seconds(self, nbytes: float) -> float:
        return nbytes * 8 / (self.gbit * 1e9 * PAYLOAD_SHARE)

    def stock_seconds(self, values: int, value_bytes: int) -> float:
        """A ring, which is spared all latency since a CCL can switch to a tree."""
        sent = twice_around(values * value_bytes, self.hosts * self.ranks_per_host)
        work = sent * self.copy_seconds * self.ranks_per_processor
        return max(self.wire_seconds(sent), sent / self.inside_bytes_per_second, work)

    def seconds(self, values: int, codec: str) -> float:
        lanes = self.ranks_per_host
        sent = twice_around(values * TILE_BYTES[codec] / TILE, self.hosts)
        work = (3 * values * self.kernel_seconds + sent * self.copy_seconds) / lanes
        hops = math.ceil(values / lanes / ROUND_VALUES) * 2 * (self.hosts - 1)
        between = max(self.wire_seconds(sent), work * self.ranks_per_processor)
        # To fp32, summed, broadcast and stored. None of that overlaps with the link.
        inside = 2 * values * (self.kernel_seconds + 4 / self.inside_bytes_per_second)
        return between + hops * self.hop_seconds + inside * (lanes > 1)


def twice_around(nbytes: float, members: int) -> float:
    return 2 * nbytes * (members - 1) / members


def task_for(values: np.ndarray, payload: np.ndarray, out: int = 0) -> list[Task]:
    return [Task(values.ctypes.data, FP32, 1, len(values), 0, 4, payload.ctypes.data, out=out)]


def encoding_seconds() -> float:
    values, times = np.ones(CHECKED_VALUES, np.float32), []
    payload = np.zeros(values.nbytes, np.uint8)
    for _ in range(9):
        start = time.perf_counter()
        run_on_cpu(Call("encode", "int8"), task_for(values, payload))
        times.append(time.perf_counter() - start)
    return median(times) / len(values)


def check() -> Table:
    """The model's constants come from a kernel and from stock on an unlimited link."""
    unlimited = results_of(2, Link("1000gbit", "32mb"))["stock"]["seconds"]
    kernel, copy = encoding_seconds(), unlimited / (4 * CHECKED_VALUES)
    table = Table("Ranks", "Sync", "Model ms", "Measured ms", "Off by", title="Checked at 1 Gbit")
    for ranks in (2, 4, 8):
        here = Fleet(ranks, 1, 1, kernel, 0, copy, max(1, ranks / (os.cpu_count() or 1)))
        for name, result in results_of(ranks, Link()).items():
            model = (
                here.stock_seconds(CHECKED_VALUES, 4)
                if name == "stock"
                else here.seconds(CHECKED_VALUES, name)
            )
            times = [f"{one * 1e3:.0f}" for one in (model, result["seconds"])]
            table.add_row(str(ranks), name, *times, f"{model / result['seconds'] - 1:+.0%}")
    return table


def predicted_speed_up(ranks: int, gbit: float, codec: str, value_bytes: int) -> float:
    fleet = Fleet(ranks // 8, 8, gbit, 1 / 700e9, 10e-6, inside_bytes_per_second=150e9)
    stock = fleet.stock_seconds(PREDICTED_VALUES, value_bytes)
    return stock / fleet.seconds(PREDICTED_VALUES, codec)


def predict(plot: Path | None) -> Table:
    rates, sweep = (10, 25, 100, 200, 400), np.geomspace(10, 1000, 300)
    title = "Predicted speed-up, for 10^9 values and hosts of 8 GPUs"
    table = Table("Codec", "Stock", "Ranks", *map("{} Gbit".format, rates), "1x at", title=title)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (stock, size) in zip(figure.subplots(1, 2, sharey=True), [("fp32", 4), ("bf16", 2)]):
        for codec, style in [("int8", "-"), ("int4", ":")]:
            for number, ranks in enumerate((64, 256, 1024)):
                curve = np.array([predicted_speed_up(ranks, one, codec, size) for one in sweep])
                cells = [f"{predicted_speed_up(ranks, one, codec, size):.1f}x" for one in rates]
                table.add_row(codec, stock, str(ranks), *cells, f"{sweep[curve >= 1].max():.0f}")
                axes.semilogx(sweep, curve, style + f"C{number}", label=f"{codec}, {ranks} ranks")
        axes.axhline(1, color="gray", linestyle="--")
        axes.set(xlabel="Gbit for each host", ylabel=f"Speed-up over stock {stock}")
    axes.legend()
    figure.suptitle(title)
    if plot:
        figure.savefig(plot, dpi=90)
    return table


def simulated_error(codec: str, ranks: int, ranks_per_host: int) -> float:
    """By the real kernels, on independent Gaussian values, whose sum is the smallest."""
    values = np.random.default_rng(0).standard_normal((ranks, 1 << 16), np.float32)
    sums = values.reshape(-1, ranks_per_host, values.shape[1]).sum(axis=1)
    payloads = np.zeros((len(sums), values.shape[1] // TILE * TILE_BYTES[codec]), np.uint8)
    for one, payload in zip(sums, payloads):
        run_on_cpu(Call("encode", codec), task_for(one, payload))
    merged, got, exact = payloads[0].copy(), sums[0].copy(), values.sum(axis=0, dtype=float)
    merge = Call("merge", codec, False, len(sums), len(merged))
    run_on_cpu(merge, task_for(got, payloads, merged.ctypes.data))
    run_on_cpu(Call("decode", codec), task_for(got, merged))
    return float(np.linalg.norm(got - exact) / np.linalg.norm(exact))


def errors() -> Table:
    table = Table("Ranks", "Per host", "int8", "int4", title="Error of simulated ranks")
    for layout in [(4, 1), (256, 1), (256, 8)]:
        cells = [f"{simulated_error(codec, *layout):.4f}" for codec in ("int8", "int4")]
        table.add_row(*map(str, layout), *cells)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="also run 2, 4 and 8 ranks here")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if is_a_rank():
        report(measure(["int8"], CHECKED_VALUES >> 18, "float32", 5))
        return
    Console().print(predict(options.plot), errors(), *([check()] if options.check else []))


if __name__ == "__main__":
    main()
