"""Runs `paddleformers-cli train` on the test device, with a tiny generated model and data."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median_high
from typing import NamedTuple

import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from harness import ROOT
from harness.launcher import run_launcher

BIN = Path(sys.executable).parent
QCOMM_RUN = ["qcomm", "run", "--qcomm", "int8", "--"]
SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES.update(num_attention_heads=4, num_key_value_heads=4, head_dim=32, fuse_rms_norm=False)
DENSE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES}
# A mixture of experts that needs neither PaddleFleet nor DeepEP.
EXPERTS = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], **SIZES}
EXPERTS.update(num_experts=4, num_experts_per_tok=2, layer_types=["full_attention"])
# With two layers, a shard ends inside a matrix's first row, and not even stock resumes exactly.
EXPERTS.update(num_hidden_layers=1)
EXPERTS.update(moe_intermediate_size=128, shared_expert_intermediate_size=128)
EXPERT_PARALLEL = {"use_expert_parallel": True, "expert_model_parallel_size": 2}
# On this route its shared expert takes only one sample at a time.
EXPERT_PARALLEL.update(moe_token_dispatcher_type="alltoall", per_device_train_batch_size=1)
TOKEN_CALLS = [["all_to_all", "float32"], ["all_to_all", "int64"]]
FOR_THE_DEVICE = {
    "device": "testdev",
    "_attn_implementation": "eager",
    "use_attn_mask_startend_row_indices": False,
}
TINY_MODEL = {"model_name_or_path": "./model", "continue_training": False}
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}</s>{% endfor %}"
JOB = {
    "stage": "SFT",
    "fine_tuning": "full",
    **TINY_MODEL,
    "train_dataset_path": "./data.jsonl",
    "train_dataset_type": "erniekit",
    "train_dataset_prob": "1.0",
    "eval_dataset_path": "./data.jsonl",
    "use_template": False,
    "template": "default",
    "max_seq_len": 64,
    "do_train": True,
    "max_steps": 6,
    "logging_steps": 1,
    "save_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-5,
    "output_dir": "output",
    "report_to": "none",
    "disable_tqdm": True,
    "sharding": "stage1",
    "fp16_opt_level": "O2",
    **FOR_THE_DEVICE,
}


class Run(NamedTuple):
    log: str
    losses: list
    sync_bytes: int
    """What all ranks send in the median step, which leaves out start-up and checkpoints."""
    token_bytes: int
    """The same for the tokens that travel to experts, which `sync_bytes` leaves out."""
    weights: list


def sample(line, stage):
    start, rest = line[:16], line[16:]
    if stage == "DPO":
        return {"src": [start], "tgt": [], "response": [rest, start], "sort": [1, 0]}
    return {"text": line} if stage == "PT" else {"src": [start], "tgt": [rest]}


def write_inputs(folder, shape, stage):
    lines = [" ".join(line.split()) for line in "".join(topics.values()).splitlines()]
    lines = [line for line in dict.fromkeys(lines) if len(line) > 60][:256]
    rows = [sample(line, stage) for line in lines]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    learn = trainers.BpeTrainer(
        vocab_size=shape["vocab_size"], special_tokens=[*special.values()], show_progress=False
    )
    tokenizer.train_from_iterator(lines, learn)
    (model := folder / "model").mkdir()
    tokenizer.save(str(model / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHAT_TEMPLATE,
        **special,
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "config.json").write_text(json.dumps(shape))


def bytes_in_a_step(folder, of_tokens):
    def count(step):
        calls = [call for call in map(str.split, step.splitlines()) if call[1] != "-"]
        return sum(int(call[2]) for call in calls if (call[:2] in TOKEN_CALLS) == of_tokens)

    ranks = [trace.read_text().split("step - 0\n")[1:-1] for trace in folder.glob("trace.*")]
    return median_high(sum(map(count, step)) for step in zip(*ranks))


def train(folder, before=(), shape=DENSE, ranks=2, has_kernels=True, **changes):
    """`before` are the words in front of the command, and `changes` go into its YAML file."""
    folder.mkdir()
    job = {**JOB, **changes}
    write_inputs(folder, shape, job["stage"])
    (folder / "sft.yaml").write_text(yaml.safe_dump(job))
    command = [*before, "paddleformers-cli", "train", "sft.yaml"]
    return launch(folder, command, ranks, has_kernels)


def train_example(folder, kill_at="", model=TINY_MODEL):
    """Runs the command at the top of `examples/sft.yaml`. Call it again to resume."""
    if not folder.exists():
        folder.mkdir()
        write_inputs(folder, DENSE, "SFT")
        (folder / "examples").symlink_to(ROOT / "examples")
    shutil.rmtree(folder / "log", ignore_errors=True)
    for trace in [*folder.glob("trace.*"), *folder.glob("order.*")]:
        trace.unlink()
    (command,) = re.findall(r"^# +(qcomm run .*)", (ROOT / "examples/sft.yaml").read_text(), re.M)
    changes = [f"{key}={value}" for key, value in {**model, **FOR_THE_DEVICE}.items()]
    return launch(folder, [*command.split(), *changes], kill_at=kill_at)


def launch(folder, command, ranks=2, has_kernels=True, kill_at=""):
    paths = [Path(__file__).with_name("formers_site"), ROOT / "examples", ROOT]
    code, logs = run_launcher(
        ranks,
        command,
        folder,
        timeout=150,
        device_lacks="",
        CUDA_VISIBLE_DEVICES=",".join(map(str, range(ranks))),
        KILL_AT=kill_at,
        PADDLEFORMERS_DIST_LOG="log",
        PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=os.pathsep.join(map(str, paths)),
        TESTDEV_HAS_KERNELS="1" if has_kernels else "",
        # Its Trainer would add this at the first step, which can crash another thread's getenv.
        TRAINER_GLOBAL_STEP="0",
    )
    assert (code != 0) == bool(kill_at), "\n".join(log[-3000:] for log in logs)
    losses = [float(loss) for loss in re.findall(r" loss: ([^,]+),", logs[0])]
    weights = [file.read_text() for file in sorted(folder.glob("weights.*"))]
    return Run(
        logs[0], losses, bytes_in_a_step(folder, False), bytes_in_a_step(folder, True), weights
    )
