"""Fine-tune a PaddleNLP language model on a text, with or without compression.

    fleetrun --devices 0,1 examples/finetune.py --qcomm int8 --model Qwen/Qwen2.5-0.5B
    PADDLE_DISTRI_BACKEND=gloo fleetrun --nproc_per_node 2 examples/finetune.py --qcomm int8

Takes every argument of PaddleNLP's Trainer, on the command line or in a JSON file named first.
"""

import json
import logging
import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Optional

import numpy as np
import paddle
import psutil
from huggingface_hub import snapshot_download
from paddlenlp.trainer import PdArgumentParser, TrainerCallback, get_last_checkpoint, set_seed
from paddlenlp.transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPTForCausalLM,
    GPTTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

from paddle_qcomm.paddlenlp import QCommTrainer, QCommTrainingArguments

DEFAULTS = {
    "device": paddle.get_device().split(":")[0],
    "max_steps": 100,
    "per_device_train_batch_size": 8,
    "logging_steps": 10,
    "save_strategy": "no",
    "report_to": ["none"],
}


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class Options:
    model: Optional[str] = option(
        None, "A pretrained model's name or folder. Unset: a small new Llama that reads bytes."
    )
    from_hf_hub: bool = option(False, "Fetch --model from Hugging Face, and convert its weights.")
    text: Optional[str] = option(None, "A UTF-8 file. Unset: Python's language reference.")
    tokens: int = option(64, "Tokens in each sample.")
    layers: int = option(2, "Layers of the new Llama.")
    width: int = option(128, "Width of the new Llama.")
    piece_mib: int = option(0, "With bf16 on CPUs, the MiB that stock sends at once. 0: no limit.")
    report: Optional[str] = option(None, "A file for one JSON line of measurements per step.")


def load_model(options: Options, text: str) -> tuple[Any, list[int]]:
    """The model, and the text as its tokens."""
    if options.model is None:
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=options.width,
            intermediate_size=options.width * 11 // 4,
            num_hidden_layers=options.layers,
            num_attention_heads=4,
            max_position_embeddings=options.tokens,
        )
        return LlamaForCausalLM(config), list(text.encode())
    name, models, tokenizers = options.model, AutoModelForCausalLM, AutoTokenizer
    if options.from_hf_hub:
        name = snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"]
        )
        if json.loads(Path(name, "config.json").read_text())["model_type"] == "gpt2":
            models, tokenizers = GPTForCausalLM, GPTTokenizer  # The Auto classes miss GPT-2.
    model = models.from_pretrained(name, convert_from_torch=options.from_hf_hub, dtype="float32")
    return model, tokenizers.from_pretrained(name)(text)["input_ids"]


class Samples(paddle.io.Dataset):
    def __init__(self, windows: np.ndarray) -> None:
        self.windows = windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"input_ids": self.windows[index, :-1], "labels": self.windows[index, 1:]}


def split(ids: list[int], tokens: int) -> tuple[Samples, Samples]:
    """Samples to train on, and up to 128 to hold out."""
    count = len(ids) // (tokens + 1)
    if count < 20:
        raise SystemExit(f"The text has {len(ids)} tokens, and {20 * (tokens + 1)} are needed.")
    windows = np.array(ids[: count * (tokens + 1)], np.int64).reshape(count, -1)
    np.random.default_rng(0).shuffle(windows)
    held_out = min(128, count // 10)
    return Samples(windows[held_out:]), Samples(windows[:held_out])


class Report(TrainerCallback, logging.Filter):
    """Records the clock, the network counter of Gloo's interface, and what qcomm has logged."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.sync_ms: list[float] = []
        self.estimate_ms = 0.0
        self.lines: list[str] = []
        logging.getLogger("paddle_qcomm").addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        self.lines.append(record.getMessage())
        if found := re.search(r"stock's would take about (\d+) ms", record.getMessage()):
            self.estimate_ms = float(found[1])
        return True

    def write(self, state: Any, **record: object) -> None:
        if state.is_world_process_zero:
            with open(self.path, "a") as file:
                print(json.dumps(record), file=file)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        interface = psutil.net_io_counters(pernic=True).get(os.getenv("GLOO_SOCKET_IFNAME", ""))
        sent = (interface or psutil.net_io_counters()).bytes_sent
        self.write(state, clock=time.perf_counter(), bytes=sent)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self.sync_ms.append(kwargs["logs"].get("qcomm/sync_ms", 0))

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        sync_ms = sum(self.sync_ms) / max(1, len(self.sync_ms))
        loss = kwargs["metrics"]["eval_loss"]
        self.write(
            state, loss=loss, sync_ms=sync_ms, estimate_ms=self.estimate_ms, lines=self.lines
        )


def main() -> None:
    parser = PdArgumentParser((Options, QCommTrainingArguments))
    words = sys.argv[1:]
    if words and words[0].endswith(".json"):
        words = parser.read_json(words[0]) + words[1:]
    parser.set_defaults(**DEFAULTS)
    words = ["--output_dir", "output", *words]
    given, _ = parser.parse_known_args(words)
    if needs_stand_ins := given.device == "cpu" and given.bf16:
        import cpu_stand_ins

        cpu_stand_ins.separate_gloo_groups()  # Making the arguments calls `fleet.init`.
    options, args = parser.parse_args_into_dataclasses(words)
    paddle.set_device(args.device)
    set_seed(args.seed)

    text = Path(options.text).read_text("utf-8") if options.text else "\n".join(topics.values())
    model, ids = load_model(options, text)
    train, held_out = split(ids, options.tokens)
    trainer = QCommTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        callbacks=[Report(options.report)] if options.report else None,
    )
    if needs_stand_ins:
        cpu_stand_ins.adapt(trainer, options.piece_mib)
    # A job that is started again goes on by itself, as in PaddleNLP's own scripts.
    may_go_on = Path(args.output_dir).is_dir() and not args.overwrite_output_dir
    newest = get_last_checkpoint(args.output_dir) if may_go_on else None
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or newest)
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
