"""Held-out loss of sharded bf16 jobs with quantized weights, on two ranks of the test device."""

from __future__ import annotations

import argparse
import gc
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT), str(ROOT / "examples")]

# By name: the sharding stage, its options and the config. Stock's stages all take the same steps.
ARMS: dict[str, tuple[int, str, Any]] = {
    "stock": (1, "split_param", None),
    "int4, weights: int4": (1, "split_param", {"codec": "int4", "weights": "int4"}),
    "stage 3, weights: int8": (3, "", {"codec": "int8", "weights": "int8"}),
}


def on_rank(options: argparse.Namespace) -> None:
    import numpy as np
    import paddle
    from convergence import TASKS, TOKENS, held_out_loss, loss_of, show
    from cpu_stand_ins import use_master_adamw, with_bf16_weights
    from paddlenlp.trainer import Trainer

    from harness.as_gpu import host_kernels
    from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet
    from paddle_qcomm.paddlenlp import QCommCallback

    class NextToken(Trainer):
        def compute_loss(self, model: Any, inputs: Any) -> Any:
            with paddle.amp.auto_cast(enable=False):
                return loss_of(model, inputs["windows"])

    host_kernels()
    make_model, ids, rate, held_out_per_rank = TASKS[options.task]()
    windows = np.array(ids[: len(ids) // (TOKENS + 1) * (TOKENS + 1)]).reshape(-1, TOKENS + 1)
    np.random.default_rng(0).shuffle(windows)
    held_out, samples = np.split(windows, [2 * held_out_per_rank])
    job = {**MASTER_GRADIENTS, "max_steps": options.steps, "learning_rate": rate}
    job.update(per_device_train_batch_size=options.batch, warmup_ratio=0.1, logging_steps=10**6)
    losses: dict[str, list[list[float]]] = {name: [] for name in ARMS}
    for seed in range(options.seeds):
        for name, (stage, flags, config) in ARMS.items():
            sharding = {"sharding": f"stage{stage}", "sharding_parallel_config": flags}
            args = init_fleet(**job, **sharding, seed=seed, remove_unused_columns=False)
            paddle.seed(seed)
            model = with_bf16_weights(make_model())
            rows = [{"windows": window} for window in samples]
            trainer = NextToken(model, args=args, train_dataset=rows)
            trainer.add_callback(QCommCallback(config))
            trainer.set_optimizer_grouped_parameters([w for w in model.parameters() if w.trainable])
            use_master_adamw(trainer)
            trainer.train()
            losses[name].append([held_out_loss(model, held_out)])
            del trainer, model
            gc.collect()
    show(losses, f"{options.task} on 2 ranks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="new-llama", help="one of convergence.py's")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=2, help="samples for each rank")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--on-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_rank:
        return on_rank(options)
    from convergence import TASKS

    from harness.blas import let_mkl_use_avx2
    from harness.launcher import fleetrun

    TASKS[options.task]()  # Downloads what it needs, since the ranks have no network.
    let_mkl_use_avx2()
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(__file__).absolute(), *sys.argv[1:], "--on-rank"]
        code, logs = fleetrun(2, command, Path(folder), timeout=7200, device_lacks="bool")
    print("\n".join(logs[0].splitlines()[-40 if code else -9 :]))
    sys.exit(code)


if __name__ == "__main__":
    main()
