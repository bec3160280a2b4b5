import functools
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest
from codec_limits import EVERY_CODEC
from paddle import nn
from paddlenlp.trainer import TrainerCallback
from support import WITH_FEEDBACK

import paddle_qcomm as qcomm
from harness.jobs.training import build, train, weights
from harness.ranks import RANK, gather

dist.init_parallel_env()


@functools.cache
def stock(steps):
    return train("stock", max_steps=steps).watch


@pytest.mark.parametrize("codec", EVERY_CODEC)
def test_every_codec_trains_on_its_share_of_the_bytes(codec):
    steps = 40 if codec in ("int4", "adaptive") else 4
    config = {"rules": [{"match": "*", "codec": codec}]}  # So no finer one stands in for it.
    trainer, reference = train("mixin", config, max_steps=steps), stock(steps)
    ratio = trainer.watch.bytes_per_step / reference.bytes_per_step
    assert ratio == pytest.approx(qcomm.get_codec(codec).bits / 32, rel=0.1)
    assert trainer.watch.loss == pytest.approx(reference.loss, rel=0.02)
    assert weights(trainer)


SAVING = {"save_strategy": "steps", "save_steps": 4}


@pytest.mark.parametrize(("door", "codec"), [("callback", WITH_FEEDBACK), ("mixin", "adaptive")])
def test_resume_with_error_feedback(door, codec):
    unbroken = train(door, codec, **SAVING)
    checkpoint = f"{unbroken.args.output_dir}/checkpoint-4"
    assert weights(train(door, codec, resume=checkpoint)) == weights(unbroken)
    assert "_save_checkpoint" not in vars(unbroken)
    file = Path(checkpoint, "qcomm_rank1_of_2.safetensors")
    if RANK == 1:
        file.write_bytes(file.read_bytes()[:-1])
    dist.barrier()
    with pytest.raises(ValueError, match=r"rank 1: .*qcomm_rank1_of_2\.safetensors: .* truncated"):
        train(door, codec, resume=checkpoint)
    Path(checkpoint, f"qcomm_rank{RANK}_of_2.safetensors").unlink()
    with pytest.warns(UserWarning, match="error feedback and statistics start from zero"):
        assert weights(train(door, codec, resume=checkpoint)) != weights(unbroken)


class PassAmaxBack(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, values, amax_history):
        context.amax = values.abs().max().reshape([1])
        return values * 1

    @staticmethod
    def backward(context, gradient):
        return gradient, context.amax


class WithAmax(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 256)
        self.amax_history = self.create_parameter([1])
        self.seen = []

    def forward(self, input_ids, labels):
        hidden = self.table(input_ids) * input_ids.astype("float32").mean()
        self.seen.append(hidden.abs().max().item())
        return nn.functional.cross_entropy(PassAmaxBack.apply(hidden, self.amax_history), labels)


def test_a_maximum_is_divided_by_neither_ranks_nor_micro_batches():
    class Check(TrainerCallback):
        def on_optimizer_begin(self, args, state, control, model, **kwargs):
            results.append((model.amax_history.grad.item(), max(gather(max(model.seen[-3:])))))

    results, config = [], {"rules": [{"match": "amax_history", "codec": "fp32_max_grad"}]}
    trainer = build("mixin", config, WithAmax, gradient_accumulation_steps=3, max_steps=3)
    trainer.add_callback(Check())
    trainer.train()
    assert len(set(results)) == 3 and all(got == expected for got, expected in results)
