"""Predicts the sharded step of a 7B model on GPU fleets, and simulates the error of many ranks."""

from __future__ import annotations

import argparse
import math
import sys
from functools import cache
from pathlib import Path

import numpy as np
from host_cost import RANKS_PER_HOST, measure
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.cost_model import BUFFER_VALUES, CodecCost, Fleet, compressed_sync, stock_sync
from paddle_qcomm.kernels.cpu import run_on_cpu
from paddle_qcomm.kernels.formats import FP32, TILE, TILE_BYTES
from paddle_qcomm.kernels.tasks import Call, Task

PARAMS, COMPUTE_SECONDS, LOSSLESS_BITS = 6.74e9, 1.0, 1.11
PAYLOAD_SHARE = 1448 / 1514
"""Of an Ethernet frame, after its own header and those of IP and TCP."""
INSIDE_BYTES_PER_SECOND, MEMORY_BYTES_PER_SECOND, VALUES_PER_SECOND = 150e9, 2e12, 350e9
"""NVLink's is assumed. The others are half of an H200's copy, and of its encode with int8."""


@cache
def buffer_seconds(hosts: int, codec: str) -> float:
    """The host's time for a buffer's gradients and weights, measured on this machine."""
    step = measure("split_param", True, {"codec": codec}, hosts)["ms"] / 1e3
    return step / math.ceil(PARAMS / BUFFER_VALUES)


def fleet_of(hosts: int, gbit: float, codec: str) -> Fleet:
    link, inside = 8 / (gbit * 1e9 * PAYLOAD_SHARE), 1 / INSIDE_BYTES_PER_SECOND
    # A ring crosses each host's link once. Our ranks all cross it, and so share it.
    return Fleet(
        hosts,
        RANKS_PER_HOST,
        reduce_scatter=max(link, inside),
        all_gather=max(link, inside),
        all_to_all=link * RANKS_PER_HOST,
        inside=inside,
        memory=1 / MEMORY_BYTES_PER_SECOND,
        gradient_buffer=buffer_seconds(hosts, codec),
        weight_buffer=0.0,
    )


def step_seconds(hosts: int, gbit: float, codec: str) -> tuple[float, float]:
    """Of stock and of qcomm."""
    fleet = fleet_of(hosts, gbit, codec)
    cost = CodecCost(8 * TILE_BYTES[codec] / TILE, 1 / VALUES_PER_SECOND)
    ours = compressed_sync(fleet, PARAMS, 4, cost, LOSSLESS_BITS)
    return COMPUTE_SECONDS + stock_sync(fleet, PARAMS, 4).seconds, COMPUTE_SECONDS + ours.seconds


def predict(plot: Path | None) -> Table:
    rates, sweep = (10, 25, 100, 200, 400, 800), np.geomspace(10, 3200, 300)
    title = f"Predicted step of 7B weights, of which {COMPUTE_SECONDS:g} s is computation"
    table = Table("Ranks", "Sync", *map("{} Gbit".format, rates), "1.1x at", "Host ms", title=title)
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, hosts in enumerate((2, 8, 32)):
        ranks = hosts * RANKS_PER_HOST
        stock = [f"{step_seconds(hosts, gbit, 'int8')[0]:.1f} s" for gbit in rates]
        table.add_row(str(ranks), "Stock", *stock)
        for codec, style in [("int8", "-"), ("int4", ":")]:
            curve = np.array([np.divide(*step_seconds(hosts, gbit, codec)) for gbit in sweep])
            cells = [f"{np.divide(*step_seconds(hosts, gbit, codec)):.2f}x" for gbit in rates]
            host = buffer_seconds(hosts, codec) * math.ceil(PARAMS / BUFFER_VALUES)
            limit = f"{sweep[curve >= 1.1].max():.0f}"
            table.add_row("", codec, *cells, limit, f"{host * 1e3:.0f}")
            axes.semilogx(sweep, curve, style + f"C{number}", label=f"{codec}, {ranks} ranks")
    axes.axhline(1, color="gray", linestyle="--")
    axes.set(xlabel="Gbit for each host", ylabel="Speed-up of the step", title=title)
    axes.legend()
    if plot:
        figure.savefig(plot, dpi=90)
    return table


def task_for(values: np.ndarray, payload: np.ndarray, out: int = 0) -> list[Task]:
    return [Task(values.ctypes.data, FP32, 1, len(values), 0, 4, payload.ctypes.data, out=out)]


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
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    Console(width=110).print(predict(options.plot), errors())


if __name__ == "__main__":
    main()
