"""One rank of the job that faults.py kills. It resumes as PaddleNLP's own scripts do."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments, get_last_checkpoint
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddle_qcomm.paddlenlp import QCommCallback

FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


class Assassin(TrainerCallback):
    """Counts a step's function calls and a save's file operations, and dies at the chosen one."""

    def __init__(self, output: str, moment: list[Any] | None) -> None:
        self.moment, self.phase, self.count = moment, "", 0
        self.counts: dict[str, int] = {}

        def on_event(event: str, details: Any) -> None:
            # Folders are emptied by descriptor, so those events have no full path.
            is_ours = event in ("os.remove", "os.rmdir") or output in str(details[:1])
            if event in FILE_EVENTS and self.phase.startswith("save") and is_ours:
                self.tick()

        sys.addaudithook(on_event)

    def tick(self, *frame: Any) -> None:
        self.count += 1
        if self.moment == [self.phase, self.count]:
            os.kill(os.getpid(), signal.SIGKILL)

    def enter(self, phase: str) -> None:
        sys.setprofile(None)
        if self.moment and self.moment[0] == self.phase:  # It was shorter this time.
            os.kill(os.getpid(), signal.SIGKILL)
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


def main(settings: dict[str, Any], moment: list[Any] | None) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from cpu_stand_ins import separate_gloo_groups

    separate_gloo_groups()
    args = TrainingArguments(device="cpu", report_to=["none"], disable_tqdm=True, **settings)
    if args.unified_checkpoint and not args.use_hybrid_parallel:
        paddle.distributed.fleet.init(is_collective=True)
    paddle.seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 32}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=1, num_attention_heads=4, **sizes)
    tokens = np.random.default_rng(0).integers(0, 256, (256, 33))
    samples = [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]
    assassin = Assassin(args.output_dir, moment)
    trainer = Trainer(
        model=LlamaForCausalLM(config),
        args=args,
        train_dataset=samples,
        callbacks=[QCommCallback({"codec": "int4", "warmup_steps": 1}), assassin],
    )
    trainer.train(get_last_checkpoint(args.output_dir) if Path(args.output_dir).is_dir() else None)
    weights = b"".join(one.numpy().tobytes() for one in trainer.model.parameters())
    print("RESULT", json.dumps([hashlib.sha256(weights).hexdigest(), assassin.counts]), flush=True)


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
