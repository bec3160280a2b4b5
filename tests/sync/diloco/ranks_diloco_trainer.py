"""DiLoCo in PaddleNLP's Trainer."""

import functools
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle.distributed as dist
import pytest
from paddlenlp.trainer import TrainerCallback

import paddle_qcomm as qcomm
from harness.jobs.training import build, finish, train, weights
from harness.ranks import RANK, digest, gather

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


@pytest.mark.parametrize("version", [2, 3])
def test_a_resumed_run_keeps_the_settings_of_its_checkpoint(version, capsys):
    trainer, _ = unbroken(2)
    checkpoint = Path(trainer.args.output_dir, "checkpoint-2")
    file = checkpoint / f"qcomm_rank{RANK}_of_2.safetensors"
    state = qcomm.unpack(original := file.read_bytes(), "numpy")
    if version == 2:  # It had them only in the file's config.
        del state["diloco"]["settings"]
        state["diloco"]["version"] = 2
        file.write_bytes(qcomm.pack(state, "none"))
    config = {"codec": "int4", "diloco": True}
    resumed = train("mixin", config, resume=str(checkpoint), max_steps=7)
    file.write_bytes(original)
    assert weights(resumed) == weights(trainer)
    told = capsys.readouterr().out
    assert "another config" not in told
    assert RANK or "DiLoCo keeps the saved run's local_steps = 4, fragments = 2" in told


class FirstWeights(TrainerCallback):
    """Notes the weights of the first forward pass."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        def note(*inputs):
            self.weights = {name: weight.numpy() for name, weight in model.named_parameters()}
            hook.remove()

        hook = model.register_forward_pre_hook(note)


def test_a_rank_without_its_file_starts_from_the_anchor():
    folder = Path(unbroken(1)[0].args.output_dir, "checkpoint-2")
    saved = qcomm.unpack((folder / "qcomm_rank0_of_2.safetensors").read_bytes(), "numpy")["diloco"]
    if RANK == 1:
        (folder / "qcomm_rank1_of_2.safetensors").unlink()
    trainer = build("callback", diloco(), max_steps=3)
    trainer.add_callback(first := FirstWeights())
    with (
        pytest.warns(UserWarning, match="rank 1 has no state of its own") if RANK else nullcontext()
    ):
        assert weights(finish(trainer, str(folder)))
    np.testing.assert_equal(
        first.weights, saved["anchors"] if RANK else saved["replica"]["weights"]
    )


def test_without_any_state_all_start_anew_from_the_model():
    folder = Path(unbroken(1)[0].args.output_dir, "checkpoint-4")
    (folder / f"qcomm_rank{RANK}_of_2.safetensors").unlink()
    dist.barrier()
    with pytest.warns(UserWarning, match=f"finds no state for rank {RANK}"):
        assert weights(train("callback", diloco(), resume=str(folder), max_steps=5))


def test_early_stopping_ends_with_a_sync():
    trainer = build("callback", diloco(), recompute=True, gradient_accumulation_steps=2)
    trainer.add_callback(differences := Differences(stop_at=2))
    assert weights(finish(trainer)) and differences.at_steps == [True, True]
