"""Run PaddleNLP's own run_finetune.py on the test device, stock and through `qcomm run`."""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

sys.path.append(str(Path(__file__).parents[2]))
from harness.launcher import fleetrun

RANKS, VOCABULARY, HELD_OUT = 2, 512, 32
LOSS_LIMIT, BYTES_LIMIT = 0.01, 0.28
QCOMM_RUN = [Path(sys.executable).with_name("qcomm"), "run", "--qcomm", "int8"]
REDUCTIONS = ("reduce", "reduce_scatter", "all_reduce")
CHANGES = {
    "device": "testdev",
    "report_to": "none",
    # The test device borrows Paddle's CPU kernels, which lack bf16 arithmetic and flash attention.
    "bf16": False,
    "fp16_opt_level": "O1",
    "use_flash_attention": False,
    # So that the loss falls far enough in a short run to tell good gradients from bad.
    "learning_rate": 3e-3,
    "warmup_steps": 2,
}
# Tells Paddle the test device's alignment, and marks each optimizer step in the device's trace.
SITECUSTOMIZE = """
import os

if "PADDLE_TRAINER_ID" in os.environ:
    from paddle.distributed.fleet.utils import tensor_fusion_helper
    from paddle.optimizer import AdamW

    def marked(*args, stock=AdamW._apply_optimize, **kwargs):
        with open("{TESTDEV_TRACE}/trace.{PADDLE_TRAINER_ID}".format(**os.environ), "a") as trace:
            print("step - 0", file=trace)
        return stock(*args, **kwargs)

    tensor_fusion_helper.alignment["testdev"] = 256
    AdamW._apply_optimize = marked
"""


class Result(NamedTuple):
    first_loss: float
    held_out_loss: float
    gradient_bytes: float
    all_bytes: float


def write_model(folder: Path, lines: list[str]) -> None:
    import paddle
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaTokenizer
    from sentencepiece import SentencePieceTrainer

    pieces = folder.with_name("pieces")
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=pieces, vocab_size=VOCABULARY, minloglevel=2
    )
    LlamaTokenizer(f"{pieces}.model").save_pretrained(str(folder))
    paddle.seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    LlamaForCausalLM(config).save_pretrained(str(folder))


def write_data(folder: Path, lines: list[str], samples: int) -> None:
    """Each sample asks for the rest of a line."""
    rows = [json.dumps({"src": line[:16], "tgt": line[16:]}) for line in lines]
    folder.mkdir()
    (folder / "dev.json").write_text("\n".join(rows[:HELD_OUT]))
    (folder / "train.json").write_text("\n".join(rows[HELD_OUT : HELD_OUT + samples]))


def derive_arguments(config: Path, folder: Path, lines: list[str], steps: int) -> Path:
    stock: dict[str, Any] = json.loads(config.read_text())
    data, derived = folder / f"{config.stem}_data", folder / config.name
    batch = RANKS * stock["per_device_train_batch_size"] * stock["gradient_accumulation_steps"]
    write_data(data, lines, steps * batch)
    ours = {**stock, **CHANGES, "num_train_epochs": 1}
    changed = [
        f"{key} {stock.get(key, 'unset')} -> {value}"
        for key, value in ours.items()
        if value != stock.get(key)
    ]
    print(f"{config.name}: changed the model, data and output paths,", ", ".join(changed))
    paths = {"model_name_or_path": folder / "model", "dataset_name_or_path": data}
    derived.write_text(json.dumps({**ours, **paths, "output_dir": "output"}, default=str))
    return derived


def bytes_per_step(trace: Path) -> tuple[float, float]:
    """Gradients and all traffic between the first and last step, without start-up and saving."""
    calls = [line.split() for line in trace.read_text().splitlines()]
    marks = [number for number, (call, _, _) in enumerate(calls) if call == "step"]
    sent = [one for one in calls[marks[0] : marks[-1]] if one[1] != "-"]
    gradients = [one for one in sent if one[0] in REDUCTIONS or one[1] == "uint8"]
    steps = len(marks) - 1
    return sum(int(one[2]) for one in gradients) / steps, sum(int(one[2]) for one in sent) / steps


def train(command: list[Any], folder: Path) -> Result:
    folder.mkdir()
    # The device must take bool: PaddleNLP all-reduces one when it loads a unified checkpoint.
    code, logs = fleetrun(RANKS, command, folder, device_lacks="", PYTHONPATH=folder.parent)
    if code:
        sys.exit("\n".join([*(log[-3000:] for log in logs), f"{folder.name}: exit code {code}"]))
    first, held_out = (re.findall(rf" {name}: ([^,]+),", logs[0]) for name in ("loss", "eval_loss"))
    gradients, everything = map(sum, zip(*map(bytes_per_step, folder.glob("trace.*"))))
    return Result(float(first[0]), float(held_out[-1]), gradients, everything)


def compare(llm: Path, folder: Path, steps: int) -> bool:
    lines = [" ".join(line.split()) for line in "".join(topics.values()).splitlines()]
    lines = [line for line in dict.fromkeys(lines) if len(line) > 60]
    write_model(folder / "model", lines)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    table = Table("Config", "First loss", "Eval loss, stock", "Eval loss, int8", "Loss / stock")
    table.add_column("Gradient bytes / stock")
    table.add_column("All bytes / stock")
    passed = True
    for name in ("sft", "lora"):
        config = llm / f"config/llama/{name}_argument.json"
        command = [llm / "run_finetune.py", derive_arguments(config, folder, lines, steps)]
        stock = train(command, folder / f"{name}_stock")
        ours = train([*QCOMM_RUN, *command], folder / f"{name}_int8")
        _, loss, gradients, everything = (mine / theirs for mine, theirs in zip(ours, stock))
        passed &= abs(loss - 1) <= LOSS_LIMIT and 0 < gradients <= BYTES_LIMIT
        figures = stock.first_loss, stock.held_out_loss, ours.held_out_loss, loss
        table.add_row(name, *(f"{one:.4f}" for one in (*figures, gradients, everything)))
    Console().print(table)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llm", type=Path, help="the llm folder of a PaddleNLP checkout")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the inputs and logs in")
    options = parser.parse_args()
    if not (options.llm / "run_finetune.py").is_file():
        parser.error(f"{options.llm} has no run_finetune.py")
    if not 2 <= options.steps <= 60:
        parser.error("--steps must be from 2 to 60, which is all that the text is enough for")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} already exists")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if not compare(options.llm.resolve(), folder, options.steps):
            sys.exit(f"Missed a limit: loss within {LOSS_LIMIT:.0%}, gradient bytes {BYTES_LIMIT}")


if __name__ == "__main__":
    main()
