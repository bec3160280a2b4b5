"""Speed of the codecs as Paddle ops on one CPU core, against another checkout in the same run."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.blas import let_mkl_use_avx2

PASSES = "encode", "decode"


def measure(codecs: list[str], mib: int) -> dict[str, float]:
    """The processor's seconds for each pass, with the package that this process finds."""
    import numpy as np
    import paddle

    import paddle_qcomm as qcomm

    paddle.set_device("cpu")
    values, seconds = (
        paddle.to_tensor(np.random.default_rng(0).standard_normal(mib << 18, "f4")),
        {},
    )
    for name in codecs:
        codec = qcomm.get_codec(name)
        encode = partial(codec.encode_portable, values)
        decode = partial(codec.decode_portable, encode(), len(values))
        for kind, work in zip(PASSES, (encode, decode)):
            times = []
            for _ in range(7):
                start = time.process_time()
                work()
                times.append(time.process_time() - start)
            seconds[f"{name} {kind}"] = median(times)
    return seconds


def measure_in(checkout: Path, options: argparse.Namespace) -> dict[str, float]:
    command = [sys.executable, __file__, "--worker", "--mib", str(options.mib)]
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, "--codecs", *options.codecs], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{checkout} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4"])
    parser.add_argument("--mib", type=int, default=4, help="of fp32")
    parser.add_argument("--rounds", type=int, default=5, help="in which the checkouts take turns")
    parser.add_argument("--stock-blas", action="store_true", help="leave MKL at SSE on AMD")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(json.dumps(measure(options.codecs, options.mib)))
    if options.baseline and not (options.baseline / "paddle_qcomm").is_dir():
        parser.error(f"{options.baseline} has no paddle_qcomm folder")
    if not options.stock_blas:
        let_mkl_use_avx2()
    checkouts = [Path(__file__).parents[2], *filter(None, [options.baseline])]
    rounds = [[measure_in(one, options) for one in checkouts] for _ in range(options.rounds)]
    columns = ["Pass", "This checkout", *(["Baseline", "Speed-up"] if options.baseline else [])]
    table = Table(*columns, title=f"ms for {options.mib} MiB of fp32")
    for key in rounds[0][0]:
        times = [median(one[key] for one in of_checkout) for of_checkout in zip(*rounds)]
        ratio = [f"{baseline / times[0]:.1f}x" for baseline in times[1:]]
        table.add_row(key, *(f"{seconds * 1e3:.1f}" for seconds in times), *ratio)
    Console().print(table)


if __name__ == "__main__":
    main()
