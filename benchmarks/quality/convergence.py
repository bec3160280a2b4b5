"""Held-out loss on real text, for stock data parallel and each config. Run it under fleetrun."""

from __future__ import annotations

import argparse
import gc
import json
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from paddlenlp.transformers import GPTForCausalLM, GPTTokenizer, LlamaConfig, LlamaForCausalLM
from rich.console import Console
from rich.table import Table

import paddle_qcomm as qcomm

sys.path.append(str(Path(__file__).parents[2]))
from harness.blas import let_mkl_use_avx2

TOKENS, EVALUATIONS = 64, 5
STOCK, ALONE = "stock", "alone"
Curves = dict[str, list[list[float]]]
"""By config, then by seed: the held-out loss at each evaluation."""


class Task(NamedTuple):
    make_model: Callable[[], paddle.nn.Layer]
    ids: list[int]
    learning_rate: float
    held_out_per_rank: int


def language_reference() -> str:
    """Each paragraph once, since its topics repeat each other and would leak into the test."""
    paragraphs = (" ".join(one.split()) for text in topics.values() for one in text.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def new_llama() -> Task:
    shape = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, **shape)
    return Task(lambda: LlamaForCausalLM(config), list(language_reference().encode()), 2e-3, 64)


def narrow_llama() -> Task:
    """Cheap enough for thousands of steps, on a text so long that no part is read twice."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b" ".join(word for module in modules for word in module.read_bytes().split())
    shape = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2}
    fused = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, **shape, **fused)
    return Task(lambda: LlamaForCausalLM(config), list(text), 2e-3, 256)


def distilgpt2() -> Task:
    files = ["*.json", "*.txt", "*.safetensors"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    ids = GPTTokenizer.from_pretrained(folder)(language_reference())["input_ids"]
    return Task(
        lambda: GPTForCausalLM.from_pretrained(folder, convert_from_torch=True), ids, 1e-4, 12
    )


def top_of_distilgpt2() -> Task:
    """Cheap enough for hundreds of steps: two blocks train, and only the text's tokens exist."""
    whole = distilgpt2()
    known, ids = np.unique(whole.ids, return_inverse=True)
    source = whole.make_model()
    config, weights = source.config, source.state_dict()
    for name, weight in weights.items():
        weights[name] = weight.numpy()[known if len(weight) == config.vocab_size else ...]
    config.vocab_size = len(known)

    def make_model() -> paddle.nn.Layer:
        model = GPTForCausalLM(config)
        model.set_state_dict(weights)
        for name, weight in model.named_parameters():
            weight.stop_gradient = not re.search(r"layers\.[45]\.", name)
        return model

    return Task(make_model, ids.tolist(), 2e-4, 16)


TASKS = {
    "new-llama": new_llama,
    "narrow-llama": narrow_llama,
    "distilgpt2": distilgpt2,
    "top-of-distilgpt2": top_of_distilgpt2,
}


def loss_of(model: paddle.nn.Layer, windows: np.ndarray) -> paddle.Tensor:
    batch = paddle.to_tensor(windows)
    logits = model(input_ids=batch[:, :-1])
    logits = logits[0] if isinstance(logits, tuple) else logits
    return paddle.nn.functional.cross_entropy(logits, batch[:, 1:])


@paddle.no_grad()
def held_out_loss(model: paddle.nn.Layer, windows: np.ndarray) -> float:
    model.eval()
    mine = np.array_split(windows, dist.get_world_size())[dist.get_rank()]
    total = sum(loss_of(model, mine[at : at + 4]) * 4 for at in range(0, len(mine), 4))
    dist.all_reduce(total)
    model.train()
    return float(total) / len(windows)


def train(
    model: paddle.nn.Layer, config: str, batches: np.ndarray, held_out: np.ndarray, rate: float
) -> list[float]:
    """`batches` is indexed by step and rank. With `alone`, the other ranks only evaluate."""
    steps, rank = len(batches), dist.get_rank()
    schedule = paddle.optimizer.lr.LambdaDecay(
        rate, lambda step: min(10 * (step + 1) / steps, 1 - 0.9 * step / steps)
    )
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)
    sync = None if config in (STOCK, ALONE) else qcomm.GradSync(model, config, optimizer=optimizer)
    network = paddle.DataParallel(model) if config == STOCK else model
    model.train()
    curve = []
    for step, batch in enumerate(batches[:, rank], 1):
        if config != ALONE or rank == 0:
            loss_of(network, batch).backward()
        if sync:
            sync.wait()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        if sync:
            sync.step()
        if config == ALONE and step % 50 == 0:
            dist.barrier()  # Gloo gives up on ranks that wait for 30 seconds.
        if sync and step == steps:
            sync.finish()
        if step % (steps // EVALUATIONS) == 0:
            for weight in model.parameters() if config == ALONE else []:
                dist.broadcast(weight, 0)
            curve.append(held_out_loss(model, held_out))
    if sync:
        sync.close()
    return curve


def show(curves: Curves, title: str) -> None:
    table = Table("Sync", "Mean", "Against stock", "By seed", title=title)
    stock = np.mean(curves[STOCK], axis=0)[-1]
    for config, by_seed in curves.items():
        last = np.array(by_seed)[:, -1]
        seeds = " ".join(f"{one:.4f}" for one in last)
        table.add_row(config, f"{last.mean():.4f}", f"{last.mean() / stock - 1:+.3%}", seeds)
    Console().print(table)


def plot(curves: Curves, steps: int, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    at = np.arange(1, EVALUATIONS + 1) * (steps // EVALUATIONS)
    for config, by_seed in curves.items():
        gaps = 100 * (np.array(by_seed) / curves[STOCK] - 1)
        absolute.plot(at, np.mean(by_seed, axis=0), marker=".", label=Path(config).stem)
        relative.plot(at, gaps.mean(axis=0), marker=".")
        relative.fill_between(at, gaps.min(axis=0), gaps.max(axis=0), alpha=0.15)
    absolute.set(xlabel="Step", ylabel="Held-out loss")
    relative.set(xlabel="Step", ylabel="% above stock, with the seeds' range")
    absolute.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=["int8", "int4", "adaptive"])
    parser.add_argument("--task", choices=TASKS, default="new-llama")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=2, help="samples for each rank")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    let_mkl_use_avx2()
    dist.init_parallel_env()
    ranks, (make_model, ids, rate, held_out_per_rank) = dist.get_world_size(), TASKS[options.task]()
    windows = np.array(ids[: len(ids) // (TOKENS + 1) * (TOKENS + 1)]).reshape(-1, TOKENS + 1)
    np.random.default_rng(0).shuffle(windows)
    held_out, samples = np.split(windows, [ranks * held_out_per_rank])
    shape = options.steps, ranks, options.batch
    curves: Curves = {config: [] for config in [STOCK, *options.configs]}
    for seed in range(options.seeds):
        order = np.resize(np.random.default_rng(seed).permutation(len(samples)), shape)
        for config, by_seed in curves.items():
            gc.collect()  # The last model, which a large one has no room beside.
            paddle.seed(seed)
            by_seed.append(train(make_model(), config, samples[order], held_out, rate))
            if dist.get_rank() == 0:
                print(
                    json.dumps({"config": config, "seed": seed, "losses": by_seed[-1]}), flush=True
                )
    if dist.get_rank() == 0:
        title = f"{options.task} on {ranks} ranks"
        show(curves, title)
        if options.plot:
            plot(curves, options.steps, title, options.plot)


if __name__ == "__main__":
    main()
