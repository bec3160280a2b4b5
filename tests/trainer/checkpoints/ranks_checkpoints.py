"""Our state in checkpoints, and how ranks agree on the one to resume from.

It runs on each trainer, and `CHECKPOINT_FORMAT` chooses the format. Flex needs the test device.
"""

import pickle
import shutil
import warnings
from pathlib import Path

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

import paddle_qcomm as qcomm
from harness.jobs.training import FORMAT, ON_FORMERS, TrainingArguments, build, train, weights
from harness.ranks import ON_DEVICE, RANK, gather
from paddle_qcomm.trainer.checkpoints.resume import agree_on_checkpoint

GOLDEN = Path(__file__).parents[2] / "golden" / "trainer_state_v1.safetensors"
SENDS_STATE = FORMAT != "flex"
"""Whether the first replica sends a resumed run's state to the others."""


def cut_short(folder, previous_step):
    if RANK == 1:
        file = folder / OWN_FILE
        file.rename(file.with_suffix(f".after{previous_step}.unfinished"))
    dist.barrier()


@pytest.fixture
def host(monkeypatch, request):
    return own_disk(monkeypatch, request)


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


def test_diloco_resumes_between_outer_steps():
    config = {"diloco": {"local_steps": 3}}
    whole = train("mixin", config, **SAVING)
    resumed = resume("between", f"{whole.args.output_dir}/checkpoint-4", config)
    assert (resumed.first_step, weights(resumed)) == (4, weights(whole))


def test_the_golden_file():
    output = copy_of_run("golden", [4])
    (output / "checkpoint-4" / OWN_FILE).unlink()
    with pytest.warns(UserWarning, match="start from zero"):
        without = weights(resume(output))
    golden = GOLDEN.read_bytes()
    if ON_FORMERS:  # Its Llama has another name for that weight.
        state = qcomm.unpack(golden, "numpy")
        state["error_feedback"] = {
            "model.norm.weight": state["error_feedback"]["llama.norm.weight"]
        }
        golden = qcomm.pack(state, "none")
    (output / "checkpoint-4" / OWN_FILE).write_bytes(golden)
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


def test_an_old_checkpoint_on_a_spare_host_holds_no_one_back_unless_it_must_load(host):
    copy_of_run(host, [2] if RANK else [4])
    if not SENDS_STATE:
        with pytest.raises(ValueError, match=r"no checkpoint.*rank 0: step 4; rank 1: step 2"):
            resume(host)
        return
    with pytest.warns(UserWarning) as caught:
        assert resume(host).first_step == 4
    assert any("rank 0: step 4; rank 1: step 2" in str(one.message) for one in caught)


def test_with_experts_every_host_must_have_the_step(host):
    copy_of_run(host, [2] if RANK else [2, 4])
    args = build("stock", output_dir=str(host), use_expert_parallel=True).args
    with pytest.warns(UserWarning, match="resumes from step 2"):
        assert agree_on_checkpoint(args, True) == str(host / "checkpoint-2")


def test_without_the_first_hosts_files_all_stop_unless_they_are_sent(host, monkeypatch):
    if FORMAT == "unified" and ON_FORMERS:
        pytest.skip("PaddleFormers fails to send the optimizer's state, also without qcomm")
    copy_of_run(host, [2] if RANK else [])
    if FORMAT == "unified":  # Then the Trainer sends them from the other host.
        monkeypatch.setenv("PADDLE_LOCAL_SIZE", "1")
        resumed = resume(host)
        assert resumed.first_step == 2 and weights(resumed)
        return
    with pytest.raises(ValueError, match="rank 0: no checkpoint; rank 1: step 2") as raised:
        resume(host)
    assert len(set(gather(str(raised.value)))) == 1


def test_a_renamed_checkpoint_tells_its_step_by_its_files():
    output = copy_of_run("renamed", [4])
    if RANK == 0:
        (output / "checkpoint-4").rename(output / "best")
    dist.barrier()
    resumed = resume(output, output / "best")
    assert (resumed.first_step, weights(resumed)) == (4, weights(unbroken()))
    cut_short(output / "best", 2)
    with pytest.raises(ValueError, match=r"no checkpoint that all.*step 4 unfinished"):
        resume(output, output / "best")
    if RANK == 0:
        next(output.glob("best/trainer_state.*")).write_bytes(b"\x80\x04damaged")
    dist.barrier()
    with pytest.raises(ValueError, match=r"cannot resume\. ranks 0, 1: .*best"):
        resume(output, output / "best")


