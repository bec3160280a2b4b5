"""How much of the sync hides behind a backward pass that takes as long as the sync."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.links import Link, add_link_options, is_a_rank, report, results_of

WIDTH, LAYERS = 1024, 24


def measure(recomputes: bool, repeats: int) -> dict[str, float]:
    import paddle
    import paddle.distributed as dist
    from paddle.distributed.fleet.utils import recompute

    import paddle_qcomm as qcomm

    def contender(overlap: bool | None) -> tuple[Any, Any]:
        model = paddle.nn.LayerList(paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        return model, None if overlap is None else qcomm.GradSync(model, {"overlap": overlap})

    def seconds(model: Any, sync: Any, load: int) -> float:
        values = paddle.randn([load, WIDTH])
        values.stop_gradient = False
        for layer in model:
            values = (
                recompute(layer, values, preserve_rng_state=False) if recomputes else layer(values)
            )
        model.clear_gradients()
        dist.barrier()
        start = time.perf_counter()
        values.sum().backward()
        if sync:
            sync.wait()
        dist.barrier()
        return time.perf_counter() - start

    def medians(load: int, repeats: int) -> dict[str, float]:
        runs = [[seconds(*one, load) for one in contenders.values()] for _ in range(1 + repeats)]
        return dict(zip(contenders, map(median, zip(*runs[1:]))))

    contenders = {"alone": contender(None), "after": contender(False), "during": contender(True)}
    load = 64
    for _ in range(3):  # Until the backward pass is as long as the sync.
        times = medians(load, 2)
        wanted = paddle.to_tensor([max(1, round(load * (times["after"] / times["alone"] - 1)))])
        dist.broadcast(wanted, 0)
        load = int(wanted)
    return medians(load, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    add_link_options(parser)
    options = parser.parse_args()
    if is_a_rank():
        report([measure(recomputes, options.repeats) for recomputes in (False, True)])
        return
    columns = "Recompute", "Backward ms", "Sync ms", "Both, overlapped", "Sync hidden"
    table = Table(*columns, title=f"int8 on 2 ranks at {options.rate}")
    for recomputes, times in zip(("no", "yes"), results_of(2, Link(options.rate, options.burst))):
        sync, hidden = times["after"] - times["alone"], times["after"] - times["during"]
        cells = [f"{one * 1e3:.0f}" for one in (times["alone"], sync, times["during"])]
        table.add_row(recomputes, *cells, f"{hidden / sync:.0%}")
    Console().print(table)


if __name__ == "__main__":
    main()
