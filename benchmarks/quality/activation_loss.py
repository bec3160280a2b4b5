"""Held-out loss with each kind of activations compressed, on two ranks of the test device.

Gradients travel exactly. Runs with the same seed have the same start and the same batches.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.blas import let_mkl_use_avx2
from harness.launcher import fleetrun

JOBS = "experts", "pipeline", "tensor", "context", "pretrained"
PRETRAINED, RESULTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "losses.json"


def train(model: Any, setting: str, batches: np.ndarray, rate: float) -> None:
    import paddle

    import paddle_qcomm as qcomm

    warm_up = len(batches) // 10 + 1
    decay = paddle.optimizer.lr.PolynomialDecay(rate, len(batches) - warm_up, end_lr=rate / 20)
    schedule = paddle.optimizer.lr.LinearWarmup(decay, warm_up, rate / warm_up, rate)
    trained = [weight for weight in model.parameters() if not weight.stop_gradient]
    optimizer = paddle.optimizer.AdamW(schedule, parameters=trained)
    config = qcomm.Config(codec="none", overlap=False, activations=setting)
    model.train()
    with closing(qcomm.GradSync(model, config, group=model.sync_group)) as sync:
        for batch in batches:
            model.step(paddle.to_tensor(batch))
            sync.wait()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
        ratio = max((stats.ratio for stats in sync.activation_stats.values()), default=1)
    if (ratio > 1) != (setting != "none"):
        raise SystemExit(f"{setting} has sent {1 / ratio:.2f} of stock's bytes")


def losses_of(job: str, options: argparse.Namespace) -> list[list[float]]:
    """By seed, the held-out loss of stock and of each codec."""
    import paddle
    import parallel_gpts as models
    from convergence import language_reference
    from paddlenlp.transformers import LlamaForCausalLM
    from tiny_gpt import python_source, windows_of
    from tokenizers import Tokenizer

    if job == "pretrained":
        folder = options.model_folder
        ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(language_reference()).ids
        windows = windows_of(ids, 65)
        held_out, steps, batch, rate = 12, options.tuning_steps, 1, 5e-5
        weights = {"convert_from_torch": True, "dtype": "float32"}

        def make() -> Any:
            return models.Pretrained(LlamaForCausalLM.from_pretrained(folder, **weights))
    else:
        windows = python_source()
        held_out, steps, batch, rate = 512, options.steps, 8, 3e-3
        kinds = models.WithExperts, models.Pipeline, models.TensorParallel, models.InContext
        make = dict(zip(JOBS, kinds))[job]
    losses: list[list[float]] = []
    for seed in range(options.seeds):
        samples = np.random.default_rng(seed).permutation(windows[held_out:])[: steps * batch]
        losses.append([])
        for setting in ["none", *options.codecs]:
            paddle.seed(seed)
            train(model := make(), setting, samples.reshape(steps, batch, -1), rate)
            losses[-1].append(model.held_out_loss(paddle.to_tensor(windows[:held_out])))
            print(job, seed, setting, losses[-1][-1], flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tuning-steps", type=int, default=12)
    parser.add_argument("--model-folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model_folder is not None:
        import paddle.distributed as dist

        from harness.as_gpu import host_kernels

        host_kernels()
        dist.init_parallel_env()
        losses = [losses_of(job, options) for job in options.jobs]
        if dist.get_rank() == 0:
            Path(RESULTS).write_text(json.dumps(losses))
        return
    from huggingface_hub import snapshot_download

    let_mkl_use_avx2()
    files = ["*.json", "model.safetensors"]
    model = snapshot_download(PRETRAINED, allow_patterns=files) if JOBS[-1] in options.jobs else "-"
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(__file__).resolve(), *sys.argv[1:], "--model-folder", model]
        code, logs = fleetrun(2, command, Path(folder), timeout=3000, device_lacks="")
        if code:
            raise SystemExit("\n".join(log[-3000:] for log in logs))
        losses = json.loads(Path(folder, RESULTS).read_text())
    table = Table(
        "Job", "Stock's loss", *(f"{codec}: mean (each seed)" for codec in options.codecs)
    )
    for job, by_seed in zip(options.jobs, map(np.array, losses)):
        changes = (by_seed[:, 1:] / by_seed[:, :1] - 1).T
        cells = (f"{row.mean():+.2%} ({', '.join(map('{:+.2%}'.format, row))})" for row in changes)
        table.add_row(job, f"{by_seed[:, 0].mean():.4f}", *cells)
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
