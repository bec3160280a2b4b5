"""PaddleFormers' Trainer: its default sharding on the test device, and data parallel on Gloo."""

import itertools
import pickle

import numpy as np
import paddle
import pytest
from heads import check_rare_tokens
from interface import breaks, describe, released
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddleformers.nn.pp_model import LMHeadPipe
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
from support import WITH_FEEDBACK

from harness.ranks import ON_DEVICE, SAMPLES, TOKENS, digest, gather, wire_bytes
from paddle_qcomm.paddleformers import QCommCallback, QCommTrainer, QCommTrainingArguments

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
tensor_fusion_helper.alignment["testdev"] = 256
ON_THE_DEVICE = {"device": "testdev", "bf16": True, "fp16_opt_level": "O2"}
ON_GLOO = {"device": "cpu", "amp_master_grad": False, "sharding": ""}
ON_GLOO.update(
    dict.fromkeys(["save_checkpoint_format", "load_checkpoint_format"], "unified_checkpoint")
)
_numbers = itertools.count()


class Watch(TrainerCallback):
    def __init__(self):
        self.counters, self.logs = [], []

    def on_step_end(self, args, state, control, **kwargs):
        self.counters.append(wire_bytes())

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs += [dict(logs)] * ("loss" in logs)


def train(door, config="int8", resume=None, **changes):
    settings = {
        **(ON_THE_DEVICE if ON_DEVICE else ON_GLOO),
        "output_dir": f"output{next(_numbers)}",
        "max_steps": 4,
        "logging_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2 if ON_DEVICE else 1,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "report_to": ["none"],
        "disable_tqdm": True,
        **changes,
    }
    if door == "mixin":
        args = QCommTrainingArguments(**settings, qcomm=config)
    else:
        args = TrainingArguments(**settings)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": TOKENS}
    shape = LlamaConfig(
        vocab_size=256, num_hidden_layers=2, num_attention_heads=4, fuse_rms_norm=False, **sizes
    )
    with paddle.utils.unique_name.guard():  # Optimizer state is saved under generated names.
        paddle.seed(0)
        watch = Watch()
        trainer = (QCommTrainer if door == "mixin" else Trainer)(
            model=LlamaForCausalLM(shape),
            args=args,
            train_dataset=SAMPLES,
            callbacks=[watch, *([QCommCallback(config)] if door == "callback" else [])],
        )
        trainer.train(resume_from_checkpoint=resume)
    (trainer.weights,) = set(gather(digest(*trainer.model.parameters())))
    trainer.sent, trainer.log = np.median(np.diff(watch.counters)), watch.logs[-1]
    return trainer


def test_fewer_bytes_for_the_same_loss(backend):
    stock, ours = train("stock"), train("mixin", {"weights": "none"})
    if ON_DEVICE:
        lossless = train("mixin", {"weights": "lossless"})
        assert lossless.weights == ours.weights and lossless.sent < 0.9 * ours.sent
    assert ours.log["loss"] == pytest.approx(stock.log["loss"], rel=0.01)
    assert ours.log["qcomm/ratio"] == pytest.approx(3.88, abs=0.02)
    # Under sharding, half of stock's bytes are parameters.
    gradients = (
        (ours.sent - stock.sent / 2) / (stock.sent / 2) if ON_DEVICE else ours.sent / stock.sent
    )
    assert 0.25 < gradients <= 0.28
    assert type(ours.optimizer).__name__.startswith("Hybrid") == ON_DEVICE
    assert not ON_DEVICE or type(ours.optimizer._inner_opt).__name__ == "DygraphShardingOptimizerV2"
    assert type(pickle.loads(pickle.dumps(ours.args))) is TrainingArguments


def test_resume_is_bit_identical(backend):
    unbroken = train("callback", WITH_FEEDBACK, save_strategy="steps", save_steps=2)
    resumed = train("mixin", WITH_FEEDBACK, f"{unbroken.args.output_dir}/checkpoint-2")
    assert resumed.weights == unbroken.weights


@pytest.mark.skipif(ON_DEVICE, reason="on the device, this job's two ranks are one island")
def test_diloco_resumes_between_outer_steps(backend):
    config = {"diloco": {"local_steps": 3}}
    unbroken = train("callback", config, save_strategy="steps", save_steps=2)
    resumed = train("mixin", config, f"{unbroken.args.output_dir}/checkpoint-2")
    assert resumed.weights == unbroken.weights and unbroken.log["qcomm/ratio"] > 7


@pytest.mark.skipif(ON_DEVICE, reason="fleet is set up for sharding there")
@pytest.mark.parametrize("tokens", [300, 40], ids=["whole", "fewer tokens than the width"])
@pytest.mark.parametrize("is_last_stage", [False, True])
def test_a_head_with_a_row_for_each_token_keeps_its_rare_ones(is_last_stage, tokens, backend):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 4}
    sizes.update(vocab_size=tokens, num_hidden_layers=1)
    shape = LlamaConfig(tie_word_embeddings=False, fuse_rms_norm=False, **sizes)
    paddle.distributed.init_parallel_env()
    # A pipeline's last stage has no embedding, and only numbers for its layers.
    model = paddle.nn.Sequential(LMHeadPipe(shape)) if is_last_stage else LlamaForCausalLM(shape)
    check_rare_tokens(model, model.parameters()[-1], 0, paddle.distributed.get_group(0))


def test_the_released_interface_is_kept(backend):
    assert breaks(released("paddleformers"), describe("paddleformers")) == []
