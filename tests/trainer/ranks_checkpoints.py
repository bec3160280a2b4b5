"""Our state in checkpoints, and how ranks agree on the one to resume from."""

import errno
import functools
import os
import pickle
import shutil
import time
import warnings
from pathlib import Path

import paddle.distributed as dist
import pytest
from support import RANK, gather
from training import Trainer, TrainerCallback, TrainingArguments, build, finish, train, weights

import paddle_qcomm as qcomm
from paddle_qcomm.trainer.resume import agree_on_checkpoint

dist.init_parallel_env()
GOLDEN = Path(__file__).parents[1] / "golden" / "trainer_state_v1.safetensors"
CONFIG = {"codec": "int4", "warmup_steps": 1}
SHORT = {"max_steps": 6, "logging_steps": 2, "per_device_train_batch_size": 1}
SAVING = {**SHORT, "save_strategy": "steps", "save_steps": 2}
OWN_FILE = f"qcomm_rank{RANK}_of_2.safetensors"


@functools.cache
def unbroken():
    return train("mixin", CONFIG, **SAVING)


def copy_of_run(target, steps=(2, 4)):
    """For all ranks, or for this one if `target` is its own."""
    source = unbroken().args.output_dir
    if RANK == 0 or "host" in str(target):
        for step in steps:
            shutil.copytree(f"{source}/checkpoint-{step}", f"{target}/checkpoint-{step}")
    dist.barrier()
    return Path(target)


def resume(output, wish=True, config=CONFIG, door="mixin", **changes):
    trainer = build(door, config, **{**SHORT, "output_dir": str(output), **changes})
    finish(trainer, wish if isinstance(wish, (bool, type(None))) else str(wish))
    trainer.first_step = SHORT["max_steps"] - len(trainer.watch.counters)
    return trainer


def cut_short(folder, previous_step):
    if RANK == 1:
        file = folder / OWN_FILE
        file.rename(file.with_suffix(f".after{previous_step}.unfinished"))
    dist.barrier()


@pytest.fixture
def host(monkeypatch, request):
    """A folder that stands for this rank's own disk."""
    monkeypatch.setenv("PADDLE_RANK_IN_NODE", "0")
    return Path(f"host{RANK}", request.node.name)


def test_the_state_is_whole_and_the_statistics_go_on(capsys):
    resumed = resume(copy_of_run("going-on"), save_strategy="steps", save_steps=2)
    assert (resumed.first_step, weights(resumed)) == (4, weights(unbroken()))
    ours, theirs = (
        qcomm.unpack(Path(one.args.output_dir, "checkpoint-6", OWN_FILE).read_bytes())
        for one in (resumed, unbroken())
    )
    assert ours["step"] == ours["stats"]["steps"] == 6 and ours["config"]["codec"] == "int4"
    assert ours["stats"]["bytes_sent"] == theirs["stats"]["bytes_sent"] > 0
    assert resumed.watch.logs[-1]["qcomm/ratio"] == unbroken().watch.logs[-1]["qcomm/ratio"]


def test_the_golden_file():
    output = copy_of_run("golden", [4])
    (output / "checkpoint-4" / OWN_FILE).unlink()
    with pytest.warns(UserWarning, match="start from zero"):
        without = weights(resume(output))
    shutil.copy(GOLDEN, output / "checkpoint-4" / OWN_FILE)
    assert weights(resume(output, **SAVING)) != without
    state = qcomm.unpack((output / "checkpoint-6" / OWN_FILE).read_bytes())
    assert state["stats"]["steps"] == 1002


@pytest.mark.parametrize("named", [False, True])
def test_a_save_that_was_cut_short_is_passed_over(named):
    output = copy_of_run(f"cut-{named}")
    cut_short(output / "checkpoint-4", 2)
    with pytest.warns(UserWarning, match=r"resumes from step 2.*step 4 unfinished"):
        resumed = resume(output, output / "checkpoint-4" if named else True, **SAVING)
    assert (resumed.first_step, weights(resumed)) == (2, weights(unbroken()))
    assert not list(output.glob("*/*.unfinished"))


def test_only_a_first_save_that_was_cut_short_starts_from_the_beginning():
    first, later = copy_of_run("first", [2]), copy_of_run("later", [4])
    cut_short(first / "checkpoint-2", 0)
    cut_short(later / "checkpoint-4", 2)
    with pytest.warns(UserWarning, match="starts from the beginning"):
        assert weights(resume(first)) == weights(unbroken())
    with pytest.raises(ValueError, match=r"no checkpoint that all.*ranks 0, 1: step 4 unfinished"):
        resume(later)


@pytest.mark.parametrize("wish", [True, "typo/checkpoint-40"])
def test_nothing_to_resume_from(wish):
    copy_of_run(f"typo{wish is True or ''}")
    with pytest.raises(ValueError, match="ranks 0, 1: no checkpoint"):
        resume("empty", wish)


def test_hosts_whose_newest_differ_take_the_first_hosts(host):
    copy_of_run(host, [2, 4] if RANK else [2])
    with pytest.warns(UserWarning, match="rank 0: step 2; rank 1: step 2, step 4"):
        resumed = resume(host, host / f"checkpoint-{4 if RANK else 2}")
    assert (resumed.first_step, weights(resumed)) == (2, weights(unbroken()))


def test_an_old_checkpoint_on_a_spare_host_holds_no_one_back(host):
    copy_of_run(host, [2] if RANK else [4])
    with pytest.warns(UserWarning) as caught:
        assert resume(host).first_step == 4
    assert any("rank 0: step 4; rank 1: step 2" in str(one.message) for one in caught)


