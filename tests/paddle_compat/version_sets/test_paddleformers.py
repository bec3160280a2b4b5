"""Run in an environment with the extra `paddleformers`. The short tests are CI's."""

import json
import sys
from pathlib import Path

import pytest
from formers_cli import DENSE, EXPERT_PARALLEL, EXPERTS, QCOMM_RUN, train
from launch import fleetrun, run_on_ranks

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


@pytest.mark.parametrize("device_lacks", [None, "bool"], ids=["gloo", "device"])
def test_short_training_and_resume(device_lacks, tmp_path):
    run_on_ranks(2, "formers", tmp_path, device_lacks)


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


def test_its_command_resumes_error_feedback_and_on_more_ranks(tmp_path):
    before = ["qcomm", "run", "--qcomm", "int4", "--"]
    unbroken = train(tmp_path / "unbroken", before)
    job = {"resume_from_checkpoint": str(tmp_path / "unbroken/output/checkpoint-3")}
    assert train(tmp_path / "resumed", before, **job).weights == unbroken.weights
    wider = train(tmp_path / "wider", before, ranks=4, **job)
    assert len(wider.losses) == 3 and len(set(wider.weights)) == 1
    assert "2 ranks" in wider.log and "error feedback" in wider.log
