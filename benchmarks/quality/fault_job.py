"""One rank of the job that faults.py kills. It resumes as the trainers' own scripts do."""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import paddle

PACKAGE = "paddlenlp" if find_spec("paddlenlp") else "paddleformers"
trainers: Any = import_module(f"{PACKAGE}.trainer")
models: Any = import_module(f"{PACKAGE}.transformers")
binding: Any = import_module(f"paddle_qcomm.{PACKAGE}")
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def end_writers() -> None:
    """Those of an asynchronous save would outlive this rank, or keep it from exiting."""
    for process in multiprocessing.active_children():
        process.kill()


def die() -> None:
    end_writers()
    os.kill(os.getpid(), signal.SIGKILL)


class Assassin(trainers.TrainerCallback):
    """Counts a step's function calls and a save's file operations, and dies at the chosen one."""

    def __init__(self, output: str, moment: list[Any] | None) -> None:
        self.moment, self.phase, self.count = moment, "", 0
        self.counts: dict[str, int] = {}
        os.register_at_fork(after_in_child=lambda: setattr(self, "moment", None))

        def on_event(event: str, details: Any) -> None:
            # Folders are emptied by descriptor, so those events have no full path.
            is_ours = event in ("os.remove", "os.rmdir") or output in str(details[:1])
            if event in FILE_EVENTS and self.phase.startswith("save") and is_ours:
                self.tick()

        sys.addaudithook(on_event)

    def tick(self, *frame: Any) -> None:
        self.count += 1
        if self.moment == [self.phase, self.count]:
            die()

    def enter(self, phase: str) -> None:
        sys.setprofile(None)
        if self.moment and self.moment[0] == self.phase:  # It was shorter this time.
            die()
        self.counts[self.phase], self.phase, self.count = self.count, phase, 0
        if phase.startswith("step"):
            sys.setprofile(self.tick)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        print(f"FIRST STEP {state.global_step}", flush=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.enter(f"step {state.global_step + 1}")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.enter(f"save {state.global_step}" if control.should_save else "")

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.enter("")


def for_paddleformers(settings: dict[str, Any]) -> dict[str, Any]:
    """The same job in fp32, with flex checkpoints unless it asks for unified ones."""
    paddle.Tensor.cuda = lambda tensor: tensor  # Loading a flex checkpoint goes through the GPU.
    kind = "unified_checkpoint" if settings.get("unified_checkpoint") else "flex_checkpoint"
    formats = {"save_checkpoint_format": kind, "load_checkpoint_format": kind}
    # Without bf16, it can neither split parameters nor clip sharded gradients.
    in_fp32 = {"amp_master_grad": False, "split_param": False, "max_grad_norm": 0}
    return {"sharding": "", **in_fp32, **formats, **settings}


def main(settings: dict[str, Any], moment: list[Any] | None) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    from cpu_stand_ins import separate_gloo_groups

    separate_gloo_groups()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 32}
    if PACKAGE == "paddleformers":
        settings, sizes["fuse_rms_norm"] = for_paddleformers(settings), False
    args = trainers.TrainingArguments(
        device="cpu", report_to=["none"], disable_tqdm=True, **settings
    )
    if not args.use_hybrid_parallel and (args.unified_checkpoint or PACKAGE == "paddleformers"):
        paddle.distributed.fleet.init(is_collective=True)
    paddle.seed(0)
    config = models.LlamaConfig(vocab_size=256, num_hidden_layers=1, num_attention_heads=4, **sizes)
    tokens = np.random.default_rng(0).integers(0, 256, (256, 33))
    samples = [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]
    assassin = Assassin(args.output_dir, moment)
    trainer = trainers.Trainer(
        model=models.LlamaForCausalLM(config),
        args=args,
        train_dataset=samples,
        callbacks=[
            binding.QCommCallback({"codec": "int4", "error_feedback": True, "warmup_steps": 1}),
            assassin,
        ],
    )
    find_last = import_module(f"{PACKAGE}.trainer.trainer_utils").get_last_checkpoint
    try:
        trainer.train(find_last(args.output_dir) if Path(args.output_dir).is_dir() else None)
    finally:
        end_writers()
    weights = b"".join(one.numpy().tobytes() for one in trainer.model.parameters())
    print("RESULT", json.dumps([hashlib.sha256(weights).hexdigest(), assassin.counts]), flush=True)


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