def test_with_experts_every_host_must_have_the_step(host):
    copy_of_run(host, [2] if RANK else [2, 4])
    args = build("stock", output_dir=str(host), use_expert_parallel=True).args
    with pytest.warns(UserWarning, match="resumes from step 2"):
        assert agree_on_checkpoint(args, True) == str(host / "checkpoint-2")


def test_without_the_first_hosts_files_all_stop_with_one_message(host):
    copy_of_run(host, [2] if RANK else [])
    with pytest.raises(ValueError, match="rank 0: no checkpoint; rank 1: step 2") as raised:
        resume(host)
    assert len(set(gather(str(raised.value)))) == 1


def test_an_empty_folder_is_no_checkpoint():
    output = copy_of_run("failed-copy", [2])
    (output / "checkpoint-500").mkdir(exist_ok=True)
    with pytest.raises(ValueError, match="no checkpoint"):
        resume(output, output / "checkpoint-500")


def test_a_step_is_saved_once(monkeypatch):
    class Again(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_save = True

    def save_model(trainer, *args, **kwargs):
        steps.append(trainer.state.global_step)
        stock(trainer, *args, **kwargs)

    stock, steps, trainer = Trainer.save_model, [], build("mixin", CONFIG, **SAVING)
    monkeypatch.setattr(Trainer, "save_model", save_model)
    trainer.add_callback(Again())
    finish(trainer)
    assert steps == [2, 4, 6]


def test_hosts_on_one_disk_delete_in_turns(monkeypatch):
    def save(trainer, *args, **kwargs):
        stock(trainer, *args, **kwargs)
        trainer._rotate_checkpoints()  # As each host does under sharding.

    def rotate(trainer, **kwargs):
        start = time.monotonic()
        time.sleep(0.05)
        spans.append((start, time.monotonic()))

    stock, spans = Trainer._save_checkpoint, []
    monkeypatch.setattr(Trainer, "_save_checkpoint", save)
    monkeypatch.setattr(Trainer, "_rotate_checkpoints", rotate)
    resume("one-disk", None, **{**SAVING, "max_steps": 2})
    first, second = gather(spans)
    assert first[-1][1] <= second[0][0]


def test_a_new_host_gets_all_but_its_error_feedback(host):
    copy_of_run(host, [] if RANK else [4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = resume(host)
    assert resumed.first_step == 4 and weights(resumed)
    assert any("start from zero" in str(one.message) for one in caught) == (RANK == 1)


def test_each_host_keeps_only_the_newest_checkpoint(host):
    resume(host, None, save_total_limit=1, **SAVING)
    dist.barrier()
    assert (
        [file.parent.name for file in host.glob("*/qcomm*")] == os.listdir(host) == ["checkpoint-6"]
    )


def test_nothing_is_deleted_before_every_rank_has_saved(monkeypatch):
    def rotate(trainer, *args, **kwargs):
        newest = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
        seen.append(sorted(file.suffix for file in newest.glob("qcomm*")))
        return stock(trainer, *args, **kwargs)

    stock, seen = Trainer._rotate_checkpoints, []
    monkeypatch.setattr(Trainer, "_rotate_checkpoints", rotate)
    resume("rotating", None, save_total_limit=1, **SAVING)
    assert RANK or seen == [[".safetensors"] * 2] * 6


def test_a_full_disk_on_one_rank_is_named_on_all_and_costs_no_checkpoint(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    output = copy_of_run("full", [2])
    if RANK == 1:
        monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ValueError, match=r"cannot save. rank 1: .*No space left"):
        resume(output, save_total_limit=1, **SAVING)
    monkeypatch.undo()
    with pytest.warns(UserWarning, match="resumes from step 2"):
        assert weights(resume(output)) == weights(unbroken())


def test_a_stock_checkpoint_resumes_with_us_and_ours_with_stock():
    class WithoutUs(pickle.Unpickler):
        def find_class(self, module, name):
            assert "qcomm" not in module
            return super().find_class(module, name)

    stock = train("stock", **{**SAVING, "max_steps": 4})
    with pytest.warns(UserWarning, match="error feedback and statistics start from zero"):
        assert resume(stock.args.output_dir).first_step == 4
    output = copy_of_run("to-stock")
    assert resume(output, output / "checkpoint-4", door="stock").first_step == 4
    with (output / "checkpoint-4/training_args.bin").open("rb") as file:
        assert type(WithoutUs(file).load()) is TrainingArguments


def test_another_world_size():
    output = copy_of_run("from-four", [4])
    file = output / "checkpoint-4" / OWN_FILE
    file.rename(file.with_name(f"qcomm_rank{RANK}_of_4.safetensors"))
    dist.barrier()
    with pytest.warns(UserWarning, match="start from zero, as the checkpoint is from 4 ranks"):
        assert resume(output).first_step == 4


def test_another_codec_or_bucket_size(capsys):
    output = copy_of_run("changed", [4])
    assert weights(resume(output, config={**CONFIG, "bucket_mb": 0.1})) == weights(unbroken())
    told = "bucket_mb was 25.0 and is 0.1; the statistics are kept, and error feedback is kept"
    assert RANK or told in capsys.readouterr().out.replace("25 ", "25.0 ")
    with pytest.warns(UserWarning, match="drops the saved error feedback"):
        assert resume(output, config={**CONFIG, "codec": "int8"}).first_step == 4
    assert RANK or "codec was int4 and is int8" in capsys.readouterr().out


def test_a_folder_of_weights_is_left_to_the_trainer():
    unbroken().save_model("weights")
    dist.barrier()
    resumed = resume("from-weights", "weights", ignore_load_lr_and_optim=True, learning_rate=0)
    assert (resumed.first_step, weights(resumed)) == (0, weights(unbroken()))
