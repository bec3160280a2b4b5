"""What needs `fleet.init`: unified checkpoints, DPO, sharding on Gloo, and refused modes."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from cpu_stand_ins import separate_gloo_groups
from paddle.distributed import fleet
from paddlenlp.data import default_data_collator
from paddlenlp.trainer import Trainer
from paddlenlp.trl import DPOTrainer, SFTConfig, SFTTrainer

from harness.jobs.fleets import init_fleet
from harness.jobs.training import SAMPLES, TOKENS, Watch, build, llama, settings, train, weights
from paddle_qcomm.paddlenlp import QCommArguments, QCommCallback, QCommMixin

separate_gloo_groups()
fleet.init(is_collective=True)


@dataclass
class Arguments(QCommArguments, SFTConfig):
    pass


def sft(trainer_class, args, callbacks):
    args.max_seq_length, args.dataset_kwargs = TOKENS, {"skip_prepare_dataset": True}
    return trainer_class(
        model=llama(),
        args=args,
        callbacks=callbacks,
        tokenizer=SimpleNamespace(padding_side="right"),
        train_dataset=SAMPLES,
        eval_dataset=SAMPLES[:8],
        data_collator=default_data_collator,
    )


def preference_pairs(samples):
    """The first half of each sample is the chosen answer, and the second the rejected one."""
    batch, half = default_data_collator(samples), TOKENS // 2
    is_chosen = paddle.arange(TOKENS) < half
    return {
        "input_ids": batch["input_ids"],
        "position_ids": paddle.arange(TOKENS).tile([len(samples), 1]),
        "chosen_labels": batch["labels"] * is_chosen.astype("int64"),
        "rejected_labels": batch["labels"] * (~is_chosen).astype("int64"),
        "response_indexs": paddle.to_tensor([[at, 0, half, TOKENS] for at in range(len(samples))]),
    }


def dpo(trainer_class, args, callbacks):
    config = SimpleNamespace(
        loss_type="sigmoid",
        reference_free=False,
        lora=False,
        beta=0.1,
        label_smoothing=0.0,
        pref_loss_ratio=1.0,
        sft_loss_ratio=1.0,
        ref_model_update_steps=-1,
    )
    args.remove_unused_columns, args.prediction_loss_only = False, True
    return trainer_class(
        llama(),
        preference_pairs,
        ref_model=llama(),
        dpo_config=config,
        args=args,
        callbacks=callbacks,
        train_dataset=SAMPLES,
        eval_dataset=SAMPLES[:8],
    )


@pytest.mark.parametrize(("base", "make"), [(SFTTrainer, sft), (DPOTrainer, dpo)])
def test_subclasses_stay_compressed_after_they_evaluate(base, make):
    class Mixed(QCommMixin, base):
        pass

    def run(trainer_class, qcomm, *callbacks):
        args = Arguments(**settings(evaluation_strategy="steps", eval_steps=3), qcomm=qcomm)
        watch = Watch()
        trainer = make(trainer_class, args, [watch, *callbacks])
        trainer.train()
        return np.diff(watch.counters)[-1], watch.loss, weights(trainer)

    stock_bytes, stock_loss, _ = run(base, None)
    for sent, loss, _ in (run(Mixed, "int8"), run(base, None, QCommCallback("int8"))):
        assert 0.25 < sent / stock_bytes <= 0.28
        assert loss == pytest.approx(stock_loss, rel=0.01)


def test_resume_from_a_unified_checkpoint_is_bit_identical():
    saving = {"unified_checkpoint": True, "save_strategy": "steps", "save_steps": 4}
    unbroken = train("mixin", **saving)
    resumed = train("mixin", resume=f"{unbroken.args.output_dir}/checkpoint-4", **saving)
    assert weights(resumed) == weights(unbroken)


def test_a_hybrid_optimizer_does_not_sync_again(monkeypatch):
    create = Trainer.create_optimizer

    def create_hybrid(trainer, *args):
        trainer.optimizer = fleet.distributed_optimizer(create(trainer, *args))

    plain = train("callback", max_grad_norm=0)
    monkeypatch.setattr(Trainer, "create_optimizer", create_hybrid)
    hybrid = train("callback", max_grad_norm=0)
    assert "Hybrid" in type(hybrid.optimizer).__name__
    assert hybrid.watch.bytes_per_step == pytest.approx(plain.watch.bytes_per_step, rel=0.02)


def test_auto_parallel_is_refused():
    trainer = build("callback")
    trainer.args.enable_auto_parallel = True
    with pytest.raises(NotImplementedError, match="cannot compress auto parallel"):
        trainer.callback_handler.callbacks[0].attach(trainer)


def test_sharding_stage_1_on_gloo():
    init_fleet(sharding="stage1")
    stock, ours = (train(door, sharding="stage1") for door in ("stock", "callback"))
    assert 0.3 < ours.watch.bytes_per_step / stock.watch.bytes_per_step <= 0.45
    assert ours.watch.loss == pytest.approx(stock.watch.loss, rel=0.01)
    assert weights(ours) != weights(stock)
