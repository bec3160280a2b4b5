"""Stock jobs that know nothing of qcomm, each a process's only one: `whole_jobs.py NAME RECORDS`.

Each rank appends a line to `RECORDS.<rank>` after each step, and at the end its weights' digest.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
import psutil
from paddle import Tensor, nn

sys.path.append(str(Path(__file__).parents[2]))
from harness.all_to_all import give_gloo_an_all_to_all
from harness.jobs.exchanges import Experts
from harness.ranks import ON_DEVICE, RANK, digest, draws, trace

SHARDED = {"sharding": "stage1", "sharding_parallel_config": "split_param"}
TRAINER_JOBS: dict[str, dict[str, Any]] = {
    "split_param": SHARDED,
    "stage-2": {"sharding": "stage2"},
    "stage-3": {"sharding": "stage3"},
    "offload": {"sharding": "stage3 offload"},
    "pipeline": {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2},
    "tensor": {"tensor_parallel_degree": 2},
}
Loop = Iterator[list[Tensor]]
"""Yields the weights after each step."""


def mlp(width: int, outputs: int) -> nn.Layer:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def decay_groups(model: nn.Layer) -> list[dict[str, Any]]:
    vectors, matrices = ([one for one in model.parameters() if one.ndim == n] for n in (1, 2))
    return [{"params": vectors, "weight_decay": 0.0}, {"params": matrices}]


def batches(rows: int, width: int) -> Iterator[Tensor]:
    pool = [paddle.to_tensor(draws(RANK, (rows, width), seed)) for seed in range(16)]
    while True:
        yield from pool


def step(optimizer: Any, loss: Tensor, before_update: Callable[[], object] = lambda: None) -> None:
    optimizer.clear_grad(set_to_zero=False)
    loss.backward()
    before_update()
    optimizer.step()


def data_parallel(width: int, by_hand: bool = False) -> Loop:
    model = mlp(width, width) if by_hand else paddle.DataParallel(mlp(width, width))
    weights = model.parameters()
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=decay_groups(model))

    def sum_gradients() -> None:
        for weight in weights if by_hand else ():
            dist.all_reduce(weight.grad)

    for batch in batches(64, width):
        step(optimizer, (model(batch) - batch).square().mean(), sum_gradients)
        yield weights


def gan(width: int) -> Loop:
    maker, judge = (paddle.DataParallel(mlp(width, outputs)) for outputs in (width, 1))
    makers, judges = (
        paddle.optimizer.Adam(1e-4, parameters=one.parameters()) for one in (maker, judge)
    )
    for batch in batches(64, width):
        made = maker(paddle.randn(batch.shape))
        scores = judge(paddle.concat([made.detach(), batch]))
        step(judges, (scores[:64].square() + (scores[64:] - 1).square()).mean())
        with judge.no_sync():
            verdict = judge(made)
        step(makers, (verdict - 1).square().mean())
        yield [*maker.parameters(), *judge.parameters()]


def scaled(width: int) -> Loop:
    """The loss scaler's first four steps overflow."""
    model, scaler = paddle.DataParallel(mlp(width, width)), paddle.amp.GradScaler()
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=decay_groups(model))
    for number, batch in enumerate(batches(64, width)):
        optimizer.clear_grad()
        loss = (model(batch) - batch).square().mean() * (1e38 if number < 4 else 1)
        with paddle.amp.auto_cast(dtype="float16"):  # A scaler turns itself off without it.
            loss = scaler.scale(loss * loss)
        loss.backward()
        scaler.step(optimizer)
        scaler.update()
        yield model.parameters()


def sparse(width: int) -> Loop:
    table = nn.Embedding(100 * width, width, sparse=True)
    model = paddle.DataParallel(nn.Sequential(table, mlp(width, width)))
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    while True:
        step(optimizer, model(paddle.arange(64) + 64 * RANK).square().mean())
        yield model.parameters()


def experts(width: int) -> Loop:
    """An expert on each rank, which gets its tokens by an uneven all-to-all."""
    group = dist.get_group(0)
    if not ON_DEVICE:
        give_gloo_an_all_to_all()
    layers = nn.Linear(width, width), Experts(width, group, top=2), nn.Linear(width, 1)
    model = paddle.DataParallel(nn.Sequential(*layers))
    optimizer = paddle.optimizer.Adam(1e-4, parameters=model.parameters())
    for batch in batches(512, width):
        step(optimizer, model(batch).square().mean())
        yield model.parameters()


LOOPS: dict[str, Callable[[int], Loop]] = {
    "data-parallel": data_parallel,
    "by-hand": partial(data_parallel, by_hand=True),
    "gan": gan,
    "scaled": scaled,
    "sparse": sparse,
    "experts": experts,
}


def train(name: str, steps: int, after_step: Callable[[], None]) -> list[Tensor]:
    from paddlenlp.trainer import TrainerCallback

    from harness.jobs import fleets, training

    class AfterStep(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            after_step()

    options = {**TRAINER_JOBS[name], **(fleets.MASTER_GRADIENTS if name == "split_param" else {})}
    fleets.init_fleet(**options)
    model = {"pipeline": fleets.stages, "tensor": fleets.halves}.get(name, training.llama)
    trainer = training.build("stock", make_model=model, max_steps=steps, **options)
    trainer.remove_callback(trainer.watch)
    trainer.add_callback(AfterStep())
    return list(training.finish(trainer).model.parameters())


def bytes_so_far() -> int:
    """By the test device's trace, or else by the counter of this host's interface."""
    if ON_DEVICE:
        return sum(size for _, dtype, size in trace() if dtype != "-")
    return psutil.net_io_counters(pernic=True)[os.environ["GLOO_SOCKET_IFNAME"]].bytes_sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*LOOPS, *TRAINER_JOBS])
    parser.add_argument("records")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--slow-rank", type=int, help="one that sleeps 100 ms in each step")
    options = parser.parse_args()

    def record(**facts: object) -> None:
        with open(f"{options.records}.{RANK}", "a") as file:
            print(json.dumps(facts), file=file)

    def after_step() -> None:
        record(clock=time.perf_counter(), bytes=bytes_so_far())
        if options.slow_rank == RANK:
            time.sleep(0.1)

    weights: list[Tensor] = []
    if options.name in TRAINER_JOBS:
        weights = train(options.name, options.steps, after_step)
    else:
        dist.init_parallel_env()
        paddle.seed(0)
        for _, weights in zip(range(options.steps), LOOPS[options.name](options.width)):  # noqa: B007
            after_step()
    record(weights=digest(*(weight for weight in weights if weight._is_initialized())))


if __name__ == "__main__":
    main()