def test_an_empty_folder_is_no_checkpoint():
    output = copy_of_run("failed-copy", [2])
    (output / "checkpoint-500").mkdir(exist_ok=True)
    with pytest.raises(ValueError, match="no checkpoint"):
        resume(output, output / "checkpoint-500")


def test_a_new_host_gets_all_but_its_error_feedback_unless_it_must_load(host):
    copy_of_run(host, [] if RANK else [4])
    if not SENDS_STATE:
        with pytest.raises(ValueError, match="rank 0: step 4; rank 1: no checkpoint"):
            resume(host)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = resume(host)
    assert resumed.first_step == 4 and weights(resumed)
    assert any("start from zero" in str(one.message) for one in caught) == (RANK == 1)


def test_a_stock_checkpoint_resumes_with_us_and_ours_with_stock():
    class WithoutUs(pickle.Unpickler):
        def find_class(self, module, name):
            assert "qcomm" not in module
            return super().find_class(module, name)

    stock = train("stock", **{**SAVING, "max_steps": 4})
    with pytest.warns(UserWarning, match="error feedback and statistics start from zero"):
        assert resume(stock.args.output_dir).first_step == 4
    output = copy_of_run("to-stock")
    if not (ON_DEVICE and FORMAT == "unified"):  # There stock sends a bool, which the device lacks.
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


def copy_first_ranks_file(folder):
    if RANK == 1:
        shutil.copy(folder / "qcomm_rank0_of_2.safetensors", folder / OWN_FILE)
    dist.barrier()


@pytest.mark.parametrize(
    ("config", "harm"),
    [(CONFIG, "its error feedback"), ({"diloco": {"local_steps": 3}}, "the weights of its island")],
    ids=["error feedback", "diloco"],
)
def test_another_ranks_file_is_refused_on_all(config, harm):
    output = Path(train("mixin", config, **{**SAVING, "max_steps": 2}).args.output_dir)
    copy_first_ranks_file(output / "checkpoint-2")
    told = (
        f"cannot resume. rank 1: .*rank1_of_2.safetensors: the state is rank 0's, and holds {harm}"
    )
    with pytest.raises(ValueError, match=told):
        resume(output, config=config)


def test_another_ranks_file_loads_if_it_holds_nothing_of_that_rank():
    whole = train("mixin", "int8", **SAVING)
    copy_first_ranks_file(folder := Path(whole.args.output_dir, "checkpoint-4"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qcomm")
        assert weights(resume("harmless", folder, "int8")) == weights(whole)


def test_only_a_setting_that_both_releases_have_can_have_changed(capsys):
    config = {"diloco": {"local_steps": 3, "offload": True}}
    output = Path(train("mixin", config, **{**SAVING, "max_steps": 2}).args.output_dir)
    state = qcomm.unpack((file := output / "checkpoint-2" / OWN_FILE).read_bytes(), "numpy")
    del state["config"]["diloco"]["timeout"], state["config"]["weights"]
    file.write_bytes(qcomm.pack(state, "none"))
    resume(output, config=config, max_steps=3)
    assert "another config" not in capsys.readouterr().out
    resume(output, config={"diloco": {"local_steps": 3, "offload": False}}, max_steps=3)
    told = "another config: diloco.offload was True and is False; the statistics"
    assert RANK or told in capsys.readouterr().out


def test_another_codec_or_bucket_size(capsys):
    output = copy_of_run("changed", [4])
    size = 24.5 if ON_DEVICE else 0.1  # Paddle's ops may round differently in other buckets.
    assert weights(resume(output, config={**CONFIG, "bucket_mb": size})) == weights(unbroken())
    told = f"bucket_mb was 25.0 and is {size}; the statistics are kept, and error feedback is kept"
    assert RANK or told in capsys.readouterr().out.replace("25 ", "25.0 ")
    with pytest.warns(UserWarning, match="drops the saved error feedback"):
        assert resume(output, config={"codec": "int8", "warmup_steps": 1}).first_step == 4
    assert RANK or "codec was int4 and is int8" in capsys.readouterr().out


def test_a_folder_of_weights_is_left_to_the_trainer():
    output = copy_of_run("only-weights", [6])
    if RANK == 0:
        (output / "checkpoint-6").rename("weights")
        for pattern in ("qcomm*", "trainer_state.*", "scheduler.*", "rng_state*"):
            for file in Path("weights").glob(pattern):
                file.unlink()
    dist.barrier()
    resumed = resume("from-weights", "weights", ignore_load_lr_and_optim=True, learning_rate=0)
    assert (resumed.first_step, weights(resumed)) == (0, weights(unbroken()))
