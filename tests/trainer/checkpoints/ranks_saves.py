"""What a save leaves on disk at each moment, and when it deletes older checkpoints.

It runs on each trainer, and `CHECKPOINT_FORMAT` chooses the format. With `EVERY_MOMENT`, it resumes
from all the moments of a save, and not from a few.
"""

import errno
import os
import shutil
import time
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest
from checkpoint_jobs import (
    CONFIG,
    OWN_FILE,
    SAVING,
    copy_of_run,
    own_disk,
    resume,
    unbroken,
)
from disk_moments import moments_of

from harness.jobs.training import (
    ON_FORMERS,
    Trainer,
    TrainerCallback,
    build,
    finish,
    get_last_checkpoint,
    weights,
)
from harness.ranks import OLD_PADDLE, RANK, gather
from paddle_qcomm.trainer.checkpoints.folders import spare_for

WITH_BEST = {"metric_for_best_model": "loss", "greater_is_better": False}


class SaveAgain(TrainerCallback):
    """Stops after a step, and saves once more at the epoch's end, as early stopping may."""

    def __init__(self, last_step=6, evaluates=False):
        self.last_step, self.evaluates = last_step, evaluates

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.last_step

    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_save, control.should_evaluate = True, self.evaluates


@pytest.fixture
def host(monkeypatch, request):
    return own_disk(monkeypatch, request)


