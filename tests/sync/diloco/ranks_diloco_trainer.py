"""DiLoCo in PaddleNLP's Trainer."""

import functools
from pathlib import Path

import paddle.distributed as dist
import pytest
from paddlenlp.trainer import TrainerCallback
from support import RANK, digest, gather
from training import build, finish, train, weights

dist.init_parallel_env()
SAVING = {"max_steps": 7, "save_strategy": "steps", "save_steps": 2}


def diloco(**settings):
    return {"codec": "int4", "diloco": {"local_steps": 4, **settings}}


class Differences(TrainerCallback):
    def __init__(self, stop_at=None):
        self.at_steps, self.stop_at = [], stop_at

    def on_step_end(self, args, state, control, model, **kwargs):
        self.at_steps.append(len(set(gather(digest(*model.parameters())))) > 1)
        control.should_training_stop |= state.global_step == self.stop_at


@functools.cache
def unbroken(fragments):
    trainer = build("mixin", diloco(fragments=fragments), **SAVING)
    trainer.add_callback(differences := Differences())
    return finish(trainer), differences.at_steps


def test_ranks_differ_between_outer_steps_and_end_the_same():
    trainer, differ = unbroken(1)
    assert differ == [True, True, True, False, True, True, False]
    assert trainer.watch.logs[-1]["qcomm/ratio"] == pytest.approx(4 * 32 / 4.25, rel=0.02)
    assert 0.05 < trainer.watch.logs[-1]["qcomm/error"] < 0.2


@pytest.mark.parametrize(("fragments", "door"), [(1, "callback"), (2, "add_callback")])
def test_a_resume_between_outer_steps_is_bit_identical(fragments, door):
    trainer, _ = unbroken(fragments)
    checkpoint = f"{trainer.args.output_dir}/checkpoint-6"
    options = dict(SAVING)
    if hasattr(trainer.args, "offload_optim"):  # PaddleNLP 2.8.1 lacks it.
        options["offload_optim"] = fragments == 2
    resumed = train(door, diloco(fragments=fragments), resume=checkpoint, **options)
    assert weights(resumed) == weights(trainer)


def test_without_one_ranks_state_all_start_anew_from_the_first_ranks_weights():
    folder = Path(unbroken(1)[0].args.output_dir, "checkpoint-2")
    if RANK == 1:
        (folder / "qcomm_rank1_of_2.safetensors").unlink()
    with pytest.warns(UserWarning, match="DiLoCo starts anew|anchors, outer momentum"):
        assert weights(train("callback", diloco(), resume=str(folder), max_steps=4))


def test_early_stopping_ends_with_a_sync():
    trainer = build("callback", diloco(), recompute=True, gradient_accumulation_steps=2)
    trainer.add_callback(differences := Differences(stop_at=2))
    assert weights(finish(trainer)) and differences.at_steps == [True, True]
