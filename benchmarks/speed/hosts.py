"""The bytes that leave a host of several ranks, against what a ring of bf16 would send."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.links import Link, add_link_options, bytes_sent, is_a_rank, report, results_of

VALUES = 8 << 20


def measure() -> list[tuple[str, bool, float, float]]:
    import paddle
    import paddle.distributed as dist

    import paddle_qcomm as qcomm

    ranks, results = dist.get_world_size(), []
    whole, shard = paddle.randn([VALUES]), paddle.zeros([VALUES // ranks])
    one_pass_of_a_ring = 2 * VALUES * (ranks - 1) / ranks
    for collective, tensors, passes in [
        (qcomm.all_reduce, [whole], 2),
        (qcomm.reduce_scatter, [shard, whole], 1),
    ]:
        for hierarchy in (True, False):
            runs = []
            for _ in range(9):
                dist.barrier()
                before, start = bytes_sent(), time.perf_counter()
                dist.barrier()
                collective(*tensors, codec={"hierarchy": hierarchy})  # type: ignore[operator]
                dist.barrier()
                runs.append((bytes_sent() - before, time.perf_counter() - start))
            sent, seconds = map(min, zip(*runs))
            share = sent / (passes * one_pass_of_a_ring)
            results.append((collective.__name__, hierarchy, share, seconds))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, nargs="+", default=[2, 4])
    add_link_options(parser)
    options = parser.parse_args()
    if is_a_rank():
        report(measure())
        return
    columns = "Ranks per host", "Collective", "Hierarchy", "Bytes / bf16 ring", "Best ms"
    table = Table(*columns, title=f"int8 on {options.hosts} hosts at {options.rate}")
    for each in options.ranks_per_host:
        results = results_of(options.hosts, Link(options.rate, options.burst), each)
        for name, hierarchy, share, seconds in results:
            table.add_row(str(each), name, str(hierarchy), f"{share:.3f}", f"{seconds * 1e3:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
