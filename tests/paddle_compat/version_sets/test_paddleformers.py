"""Run in an environment with the extra `paddleformers`. The short tests are CI's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from formers_cli import DENSE, EXPERT_PARALLEL, EXPERTS, QCOMM_RUN, train, train_example
from launch import run_on_ranks

from harness import ROOT
from harness.launcher import fleetrun

SCRIPT = """
import sys
import numpy as np
from paddleformers.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddle import nn

class Model(nn.Linear):
    def forward(self, values, labels):
        return ((super().forward(values) - labels) ** 2).mean()

(args,) = PdArgumentParser(TrainingArguments).parse_json_file_and_cmd_lines()
rows = np.random.default_rng(0).standard_normal((16, 128), np.float32)
samples = [{"values": row, "labels": row} for row in rows]
Trainer(model=Model(128, 128), args=args, train_dataset=samples).train()
"""
CORE_OF_RESUMING = """
    checkpoints::test_a_save_that_was_cut_short_is_passed_over
    checkpoints::test_a_renamed_checkpoint_tells_its_step_by_its_files
    checkpoints::test_a_new_host_gets_all_but_its_error_feedback_unless_it_must_load
    saves::test_what_a_killed_save_left_does_not_spoil_the_next
    saves::test_a_moving_average_is_saved_into_a_folder_that_is_ready_and_marked
    saves::test_all_is_on_disk_before_the_checkpoint_counts_and_before_any_is_deleted
