"""Time qcomm, Paddle and PyTorch's DDP hooks in turns, on real gradients. Needs PyTorch."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.links import Link, add_link_options, is_a_rank, report, results_of

Trial = Callable[[], tuple[float, np.ndarray]]
"""Averages the gradients once. Returns the time that took, and the flat result."""


def llama_gradients(rank: int) -> list[np.ndarray]:
    """32 MiB, after a few steps. PowerSGD would find nothing to keep in random numbers."""
    import paddle
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    paddle.seed(0)
    shape = {"hidden_size": 512, "intermediate_size": 1962, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **shape))
    optimizer = paddle.optimizer.AdamW(3e-4, parameters=model.parameters())
    text = np.frombuffer("".join(topics.values()).encode()[: 4000 * 65], np.uint8).reshape(-1, 65)
    for rows in [*np.arange(10).reshape(-1, 1) * 100, np.arange(rank + 1000, 4000, 375)]:
        batch = paddle.to_tensor(text[rows].astype(np.int64))
        optimizer.step()
        optimizer.clear_grad()
        model(input_ids=batch[:, :-1], labels=batch[:, 1:])[0].backward()
    return [weight.grad.numpy() for weight in model.parameters()]


def timed(work: Callable[[], object]) -> float:
    import paddle.distributed as dist

    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def paddle_trial(flat: np.ndarray, dtype: str, all_reduce: Any, **options: str) -> Trial:
    import paddle

    def trial() -> tuple[float, np.ndarray]:
        tensor = paddle.to_tensor(flat).astype(dtype)
        seconds = timed(lambda: all_reduce(tensor, **options))
        return seconds, tensor.astype("float32").numpy() / paddle.distributed.get_world_size()

    return trial


def torch_trial(gradients: list[np.ndarray], hook: Any, state: Any = None) -> Trial:
    """Only the hook is timed, on one bucket that holds all gradients."""
    import torch

    weights = torch.nn.ParameterList(torch.zeros(one.shape) for one in gradients)
    model, times = torch.nn.ModuleList([weights]), []
    factors = list(map(torch.from_numpy, gradients))
    model.forward = lambda: sum((one * by).sum() for one, by in zip(weights, factors))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1024)

    def timed_hook(state: Any, bucket: Any) -> Any:
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        times.append(timed(lambda: done.set_result(hook(state, bucket).wait())))
        return done

    timed_hook.__annotations__.clear()  # DDP compares them with classes, and these are strings.
    wrapped.register_comm_hook(state, timed_hook)

    def trial() -> tuple[float, np.ndarray]:
        times.clear()
        model.zero_grad()
        wrapped().backward()
        return sum(times), np.concatenate([one.grad.numpy().ravel() for one in weights])

    return trial


def measure(repeats: int) -> dict[str, tuple[float, float]]:
    import paddle.distributed as dist
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    import paddle_qcomm as qcomm

    rank, master = dist.get_rank(), os.environ["PADDLE_MASTER"].rpartition(":")[0]
    torch.distributed.init_process_group(
        "gloo", f"tcp://{master}:29500", rank=rank, world_size=dist.get_world_size()
    )
    gradients = llama_gradients(rank)
    flat = np.concatenate([one.ravel() for one in gradients])
    trials = {
        "Paddle fp32": paddle_trial(flat, "float32", dist.all_reduce),
        "Paddle bf16": paddle_trial(flat, "bfloat16", dist.all_reduce),
        "PyTorch fp16 hook": torch_trial(gradients, default_hooks.fp16_compress_hook),
        "PyTorch bf16 hook": torch_trial(gradients, default_hooks.bf16_compress_hook),
    }
    for kept in (4, 32):
        state = powerSGD_hook.PowerSGDState(None, kept, 2, use_error_feedback=False)
        trials[f"PowerSGD, rank {kept}"] = torch_trial(
            gradients, powerSGD_hook.powerSGD_hook, state
        )
    for codec in ("int8", "int4", "adaptive"):
        trials[f"qcomm {codec}"] = paddle_trial(flat, "float32", qcomm.all_reduce, codec=codec)
    exact = trials["Paddle fp32"]()[1]
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in trials}
    for _ in range(3 + repeats):
        for name, trial in trials.items():
            seconds, got = trial()
            runs[name].append((seconds, float(np.linalg.norm(got - exact) / np.linalg.norm(exact))))
    return {name: (median(one[0] for one in got[3:]), got[-1][1]) for name, got in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    add_link_options(parser)
    options = parser.parse_args()
    if is_a_rank():
        report(measure(options.repeats))
        return
    results = results_of(options.ranks, Link(options.rate, options.burst))
    title = f"32 MiB of gradients, {options.ranks} ranks at {options.rate}"
    table = Table("Sync", "Median ms", "Speed-up", "Error", title=title)
    for name, (seconds, error) in results.items():
        speed_up = results["Paddle fp32"][0] / seconds
        table.add_row(name, f"{seconds * 1e3:.1f}", f"{speed_up:.2f}x", f"{error:.2g}")
    Console().print(table)


if __name__ == "__main__":
    main()
