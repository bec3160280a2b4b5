"""Times the experts' all-to-all behind rate-limited links, as it is and with `activations`.

Gloo has no all-to-all, so both go through one on a plain socket, which fills the link.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.links import Link, add_link_options, is_a_rank, report, results_of

WIDTH, COMPUTED_ROWS = 2048, 16


def measure(dtype: str, tokens: int, repeats: int) -> dict[str, Any]:
    import paddle
    import paddle.distributed as dist

    import paddle_qcomm as qcomm
    from harness.jobs.exchanges import TokensToExperts
    from paddle_qcomm.comm.flags import largest
    from paddle_qcomm.comm.transport import Transport

    group, halves = dist.get_group(0), [tokens // 2] * 2
    values, rows = paddle.randn([tokens, WIDTH]).astype(dtype), paddle.randn([COMPUTED_ROWS, 512])

    class Experts(paddle.nn.Linear):
        def forward(self, products: int) -> None:
            TokensToExperts.apply(values, halves, halves, group)
            for _ in range(products):
                super().forward(rows)

    def seconds_of(work: Callable[[], object], is_on: bool) -> float:
        model.train() if is_on else model.eval()
        dist.barrier()
        start = time.perf_counter()
        work()
        return largest([round(1e6 * (time.perf_counter() - start))], Transport.of())[0] / 1e6

    def in_turns(products: int) -> list[float]:
        pairs = [
            [seconds_of(lambda: model(products), on) for on in (False, True)]
            for _ in range(1 + repeats)
        ]
        return [median(times) for times in zip(*pairs[1:])]

    model = Experts(512, 512)
    with closing(qcomm.GradSync(model, {"codec": "none", "activations": "int8"})) as sync:
        model(0)
        sync._strategy.channel.end_step()  # The first step measures its error.
        exchange = in_turns(0)
        one = (
            median(
                seconds_of(
                    lambda: [paddle.nn.Linear.forward(model, rows) for _ in range(50)], False
                )
                for _ in range(5)
            )
            / 50
        )
        step = in_turns(round(exchange[0] / 3 / one))
    return {"exchange": exchange, "step": step, "bits": 4 * tokens * WIDTH * values.element_size()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help=f"of width {WIDTH}, on each rank")
    parser.add_argument("--repeats", type=int, default=15)
    add_link_options(parser)
    options, dtypes = parser.parse_args(), ["bfloat16", "float32"]
    if is_a_rank():
        from harness.all_to_all import give_gloo_an_all_to_all

        give_gloo_an_all_to_all()
        report([measure(dtype, options.tokens, options.repeats) for dtype in dtypes])
        return
    table = Table(
        "Tokens", "Stock ms", "Its Gbit/s", "Speed-up", "Exchange in a step", "The step's speed-up"
    )
    for dtype, row in zip(dtypes, results_of(2, Link(options.rate, options.burst))):
        (stock, ours), (stock_step, our_step) = row["exchange"], row["step"]
        table.add_row(
            *(dtype, f"{stock * 1e3:.1f}", f"{row['bits'] / stock / 1e9:.2f}"),
            *(f"{stock / ours:.2f}x", f"{stock / stock_step:.0%}", f"{stock_step / our_step:.2f}x"),
        )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