"""


@pytest.mark.parametrize("device_lacks", [None, "bool"], ids=["gloo", "device"])
def test_short_training_and_resume(device_lacks, tmp_path):
    run_on_ranks(2, "formers", tmp_path, device_lacks)


def test_short_core_of_resuming_and_activations(tmp_path):
    run_on_ranks(2, f"{CORE_OF_RESUMING} formers_exchanges", tmp_path, "bool")


@pytest.mark.parametrize("name", ["flex", "unified", "plain"])
def test_checkpoints_and_every_moment_of_a_save(name, tmp_path):
    variables = {"CHECKPOINT_FORMAT": name, "EVERY_MOMENT": "1"}
    run_on_ranks(2, "checkpoints saves", tmp_path, "bool", timeout=1500, **variables)


def test_background_saves(tmp_path):
    run_on_ranks(2, "background_saves", tmp_path, "bool")


def test_real_kills():
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_faults.py"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=3000)


def test_short_the_example_is_killed_during_a_save_and_resumes(tmp_path):
    folder, metadata = tmp_path / "job", "checkpoint-9/optimizer_state/0.metadata"
    killed = train_example(folder, kill_at=metadata)
    assert len(killed.losses) == 9 and (folder / f"output/sft/{metadata}.lock").exists()
    resumed = train_example(folder)
    assert "[qcomm] codec int8" in resumed.log and "resumes from step 6" in resumed.log
    assert len(resumed.losses) == 6 and resumed.losses[:3] == killed.losses[6:]
    assert len(resumed.weights) == 2 and len(set(resumed.weights)) == 1
    assert (folder / "output/sft" / metadata).exists() and not list(folder.rglob("*.unfinished"))


def test_the_example_ends_with_the_same_bits_after_kills_in_each_save(tmp_path):
    kills = [
        "checkpoint-3/trainer_state.bin",
        "checkpoint-6/model_state/0.metadata",
        "checkpoint-6/master_weight/1_0.distcp",
        "checkpoint-9/scheduler.pdparams",
    ]
    steps = [len(train_example(tmp_path / "killed", kill_at).losses) for kill_at in kills]
    resumed = train_example(tmp_path / "killed")
    assert [*steps, len(resumed.losses)] == [3, 6, 3, 6, 6]
    assert resumed.weights == train_example(tmp_path / "unbroken").weights


@pytest.mark.parametrize("device_lacks", [None, "bool"], ids=["short on gloo", "device"])
def test_qcomm_on_for_only_some_ranks(device_lacks, tmp_path):
    run_on_ranks(2, "trainer_on_some", tmp_path, device_lacks)


def test_an_unmodified_script(tmp_path):
    job = {"output_dir": "output", "device": "cpu", "max_steps": 2, "report_to": "none"}
    job.update(sharding="", amp_master_grad=False, save_strategy="no", qcomm="int4")
    (tmp_path / "job.json").write_text(json.dumps(job))
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [Path(sys.executable).with_name("qcomm"), "run", "train.py", "job.json"]
    code, logs = fleetrun(2, command, tmp_path)
    assert code == 0 and "[qcomm] codec int4" in logs[0] and "fewer bytes" in logs[0], logs


def test_short_its_command_takes_our_key_in_its_yaml(tmp_path):
    job = {"max_steps": 4, "save_strategy": "no", "qcomm": {"codec": "int4", "weights": "lossless"}}
    ours = train(tmp_path / "ours", ["qcomm", "run", "--"], has_kernels=False, **job)
    assert "[qcomm] codec int4" in ours.log and len(set(ours.weights)) == 1
    # Stock sends an fp32 gradient and a bf16 value for each of the model's weights.
    assert ours.sync_bytes <= 0.15 * (4 + 2) * 393_856


@pytest.mark.parametrize(
    ("shape", "job"),
    [(DENSE, {}), (EXPERTS, EXPERT_PARALLEL), (EXPERTS, {**EXPERT_PARALLEL, "ranks": 4})],
    ids=["dense", "experts", "sharded experts"],
)
def test_its_command_sends_less_for_the_same_loss_and_resumes(shape, job, tmp_path):
    stock = train(tmp_path / "stock", [], shape, **job)
    ours = train(tmp_path / "ours", QCOMM_RUN, shape, **job)
    print(stock[1:4], ours[1:4], sep="\n")
    assert ours.sync_bytes <= 0.3 * stock.sync_bytes
    assert ours.token_bytes == pytest.approx(stock.token_bytes, rel=0.05)
    assert len(ours.losses) == 6 and ours.losses == pytest.approx(stock.losses, abs=1e-3)
    job = {**job, "resume_from_checkpoint": str(tmp_path / "ours/output/checkpoint-3")}
    resumed = train(tmp_path / "resumed", QCOMM_RUN, shape, **job)
    assert (resumed.losses, resumed.weights) == (ours.losses[3:], ours.weights)


def test_its_command_compresses_the_tokens_of_experts(tmp_path):
    job = {**EXPERT_PARALLEL, "gradient_accumulation_steps": 16, "max_steps": 5}
    job.update(save_strategy="no")
    stock = train(tmp_path / "stock", [], EXPERTS, **job)
    before = ["qcomm", "run", "--qcomm", '{"activations": "int8"}', "--"]
    ours = train(tmp_path / "ours", before, EXPERTS, **job)
    print(stock[1:4], ours[1:4], sep="\n")
    assert 0.45 < stock.token_bytes / (stock.token_bytes + stock.sync_bytes) < 0.65
    # Encoded tokens are uint8, and so among the `sync_bytes`.
    assert ours.token_bytes + ours.sync_bytes <= 0.4 * (stock.token_bytes + stock.sync_bytes)
    assert len(ours.losses) == 5 and ours.losses == pytest.approx(stock.losses, rel=1e-3)
    assert "activations (int8 for experts" in ours.log and "qcomm/experts_ratio: 3.8" in ours.log


def test_its_command_trains_lora_on_experts_as_stock_does(tmp_path):
    job = {**EXPERT_PARALLEL, "lora": True, "fine_tuning": "lora", "save_strategy": "no"}
    job["learning_rate"] = 1e-3
    stock = train(tmp_path / "stock", [], EXPERTS, **job)
    ours = train(tmp_path / "ours", QCOMM_RUN, EXPERTS, **job)
    assert "[qcomm] codec int8" in ours.log
    assert len(ours.losses) == 6 and ours.losses == pytest.approx(stock.losses, abs=1e-3)


def test_its_command_resumes_error_feedback_and_on_more_ranks(tmp_path):
    before = ["qcomm", "run", "--qcomm", '{"codec": "int4", "error_feedback": true}', "--"]
    unbroken = train(tmp_path / "unbroken", before)
    job = {"resume_from_checkpoint": str(tmp_path / "unbroken/output/checkpoint-3")}
    assert train(tmp_path / "resumed", before, **job).weights == unbroken.weights
    wider = train(tmp_path / "wider", before, ranks=4, **job)
    assert len(wider.losses) == 3 and len(set(wider.weights)) == 1
    assert "2 ranks" in wider.log and "error feedback" in wider.log
