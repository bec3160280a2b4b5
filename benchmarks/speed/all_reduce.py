"""Time qcomm's all-reduce and Paddle's own, in turns, behind rate-limited links."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.links import Link, add_link_options, bytes_sent, is_a_rank, report, results_of


def measure(codecs: list[str], mib: int, dtype: str, repeats: int) -> dict[str, dict[str, float]]:
    import numpy as np
    import paddle
    import paddle.distributed as dist

    import paddle_qcomm as qcomm

    draws = np.random.default_rng(dist.get_rank()).standard_normal(mib << 18, np.float32)
    values = paddle.to_tensor(draws).astype(dtype)
    exact = values.astype("float32").clone()
    dist.all_reduce(exact)
    rivals = {"stock": dist.all_reduce}
    rivals.update({codec: partial(qcomm.all_reduce, codec=codec) for codec in codecs})
    times: dict[str, list[float]] = {name: [] for name in rivals}
    results = {}
    for _ in range(1 + repeats):
        for name, all_reduce in rivals.items():
            tensor = values.clone()
            dist.barrier()
            before, start = bytes_sent(), time.perf_counter()
            all_reduce(tensor)
            dist.barrier()  # The slowest rank counts.
            times[name].append(time.perf_counter() - start)
            results[name] = {
                "bytes": bytes_sent() - before,
                "error": float((tensor.astype("float32") - exact).norm() / exact.norm()),
            }
    for name, result in results.items():
        result["seconds"] = statistics.median(times[name][1:])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--codecs", nargs="+", default=["int8"])
    parser.add_argument("--mib", type=int, default=32, help="size of the tensor as fp32")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=15)
    add_link_options(parser)
    options = parser.parse_args()
    if is_a_rank():
        report(measure(options.codecs, options.mib, options.dtype, options.repeats))
        return
    title = f"All-reduce of {options.mib << 18:,} {options.dtype} values at {options.rate}"
    table = Table("Ranks", "Codec", "Median ms", "Speed-up", "Bytes / stock", "Error", title=title)
    for ranks in options.ranks:
        results = results_of(ranks, Link(options.rate, options.burst))
        stock = results["stock"]
        for name, result in results.items():
            table.add_row(
                str(ranks),
                name,
                f"{result['seconds'] * 1e3:.1f}",
                f"{stock['seconds'] / result['seconds']:.2f}x",
                f"{result['bytes'] / stock['bytes']:.3f}",
                f"{result['error']:.4f}",
            )
    Console().print(table)


if __name__ == "__main__":
    main()
