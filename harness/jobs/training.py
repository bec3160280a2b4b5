"""Small jobs that run one after another in the same ranks, on the trainer that is installed."""

import itertools
import os
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
import paddle
from paddle import nn

from harness.ranks import ON_DEVICE, RANK, SAMPLES, TOKENS, WORLD, digest, gather, wire_bytes

ON_FORMERS = find_spec("paddlenlp") is None
if ON_FORMERS:
    from paddleformers.peft import LoRAConfig, LoRAModel
    from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
    from paddleformers.trainer.trainer_utils import get_last_checkpoint
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

    from paddle_qcomm.paddleformers import QCommCallback, QCommTrainer, QCommTrainingArguments
else:
    from paddlenlp.peft import LoRAConfig, LoRAModel
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
    from paddlenlp.trainer.trainer_utils import get_last_checkpoint  # noqa: F401
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    from paddle_qcomm.paddlenlp import QCommCallback, QCommTrainer, QCommTrainingArguments

FORMAT = os.environ.get("CHECKPOINT_FORMAT", "flex" if ON_FORMERS else "plain")
"""Of checkpoints: `plain`, `unified` or `flex`. By default, the trainer's own."""
_numbers = itertools.count()


def in_format(name):
    """The arguments that choose a format of checkpoints."""
    if not ON_FORMERS:
        return {"unified_checkpoint": name == "unified"}
    theirs = "sharding_io" if name == "plain" else f"{name}_checkpoint"
    # It cannot resume from a plain checkpoint whose weights it has converted for Hugging Face.
    unconverted = {"save_to_hf": False} if name == "plain" else {}
    return {"save_checkpoint_format": theirs, "load_checkpoint_format": theirs, **unconverted}


def llama_config(**changes):
    return LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=TOKENS,
        **({"fuse_rms_norm": False} if ON_FORMERS else {}),
        **changes,
    )


def llama(lora=False):
    # Each rank starts from other weights, so a missing broadcast shows.
    paddle.seed(RANK)
    model = LlamaForCausalLM(llama_config())
    if lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=32, lora_alpha=32))
        model.mark_only_lora_as_trainable()
    return model


class HalfModel(nn.Layer):
    """Has bf16 weights and gradients, but computes in fp32, as the CPU build must."""

    def __init__(self):
        super().__init__()
        paddle.seed(RANK)
        self.table = self.create_parameter([256, 512], dtype="bfloat16")
        self.head = self.create_parameter([512, 256], dtype="bfloat16")

    def forward(self, input_ids, labels):
        hidden = nn.functional.embedding(input_ids, self.table.astype("float32"))
        return nn.functional.cross_entropy(hidden @ self.head.astype("float32"), labels)


def settings(**changes):
    return {
        "output_dir": f"output{next(_numbers)}",
        "device": "testdev" if ON_DEVICE else "cpu",
        "max_steps": 8,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "logging_steps": 4,
        "save_strategy": "no",
        "report_to": ["none"],
        "disable_tqdm": True,
        # PaddleNLP's defaults: data parallel, in fp32.
        **({"sharding": "", "amp_master_grad": False} if ON_FORMERS else {}),
        **in_format(FORMAT),
        **changes,
    }


@dataclass(eq=False)
class Watch(TrainerCallback):
    counters: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    gradients: list = field(default_factory=list)

    def on_optimizer_begin(self, args, state, control, model, **kwargs):
        found = [getattr(weight, "main_grad", weight.grad) for weight in model.parameters()]
        self.gradients.append(
            digest(*(one for one in found if one is not None and one._is_initialized()))
        )

    def on_step_end(self, args, state, control, **kwargs):
        if WORLD > 1:
            self.counters.append(wire_bytes())

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.logs.append(dict(logs))

    @property
    def bytes_per_step(self):
        return np.median(np.diff(self.counters))

    @property
    def loss(self):
        return self.logs[-1]["loss"]


def build(door, config="int8", make_model=llama, **changes):
    """A Trainer with qcomm turned on through one door, or the stock one."""
    with paddle.utils.unique_name.guard():  # Optimizer state is saved under generated names.
        model = make_model()
    watch = Watch()
    common = {"model": model, "train_dataset": SAMPLES, "eval_dataset": SAMPLES[:8]}
    if door == "mixin":
        args = QCommTrainingArguments(**settings(**changes), qcomm=config)
        trainer = QCommTrainer(args=args, callbacks=[watch], **common)
    else:
        callbacks = [watch, QCommCallback(config)] if door == "callback" else [watch]
        args = TrainingArguments(**settings(**changes))
        trainer = Trainer(args=args, callbacks=callbacks, **common)
        if door == "add_callback":
            trainer.add_callback(QCommCallback(config))
    trainer.watch = watch
    return trainer


def train(*args, resume=None, **kwargs):
    return finish(build(*args, **kwargs), resume)


def finish(trainer, resume=None):
    with paddle.utils.unique_name.guard():
        trainer.train(resume_from_checkpoint=resume)
    return trainer


def weights(trainer):
    """The digest of the weights, which must be the same on all ranks."""
    (only,) = set(gather(digest(*trainer.model.parameters())))
    return only
