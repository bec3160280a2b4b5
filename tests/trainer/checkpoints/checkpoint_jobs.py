"""A short data-parallel job that saves, and copies of its checkpoints to resume from."""

import functools
import shutil
from pathlib import Path

import paddle.distributed as dist
from cpu_stand_ins import separate_gloo_groups
from paddle.distributed import fleet
from support import WITH_FEEDBACK

from harness.jobs.training import FORMAT, build, finish, train
from harness.ranks import RANK

if FORMAT == "plain":
    dist.init_parallel_env()
else:
    separate_gloo_groups()
    fleet.init(is_collective=True)

CONFIG = {**WITH_FEEDBACK, "warmup_steps": 1}
SHORT = {"max_steps": 6, "logging_steps": 2, "per_device_train_batch_size": 1}
SAVING = {**SHORT, "save_strategy": "steps", "save_steps": 2}
OWN_FILE = f"qcomm_rank{RANK}_of_2.safetensors"


@functools.cache
def unbroken():
    return train("mixin", CONFIG, **SAVING)


def copy_of_run(target, steps=(2, 4)):
    """For all ranks, or for this one if `target` is its own."""
    source = unbroken().args.output_dir
    if RANK == 0 or "host" in str(target):
        for step in steps:
            shutil.copytree(f"{source}/checkpoint-{step}", f"{target}/checkpoint-{step}")
    dist.barrier()
    return Path(target)


def resume(output, wish=True, config=CONFIG, door="mixin", **changes):
    trainer = build(door, config, **{**SHORT, "output_dir": str(output), **changes})
    finish(trainer, wish if isinstance(wish, (bool, type(None))) else str(wish))
    trainer.first_step = SHORT["max_steps"] - len(trainer.watch.counters)
    return trainer


def own_disk(monkeypatch, request):
    """A folder that stands for this rank's own disk, in one test."""
    monkeypatch.setenv("PADDLE_RANK_IN_NODE", "0")
    return Path(f"host{RANK}", request.node.name)
