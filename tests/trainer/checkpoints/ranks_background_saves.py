"""Each kind of asynchronous save that the installed trainer has, in stage 1 on the test device."""

import functools
import multiprocessing
import os
import shutil
import time
from pathlib import Path

import paddle
import paddle.distributed as dist
import pytest
from held_writes import ORDER, Held
from support import WITH_FEEDBACK

from harness.jobs.training import ON_FORMERS, TrainerCallback, build, finish, in_format, weights
from harness.ranks import OLD_PADDLE, RANK, gather

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["numba"], indirect=True),
]
TRAINER = f"{'paddleformers' if ON_FORMERS else 'paddlenlp'}.trainer"
JOB = {"sharding": "stage1", "max_steps": 7, "logging_steps": 1, "per_device_train_batch_size": 1}
# In fp32, PaddleFormers can neither split parameters nor clip sharded gradients.
JOB.update({"split_param": False, "max_grad_norm": 0} if ON_FORMERS else {})
SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
UNIFIED = {**in_format("unified"), "unified_checkpoint_config": "async_save"}
# For each kind: its arguments, and the function that writes a file, with the path's position.
if OLD_PADDLE:
    KINDS = {"unified": (UNIFIED, ("plugins.unified_checkpoint", "safe_save_file", 1))}
else:
    KINDS = {
        "unified": (UNIFIED, ("unified_checkpoint.async_handler", "safe_save_file", 1)),
        "use_async_save": (
            {**in_format("plain"), "load_sharded_model": ON_FORMERS, "use_async_save": True},
            ("utils.async_save", "_save_optimizer", 2),
        ),
    }
if ON_FORMERS:
    KINDS["zero_cost"] = in_format("flex"), None


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    if writer := KINDS[request.param][1]:
        module, name, path_at = f"{TRAINER}.{writer[0]}", *writer[1:]
        monkeypatch.setattr(f"{module}.{name}", Held(module, name, path_at))
    # The CPU build has no pinned memory, to which `use_async_save` copies.
    monkeypatch.setattr(paddle.Tensor, "pin_memory", lambda tensor: tensor.cpu())
    monkeypatch.setenv("FLAGS_selected_gpus", str(RANK))
    yield request.param
    order_writers(None)
    # After a failure, the trainers' processes would keep this one from exiting.
    while _trainers:
        if saver := getattr(_trainers.pop(), "_async_optimizer_saver", None):
            saver.pool.terminate()
    for process in multiprocessing.active_children():
        process.kill()


_trainers = []


def order_writers(order):
    if RANK == 0 and order:
        ORDER.with_suffix(".new").write_text(order)
        ORDER.with_suffix(".new").rename(ORDER)
    elif RANK == 0:
        ORDER.unlink(missing_ok=True)


class AtStepEnd(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step)


def saving_job(kind, output, action=lambda step: None, **changes):
    settings = {**JOB, **SAVING, **KINDS[kind][0], "output_dir": str(output), **changes}
    _trainers.append(trainer := build("mixin", WITH_FEEDBACK, **settings))
    trainer.add_callback(AtStepEnd(action))
    if kind == "zero_cost":
        import zero_cost_stand_ins

        zero_cost_stand_ins.turn_on(trainer)
    return trainer


def resume(kind, output):
    """The first step, and the weights at the end."""
    formats = {**KINDS[kind][0], "unified_checkpoint_config": ""}
    formats.pop("use_async_save", None)
    trainer = finish(build("mixin", WITH_FEEDBACK, **JOB, **formats, output_dir=str(output)), True)
    return JOB["max_steps"] - len(trainer.watch.counters), weights(trainer)


@functools.cache
def unbroken():
    return weights(finish(build("mixin", WITH_FEEDBACK, **JOB)))


def steps_in(output):
    """Those that are complete, and those that are unfinished."""
    folders = {int(folder.name.partition("-")[2]): folder for folder in output.glob("checkpoint-*")}
    unfinished = {step for step, folder in folders.items() if list(folder.glob("*.unfinished"))}
    return sorted(folders.keys() - unfinished), sorted(unfinished)


def wait_until_complete(output, step):
    deadline = time.monotonic() + 120
    while step not in steps_in(output)[0]:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_training_goes_on_and_the_checkpoint_counts_once_it_is_written(kind):
    def at_step_end(step):
        if step == 5:
            wait_until_complete(output, 2)
            time.sleep(0.7)  # Time for a rank that would wrongly take its part for written.
            seen.append(steps_in(output))
            if RANK == 0:
                shutil.copytree(output, killed, ignore=shutil.ignore_patterns(".tmp*"))
            dist.barrier()
            order_writers(None)
            wait_until_complete(output, 4)
            os.utime(output / "checkpoint-2")  # As a job does that writes its scores there.
            dist.barrier()
        if step == 6:
            seen.append(steps_in(output))
            dist.barrier()

    output, killed, seen = Path(kind), Path(f"{kind}-killed"), []
    order_writers("wait checkpoint-4/optimizer*")
    trainer = finish(saving_job(kind, output, at_step_end))
    seen.append(steps_in(output))
    if kind == "zero_cost":  # It deletes none.
        assert seen == [([2], [4]), ([2, 4], []), ([2, 4, 6], [])]
    else:
        assert seen == [([2], [4]), ([4], []), ([6], [])]
    assert weights(trainer) == unbroken()
    with pytest.warns(UserWarning, match="resumes from step 2"):
        assert resume(kind, killed) == (2, unbroken())
    assert resume(kind, output) == (6, unbroken())


def test_a_writer_that_dies_is_named_on_all_ranks_and_costs_no_checkpoint(kind):
    def at_step_end(step):
        if step == 3:
            wait_until_complete(output, 2)

    output = Path(f"{kind}-dying")
    order_writers("die checkpoint-4/optimizer*")
    with pytest.raises(ValueError, match=r"cannot save.*checkpoint-4: the process") as raised:
        finish(saving_job(kind, output, at_step_end))
    assert len(set(gather(str(raised.value)))) == 1
    complete, unfinished = steps_in(output)
    assert (complete[0], unfinished[0]) == (2, 4)


@pytest.mark.parametrize("kind", ["unified"], indirect=True)
def test_a_save_that_is_under_way_when_training_fails_still_counts(kind):
    def at_step_end(step):
        if step == 3:
            order_writers(None)
            raise RuntimeError("out of memory")

    order_writers("wait checkpoint-2/optimizer*")
    with pytest.raises(RuntimeError, match="out of memory"):
        finish(saving_job(kind, output := Path("failing"), at_step_end))
    dist.barrier()
    assert steps_in(output) == ([2], [])


@pytest.mark.parametrize("kind", ["unified"], indirect=True)
def test_a_folder_that_a_callback_makes_early_does_not_push_out_the_checkpoint(kind):
    def at_step_end(step):
        if step == 4:
            wait_until_complete(output, 2)
            dist.barrier()
            (output / "checkpoint-4").mkdir(exist_ok=True)
            (output / "checkpoint-4/notes.txt").touch()
            dist.barrier()
        if step == 5:
            seen.append((output / "checkpoint-4/notes.txt").exists())

    output, seen = Path("early"), []
    finish(saving_job(kind, output, at_step_end, logging_steps=9, max_steps=5))
    assert seen == [True] and steps_in(output) == ([4], [])
