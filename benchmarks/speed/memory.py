"""Memory and threads over a long run, and int8's extra memory at two model sizes. On two ranks.

PADDLE_DISTRI_BACKEND=gloo fleetrun --nproc_per_node 2 benchmarks/speed/memory.py
"""

from __future__ import annotations

import argparse
import gc
import sys
import tempfile
import tracemalloc
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
import psutil
from paddle import nn
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import paddle_qcomm as qcomm
from paddle_qcomm.collectives.plans.bucket_size import SMALL_BUCKET_MB
from paddle_qcomm.paddle_compat import recycling
from paddle_qcomm.paddlenlp import QCommCallback

MIB = 2**20
MOST_GROWTH_MIB, MOST_BUCKETS = 16, 3


class Gauge(TrainerCallback):
    def __init__(self) -> None:
        self.readings: list[tuple[float, int]] = []

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        process = psutil.Process()
        self.readings.append((process.memory_info().rss / MIB, process.num_threads()))


def stays_flat(codec: str, steps: int, folder: str, **settings: Any) -> bool:
    """With logs, measurements and saves. The first tenth is left out, as caches fill."""
    args = TrainingArguments(
        folder,
        device="cpu",
        max_steps=steps,
        logging_steps=steps // 20,
        save_steps=steps // 20,
        save_total_limit=1,
        per_device_train_batch_size=1,
        report_to=["none"],
        disable_tqdm=True,
        **settings,
    )
    sizes = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 16}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, num_attention_heads=4, **sizes)
    tokens = np.random.default_rng(0).integers(0, 256, (2 * steps, 17))
    samples, gauge = [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens], Gauge()
    callbacks = [
        QCommCallback(None if codec == "off" else {"codec": codec, "bucket_mb": 0.25}),
        gauge,
    ]
    Trainer(LlamaForCausalLM(config), args=args, train_dataset=samples, callbacks=callbacks).train()
    memory, threads = zip(*gauge.readings[1:20])
    report(
        f"{codec}, steps {steps // 10} to {steps}: {memory[0]:.0f} to {memory[-1]:.0f} MiB "
        f"resident (at most {max(memory):.0f}), {min(threads)} to {max(threads)} threads"
    )
    return max(memory) - memory[0] < MOST_GROWTH_MIB and threads[-1] <= threads[0]


def extra_buckets(values: int) -> float:
    """The peak during a steady sync, of NumPy's memory and Paddle's."""
    model = nn.ParameterList(
        [paddle.create_parameter([10**6], "float32") for _ in range(values // 10**6)]
    )
    for parameter in model:
        parameter.grad = paddle.ones_like(parameter)
    recycling._kept.clear()  # So that the payloads' buffers count.
    gc.collect()
    core = paddle.base.core
    before = core.host_memory_stat_current_value("Allocated", 0)
    tracemalloc.start()
    sync = qcomm.GradSync(model, "int8")
    sync.wait()  # The first step also measures the error.
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    tracemalloc.reset_peak()
    sync.wait()
    extra = (
        tracemalloc.get_traced_memory()[1]
        + core.host_memory_stat_peak_value("Allocated", 0)
        - before
    )
    tracemalloc.stop()
    buckets = extra / MIB / (sync.config.bucket_mb or SMALL_BUCKET_MB)
    report(
        f"int8, {values // 10**6}M parameters: {extra / MIB:.1f} MiB extra, {buckets:.2f} buckets"
    )
    return buckets


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(f"[memory] {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--codecs", nargs="+", default=["off", "int8", "adaptive"])
    parser.add_argument("--sharding", default="", help="such as stage1")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [
            stays_flat(codec, options.steps, folder, sharding=options.sharding)
            for codec in options.codecs
        ]
    if not options.sharding:
        extra_buckets(10**6)  # Loads the kernels.
        met += [extra_buckets(values) <= MOST_BUCKETS for values in (20 * 10**6, 200 * 10**6)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
