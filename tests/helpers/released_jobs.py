"""The jobs whose checkpoints are kept in golden/release_0.1.0, and the code that wrote them.

As a script on the test device, on 2 and then on 4 ranks, it writes the files that are missing.
The release must come first on PYTHONPATH, and this clone after it.
"""

import functools
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import sharding
from sharded_checks import mode, noise, run

from harness.jobs.fleets import leave_fleet
from harness.ranks import RANK, WORLD

GOLDEN = Path(__file__).parents[1] / "golden" / "release_0.1.0"
FILE = f"qcomm_rank{RANK}_of_{WORLD}.safetensors"
SAVED_AT, LAST_STEP = 3, 6

_DILOCO = {"local_steps": 2, "fragments": 2, "delay": 1}
_ISLANDS = {**_DILOCO, "island": 2, "island_codec": "int4"}
_ADAM = {"learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
_TWO = {"sharding_parallel_degree": 2}
# By the number of ranks and the folder's name: the config, and the Trainer's arguments.
JOBS = {
    2: {
        "diloco": ({"codec": "int4", "diloco": _DILOCO}, _ADAM),
        "stage_1": ("int4", mode(1)),
        "split_param": ("adaptive", mode(1, "split_param")),
        "stage_2": ("int4", mode(2)),
        "stage_3": ("int4", mode(3)),
    },
    4: {
        "diloco_with_islands": ({"codec": "int4", "diloco": _ISLANDS}, _ADAM),
        "stage_1_x_data": ("int4", mode(1, **_TWO)),
        "split_param_x_data": ("int4", mode(1, "split_param", **_TWO)),
        "stage_2_x_data": ("int4", mode(2, **_TWO)),
        "stage_3_x_data": ("int4", mode(3, **_TWO)),
    },
}[WORLD]


class Model(nn.Layer):
    """Has each way to cut a weight into blocks. Its gradients are noise of the size `scale`."""

    def __init__(self, scale):
        super().__init__()
        self.table = nn.Embedding(5, 100)
        self.inner = nn.Linear(4, 150)
        self.lm_head = nn.Linear(100, 5, bias_attr=False)
        self.scale, self.calls = scale, 0
        for weight in self.parameters():
            weight.set_value(np.zeros(weight.shape, np.float32))
        # Stage 3 gathers a layer's weights only for its own forward pass.
        for layer in self.children():
            layer.forward = functools.partial(self._loss_of, layer)

    def forward(self, input_ids, labels):
        self.calls += 1
        return sum(layer(paddle.ones([1])) for layer in self.children())

    def _loss_of(self, layer, one):
        return one * sum(
            (weight * paddle.to_tensor(self.scale * noise(self.calls, weight.shape))).sum()
            for weight in layer.parameters()
        )


def train(name, scale, steps, resume=None, callbacks=()):
    config, options = JOBS[name]
    options = {**options, "make_model": functools.partial(Model, scale), "max_steps": steps}
    options.update(gradient_accumulation_steps=1, logging_steps=1, save_steps=SAVED_AT)
    options.update(save_strategy="no" if resume else "steps")
    leave_fleet()
    # Stage 3 then slices some of these weights, and leaves others whole.
    shard = functools.partial(sharding.group_sharded_parallel, segment_size=550)
    with patch.object(sharding, "group_sharded_parallel", shard):
        sgd = 1.0 if "sharding" in options else None
        return run("callback", config, options, resume, sgd, callbacks)


def checkpoint_of(trainer):
    return Path(trainer.args.output_dir, f"checkpoint-{SAVED_AT}")


def resume(name, callbacks=()):
    """Trains on from the golden files, with gradients so small that the state moves the weights.

    The Trainer's own part of the checkpoint comes from a run that leaves the weights at zero.
    """
    folder = checkpoint_of(train(name, 0.0, SAVED_AT))
    shutil.copyfile(GOLDEN / name / FILE, folder / FILE)
    return train(name, 1e-4, LAST_STEP, str(folder), callbacks)


def write(name):
    folder = GOLDEN / name
    if (folder / FILE).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    # The last step would end DiLoCo's round before the save.
    trainer = train(name, 1.0, SAVED_AT + 1)
    shutil.copyfile(checkpoint_of(trainer) / FILE, folder / FILE)
    trainer = resume(name)
    if RANK == 0:
        np.save(folder / "last_weights.npy", trainer.weights.astype(np.float16))
        keys = {key for log in trainer.watch.logs for key in log if key.startswith("qcomm")}
        (folder / "log_keys.json").write_text(json.dumps(sorted(keys)) + "\n")


if __name__ == "__main__":
    dist.init_parallel_env()
    for job in JOBS:
        write(job)
