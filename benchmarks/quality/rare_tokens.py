"""Held-out loss on rare tokens, with GPT-2's vocabulary, an untied output head and AdamW."""

from __future__ import annotations

import argparse
import sys
from pydoc_data.topics import topics

import numpy as np
import paddle
import paddle.distributed as dist
from huggingface_hub import snapshot_download
from paddlenlp.transformers import GPTTokenizer, LlamaConfig, LlamaForCausalLM
from rich.console import Console
from rich.table import Table

import paddle_qcomm as qcomm

TOKENS, BATCH, HELD_OUT = 64, 2, 160
GROUPS = {"Unseen": (0, 0), "Seen 1 to 5 times": (1, 5), "Seen more often": (6, sys.maxsize)}


def train(codec: str, samples: np.ndarray, vocabulary: int, seed: int) -> paddle.nn.Layer:
    paddle.seed(seed)
    shape = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **shape))
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    sync = None if codec == "stock" else qcomm.GradSync(model, codec)
    network = model if sync else paddle.DataParallel(model)
    for batch in samples.reshape(-1, dist.get_world_size(), BATCH, TOKENS + 1):
        mine = paddle.to_tensor(batch[dist.get_rank()])
        network(input_ids=mine[:, :-1], labels=mine[:, 1:])[0].backward()
        if sync:
            sync.wait()
        optimizer.step()
        optimizer.clear_grad()
    return model


@paddle.no_grad()
def token_losses(model: paddle.nn.Layer, samples: np.ndarray) -> np.ndarray:
    losses = []
    for batch in map(paddle.to_tensor, np.split(samples, len(samples) // 4)):
        logits = model(input_ids=batch[:, :-1])[0]
        losses.append(paddle.nn.functional.cross_entropy(logits, batch[:, 1:], reduction="none"))
    return paddle.concat(losses).numpy().ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Run it under fleetrun.")
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4", "adaptive"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    dist.init_parallel_env()
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt"])
    tokenizer = GPTTokenizer.from_pretrained(folder)
    ids = tokenizer(" ".join(" ".join(topics.values()).split()))["input_ids"]
    windows = np.array(ids[: len(ids) // (TOKENS + 1) * (TOKENS + 1)]).reshape(-1, TOKENS + 1)
    np.random.default_rng(0).shuffle(windows)
    count = options.steps * BATCH * dist.get_world_size()
    held_out, samples = windows[:HELD_OUT], np.resize(windows[HELD_OUT:], (count, TOKENS + 1))
    seen = np.bincount(samples[:, 1:].ravel(), minlength=len(tokenizer))[held_out[:, 1:].ravel()]
    masks = [(low <= seen) & (seen <= high) for low, high in GROUPS.values()]
    headings = [f"{name} ({mask.sum()})" for name, mask in zip(GROUPS, masks)]
    table, stock = Table("Sync", *headings, title="Held-out loss, by the target token"), None
    for codec in ["stock", *options.codecs]:
        models = (train(codec, samples, len(tokenizer), seed) for seed in range(options.seeds))
        losses = np.mean([token_losses(model, held_out) for model in models], axis=0)
        means = [losses[mask].mean() for mask in masks]
        stock = stock or means
        table.add_row(codec, *(f"{one:.4f} ({one / to - 1:+.2%})" for one, to in zip(means, stock)))
    if dist.get_rank() == 0:
        Console().print(table)


if __name__ == "__main__":
    main()
