"""Held-out loss from scratch, with each arm at its own learning rate. Run it under fleetrun."""

from __future__ import annotations

import argparse
import json
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from rich.console import Console
from rich.table import Table
from tiny_gpt import CONTEXT, VOCABULARY, TinyGPT

import paddle_qcomm as qcomm

sys.path.append(str(Path(__file__).parents[2]))
from harness.blas import let_mkl_use_avx2

STOCK, ALONE = "stock", "alone"
TUNED_ARMS = [
    [STOCK, "0.005"],
    [ALONE, "0.0035"],
    ['{"diloco": true}', "0.005"],
    ['{"diloco": {"local_steps": 100, "outer_lr": 0.7, "outer_momentum": 0.9}}', "0.005"],
    ['{"warmup_steps": 240, "diloco": {"fragments": 5, "delay": 1}}', "0.005"],
]
HELD_OUT_WINDOWS, RISING_SHARE = 2048, 0.1


class Arm(NamedTuple):
    sync: str
    """`stock`, `alone`, or any config."""
    rate: float


class Result(NamedTuple):
    loss: float
    ratio: float
    """Stock's bytes divided by those sent, or 0 without qcomm."""


def windows_of_text() -> np.ndarray:
    """Of the source of Python's library, in a fixed random order."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b" ".join(word for module in modules for word in module.read_bytes().split())
    ids = np.minimum(np.frombuffer(text, np.uint8), VOCABULARY - 1).astype(np.int64)
    windows = ids[: len(ids) - len(ids) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return np.random.default_rng(0).permutation(windows)


def loss_of(model: paddle.nn.Layer, windows: np.ndarray) -> paddle.Tensor:
    logits = model(paddle.to_tensor(windows[:, :-1]))
    return paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(windows[:, 1:]))


def train(model: TinyGPT, arm: Arm, batches: np.ndarray, held_out: np.ndarray) -> Result:
    """Both arrays are this rank's. With `alone`, each rank trains a model of its own."""
    steps = len(batches)

    def share_of_rate(step: int) -> float:
        return min((step + 1) / RISING_SHARE, (steps - step) / (1 - RISING_SHARE)) / steps

    schedule = paddle.optimizer.lr.LambdaDecay(arm.rate, share_of_rate)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(
        schedule, beta2=0.95, weight_decay=0.1, parameters=model.parameters(), grad_clip=clip
    )
    network = paddle.DataParallel(model) if arm.sync == STOCK else model
    has_qcomm = arm.sync not in (STOCK, ALONE)
    sync = qcomm.GradSync(model, arm.sync, optimizer=optimizer) if has_qcomm else None
    for batch in batches:
        loss_of(network, batch).backward()
        if sync:
            sync.wait()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        if sync:
            sync.step()
    if sync:
        sync.finish()
        sync.close()
    with paddle.no_grad():
        dist.all_reduce(total := loss_of(model, held_out))
    return Result(float(total) / dist.get_world_size(), sync.stats.ratio if sync else 0)


def show(results: dict[Arm, list[Result]]) -> None:
    """Against the best arm with `stock`, and the best with `alone`."""
    means = {arm: np.mean([run.loss for run in runs]) for arm, runs in results.items()}
    stock, alone = (
        min((loss for arm, loss in means.items() if arm.sync == name), default=0)
        for name in (STOCK, ALONE)
    )
    table = Table("Sync", "Rate", "Loss", "Against stock", "Gap closed", "Bytes", "By seed")
    for arm, runs in results.items():
        loss, ratio = means[arm], runs[0].ratio
        table.add_row(
            arm.sync,
            *(f"{arm.rate:g}", f"{loss:.4f}"),
            f"{loss / stock - 1:+.2%}" if stock else "",
            f"{(alone - loss) / (alone - stock):.0%}" if stock and alone else "",
            f"1/{ratio:.0f}" if ratio else "",
            " ".join(f"{run.loss:.4f}" for run in runs),
        )
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--arm",
        nargs="+",
        action="append",
        metavar=("SYNC", "RATE"),
        help="stock, alone or a config, and the learning rates to try. It can be repeated.",
    )
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--batch", type=int, default=8, help=f"a rank's windows of {CONTEXT} bytes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    arms = [Arm(sync, float(rate)) for sync, *rates in options.arm or TUNED_ARMS for rate in rates]
    let_mkl_use_avx2()
    paddle.set_flags({"FLAGS_use_stride_kernel": False})  # Its copies take half of a step on a CPU.
    dist.init_parallel_env()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    held_out, samples = np.split(windows_of_text(), [HELD_OUT_WINDOWS])
    results: dict[Arm, list[Result]] = {arm: [] for arm in arms}
    for seed in options.seeds:
        order = np.random.default_rng(seed).permutation(len(samples))
        batches = samples[np.resize(order, (options.steps, ranks, options.batch))[:, rank]]
        for arm, runs in results.items():
            paddle.seed(seed)
            runs.append(train(TinyGPT(options.width), arm, batches, held_out[rank::ranks]))
            if rank == 0:
                print(json.dumps({**arm._asdict(), "seed": seed, **runs[-1]._asdict()}), flush=True)
    if rank == 0:
        show(results)


if __name__ == "__main__":
    main()
