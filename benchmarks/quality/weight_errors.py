"""Fine-tunes SmolLM2-135M, and holds the per-weight errors to Adam's own. Run it under fleetrun.

The true error of a parameter is the root mean square of what its averaged gradient has lost, over
the root of Adam's second moment, in the last steps.
"""

from __future__ import annotations

import argparse
import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from convergence import STOCK, TOKENS, held_out_loss, language_reference, loss_of
from huggingface_hub import snapshot_download
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import LlamaForCausalLM
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

import paddle_qcomm as qcomm

sys.path.append(str(Path(__file__).parents[2]))
from harness.blas import let_mkl_use_avx2

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = {"lora": 1e-3, "full": 5e-5}
MEASURED_STEPS, HELD_OUT_PER_RANK, BETA_2 = 3, 16, 0.999


def load(folder: str, mode: str) -> paddle.nn.Layer:
    model = LlamaForCausalLM.from_pretrained(folder, convert_from_torch=True, dtype="float32")
    if mode == "lora":
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=8, lora_alpha=16))
        model.mark_only_lora_as_trainable()
    model.train()
    return model


def exact_average(gradient: paddle.Tensor) -> np.ndarray:
    total = gradient.detach().clone()
    dist.all_reduce(total)
    return total.numpy() / dist.get_world_size()


def timed_samples(sync: qcomm.GradSync) -> list[float]:
    """A list that gets the seconds of each measuring."""
    channel, seconds = sync._strategy.channel, []

    def sample(*arguments: Any, untimed: Any = channel.sample) -> None:
        start = time.perf_counter()
        untimed(*arguments)
        seconds.append(time.perf_counter() - start)

    vars(channel)["sample"] = sample
    return seconds


def train(model: paddle.nn.Layer, config: str, batches: np.ndarray, rate: float) -> dict[str, Any]:
    """Returns the bytes over stock's, and each parameter's true and estimated error."""
    weights = {name: one for name, one in model.named_parameters() if not one.stop_gradient}
    schedule = paddle.optimizer.lr.PolynomialDecay(rate, len(batches), end_lr=rate / 10)
    optimizer = paddle.optimizer.AdamW(schedule, beta2=BETA_2, parameters=list(weights.values()))
    sync = None if config == STOCK else qcomm.GradSync(model, config)
    network = model if sync else paddle.DataParallel(model)
    squares, start = dict.fromkeys(weights, 0.0), time.perf_counter()
    measuring = timed_samples(sync) if sync else []
    for step, batch in enumerate(batches[:, dist.get_rank()], 1):
        lost = {}
        if sync and step > len(batches) - MEASURED_STEPS:
            with sync.no_sync():
                loss_of(model, batch).backward()
            exact = {name: exact_average(weight.grad) for name, weight in weights.items()}
            sync.wait()
            lost = {name: weights[name].grad.numpy() - mean for name, mean in exact.items()}
        else:
            loss_of(network, batch).backward()
            if sync:
                sync.wait()
        optimizer.step()
        for name, error in lost.items():
            moment = optimizer._get_accumulator("moment2", weights[name]).numpy()
            ratios = error[moment > 0] ** 2 / moment[moment > 0] * (1 - BETA_2**step)
            squares[name] += float(ratios.mean(dtype=np.float64)) / MEASURED_STEPS
        optimizer.clear_grad()
        schedule.step()
    if sync is None:
        return {}
    sync.close()
    estimated = sync.per_weight_errors()
    errors = {name: (squares[name] ** 0.5, estimated[name]) for name in weights}
    share = sum(measuring) / (time.perf_counter() - start)
    return {"bytes": 1 / sync.stats.ratio, "measuring": share, "errors": errors}


def show(results: dict[tuple[str, str], list[dict[str, Any]]]) -> None:
    columns = "Bytes", "Loss", "Median error", "Worst", "Estimate / true", "Within 2x", "Measuring"
    table = Table("Tuning", "Sync", *columns)
    for (mode, config), runs in results.items():
        loss = np.mean([run["loss"] for run in runs])
        if config == STOCK:
            table.add_row(mode, config, "1", f"{loss:.4f}")
            continue
        stock = np.mean([run["loss"] for run in results[mode, STOCK]])
        true, estimated = np.array([pair for run in runs for pair in run["errors"].values()]).T
        ratios = estimated / true
        table.add_row(
            *(mode, config, f"{np.mean([run['bytes'] for run in runs]):.3f}"),
            *(f"{loss / stock - 1:+.3%}", f"{np.median(true):.3f}", f"{true.max():.3f}"),
            f"{ratios.min():.2f} to {ratios.max():.2f}",
            f"{np.mean(abs(np.log2(ratios)) <= 1):.1%}",
            f"{np.mean([run['measuring'] for run in runs]):.1%}",
        )
    Console(width=130).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=["int8", "int4"])
    parser.add_argument("--modes", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=1, help="samples for each rank")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file for every parameter's errors")
    options = parser.parse_args()
    let_mkl_use_avx2()
    dist.init_parallel_env()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(language_reference()).ids
    windows = np.array(ids[: len(ids) // (TOKENS + 1) * (TOKENS + 1)]).reshape(-1, TOKENS + 1)
    np.random.default_rng(0).shuffle(windows)
    held_out, samples = np.split(windows, [dist.get_world_size() * HELD_OUT_PER_RANK])
    results: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for mode in options.modes:
        for seed in range(options.seeds):
            order = np.random.default_rng(seed).permutation(len(samples))
            batches = samples[
                np.resize(order, (options.steps, dist.get_world_size(), options.batch))
            ]
            for config in [STOCK, *options.configs]:
                gc.collect()
                paddle.seed(seed)
                model = load(folder, mode)
                run = train(model, config, batches, RATES[mode])
                run["loss"] = held_out_loss(model, held_out)
                results.setdefault((mode, config), []).append(run)
                del model
                if dist.get_rank() == 0:
                    print(f"{mode}, seed {seed}, {config}: loss {run['loss']:.4f}", flush=True)
    if dist.get_rank() == 0:
        show(results)
        if options.json:
            options.json.write_text(
                json.dumps({" ".join(key): runs for key, runs in results.items()})
            )


if __name__ == "__main__":
    main()