def job_in(output, *callbacks, **changes):
    trainer = build("mixin", CONFIG, **{**SAVING, "output_dir": str(output), **changes})
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def some_of(moments):
    assert len(moments) > 10
    return moments if "EVERY_MOMENT" in os.environ else moments[len(moments) // 2 :][:1]


def is_complete(folder):
    return len(list(folder.glob("qcomm*.safetensors"))) == 2 and not list(
        folder.glob("*.unfinished")
    )


def resume_as_a_script_does(output, **changes):
    wish = get_last_checkpoint(str(output))
    dist.barrier()
    return resume(output, wish, **changes)


@pytest.mark.parametrize("step", [2, 4], ids=["first", "later"])
def test_a_kill_at_any_moment_of_a_save_costs_no_checkpoint(step):
    output = copy_of_run(f"saving-{step}", range(2, step, 2))
    trainer = job_in(output, SaveAgain(step), save_total_limit=1)
    with moments_of(output) as moments:
        finish(trainer, step > 2 or None)
    assert [is_complete(moments[at] / f"checkpoint-{step}") for at in (0, -1)] == [False, True]
    for disk in some_of(moments):
        newest = step if is_complete(disk / f"checkpoint-{step}") else step - 2
        resumed = resume_as_a_script_does(disk, **SAVING)
        assert (resumed.first_step, weights(resumed)) == (newest, weights(unbroken())), disk
        if newest < step:  # What the killed save left must not spoil the one that took its place.
            again = resume(disk, disk / f"checkpoint-{step}")
            assert (again.first_step, weights(again)) == (step, weights(unbroken())), disk


def test_a_kill_at_any_moment_of_a_second_save_costs_no_checkpoint():
    class Note(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if RANK == 0 and state.best_metric is None:
                (output / "checkpoint-4/notes.txt").write_text("the user's")
            dist.barrier()

    output = copy_of_run("twice", [2])
    trainer = job_in(output, SaveAgain(4, evaluates=True), Note(), save_total_limit=1, **WITH_BEST)
    with moments_of(output) as moments:
        finish(trainer, True)
    assert trainer.state.best_model_checkpoint == str(output / "checkpoint-4")
    assert os.listdir(output) == ["checkpoint-4"] and (output / "checkpoint-4/notes.txt").exists()
    first = next(at for at, disk in enumerate(moments) if list(disk.glob("*/notes.txt")))
    for disk in some_of(moments[first + 1 :]):
        resumed = resume_as_a_script_does(disk)
        assert (resumed.first_step, weights(resumed)) == (4, weights(unbroken())), disk
        assert [folder.name for folder in disk.glob("checkpoint-*")] == ["checkpoint-4"], disk
        assert (disk / "checkpoint-4/notes.txt").read_text() == "the user's"
        assert not list(disk.glob("*.trash")), disk


@pytest.mark.parametrize("second_host", ["unfinished", "between two names", "complete"])
def test_hosts_resume_from_the_same_of_two_saves(second_host, host):
    folder = copy_of_run(host, [4]) / "checkpoint-4"
    (folder / "which").write_text("first")
    if RANK == 0 or second_host != "between two names":
        folder.rename(spare_for(folder))
    if second_host != "between two names":
        shutil.copytree(spare_for(folder), folder)
        (folder / "which").write_text("second")
    if RANK == 1 and second_host == "unfinished":
        (folder / OWN_FILE).rename((folder / OWN_FILE).with_suffix(".after4.unfinished"))
    assert resume_as_a_script_does(host).first_step == 4
    assert os.listdir(host) == ["checkpoint-4"]
    assert (folder / "which").read_text() == ("second" if second_host == "complete" else "first")


def test_a_disk_that_renames_no_folders(monkeypatch):
    def rename(path, target):
        if path.is_dir():
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return stock(path, target)

    stock, output = Path.rename, copy_of_run("no-renames")
    monkeypatch.setattr(Path, "rename", rename)
    trainer = job_in(output, SaveAgain(4, evaluates=True), **WITH_BEST)
    with pytest.raises(ValueError, match="cannot keep a checkpoint while its step is saved again"):
        finish(trainer, str(output / "checkpoint-2"))
    resumed = resume(output)
    assert (resumed.first_step, weights(resumed)) == (4, weights(unbroken()))


def test_what_a_killed_save_left_does_not_spoil_the_next(host):
    """Its ranks were on other hosts, and one died as it wrote a flex checkpoint's metadata."""
    folder = copy_of_run(host) / "checkpoint-4"
    (folder / f"qcomm_rank{1 - RANK}_of_2.after2.unfinished").touch()
    for metadata in folder.glob("*/*.metadata"):
        metadata.write_bytes(metadata.read_bytes()[:100])
        metadata.with_suffix(".metadata.lock").touch()
    with pytest.warns(UserWarning, match="resumes from step 2"):
        finish(job_in(host, SaveAgain(4)), True)
    resumed = resume(host)
    assert (resumed.first_step, weights(resumed)) == (4, weights(unbroken()))


@pytest.mark.skipif(not ON_FORMERS, reason="PaddleNLP has no such callback")
def test_a_moving_average_is_saved_into_a_folder_that_is_ready_and_marked(monkeypatch):
    from paddleformers.trainer.utils.zero_cost_checkpoint import NonZCCEMACallback

    class Average:
        """It saves as PaddleFormers' own buffer does, which needs a GPU."""

        def ema_accumulate(self, *args):
            pass

        def save(self, step):
            marks.append(sorted(file.name for file in folder.glob("*.unfinished")))
            dist.save_state_dict({"average": paddle.ones([4])}, str(folder / "ema_state"))

    output, marks = copy_of_run("average", [2]), []
    folder = output / "checkpoint-4"
    (folder / "ema_state").mkdir(parents=True, exist_ok=True)
    for name in ("qcomm_rank0_of_4.after2.unfinished", "ema_state/0.metadata.lock"):
        (folder / name).touch()
    dist.barrier()
    trainer = job_in(output, SaveAgain(4))
    trainer.add_callback(NonZCCEMACallback(Average()))
    # The Trainer sets this only for its own buffer.
    monkeypatch.setattr(type(trainer.state), "loss", 0.0, raising=False)
    with pytest.warns(UserWarning, match="resumes from step 2"):
        finish(trainer, True)
    assert marks == [[f"qcomm_rank{rank}_of_2.after2.unfinished" for rank in range(2)]]
    assert is_complete(folder) and (folder / "ema_state/0.metadata").exists()


def test_all_is_on_disk_before_the_checkpoint_counts_and_before_any_is_deleted(monkeypatch):
    def note(kind, stock, path_of):
        def call(first, *args, **kwargs):
            path, start = path_of(first), time.monotonic()
            state = set(os.listdir(path)) if path.is_dir() else path.stat().st_size
            result = stock(first, *args, **kwargs)
            events.append((kind, path, state, start))
            return result

        return call

    def last(kind):
        return max(when for other, _, _, when in everyones if other == kind)

    output, events = copy_of_run("power-cut", [2]).resolve(), []
    folder = output / "checkpoint-4"
    opened = note("flush", os.fsync, lambda number: Path(os.readlink(f"/proc/self/fd/{number}")))
    monkeypatch.setattr(os, "fsync", opened)
    monkeypatch.setattr(Path, "replace", note("complete", Path.replace, Path))
    monkeypatch.setattr(
        Trainer,
        "_rotate_checkpoints",
        note("delete", Trainer._rotate_checkpoints, lambda trainer: output),
    )
    finish(job_in(output, SaveAgain(4), save_total_limit=1), True)
    everyones = [event for told in gather(events) for event in told]
    flushes = [event[1:] for event in everyones if event[0] == "flush"]
    in_time = [(path, state) for path, state, when in flushes if when < last("complete")]
    assert os.listdir(output) == ["checkpoint-4"] and any(path == output for path, _ in in_time)
    for path in folder.rglob("*"):
        written = path.with_suffix(".after2.unfinished") if "qcomm" in path.name else path
        states = [state for other, state in in_time if other == written]
        if path.is_dir():
            assert any(state >= set(os.listdir(path)) for state in states), path
        else:
            assert path.stat().st_size in states, path
    deleted = min(when for kind, _, _, when in everyones if kind == "delete")
    assert (folder, set(os.listdir(folder))) in [
        (path, state) for path, state, when in flushes if when < deleted
    ]


def test_an_unfinished_checkpoint_is_deleted_before_a_complete_one():
    output = copy_of_run("passed-over")
    if RANK == 0:
        (output / "checkpoint-4/qcomm_rank0_of_2.after2.unfinished").touch()
    dist.barrier()
    with pytest.warns(UserWarning, match="resumes from step 2"):
        finish(job_in(output, SaveAgain(3), save_steps=3, save_total_limit=2), True)
    assert sorted(os.listdir(output)) == ["checkpoint-2", "checkpoint-3"]


def test_a_step_is_saved_once(monkeypatch):
    def save_model(trainer, *args, **kwargs):
        steps.append(trainer.state.global_step)
        stock(trainer, *args, **kwargs)

    stock, steps, trainer = Trainer.save_model, [], build("mixin", CONFIG, **SAVING)
    monkeypatch.setattr(Trainer, "save_model", save_model)
    trainer.add_callback(SaveAgain())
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


def is_stocks_remnant(folder):
    return ON_FORMERS and os.listdir(folder) == [f"rng_state_{RANK}.pth"]


def test_each_host_keeps_only_the_newest_checkpoint(host):
    resume(host, None, save_total_limit=1, **SAVING)
    dist.barrier()
    # PaddleFormers leaves its own random states on a host where it saves nothing else.
    folders = [folder for folder in host.iterdir() if not is_stocks_remnant(folder)]
    assert [file.parent for file in host.glob("*/qcomm*")] == folders == [host / "checkpoint-6"]


def test_nothing_is_deleted_before_every_rank_has_saved(monkeypatch):
    def rotate(trainer, *args, **kwargs):
        newest = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
        seen.append(sorted(file.suffix for file in newest.glob("qcomm*")))
        return stock(trainer, *args, **kwargs)

    stock, seen = Trainer._rotate_checkpoints, []
    monkeypatch.setattr(Trainer, "_rotate_checkpoints", rotate)
    resume("rotating", None, save_total_limit=1, **SAVING)
    calls_for_a_save = 1 if OLD_PADDLE else 2  # Later trainers also rotate a folder of signals.
    assert RANK or seen == [[".safetensors"] * 2] * 3 * calls_for_a_save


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
