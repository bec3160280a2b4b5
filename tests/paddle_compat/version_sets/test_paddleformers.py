"""Run in an environment with the extra `paddleformers`. The short tests are CI's."""

import json
import sys
from pathlib import Path

import pytest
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


def test_an_unmodified_script(tmp_path):
    job = {"output_dir": "output", "device": "cpu", "max_steps": 2, "report_to": "none"}
    job.update(sharding="", amp_master_grad=False, save_strategy="no", qcomm="int4")
    (tmp_path / "job.json").write_text(json.dumps(job))
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [Path(sys.executable).with_name("qcomm"), "run", "train.py", "job.json"]
    code, logs = fleetrun(2, command, tmp_path)
    assert code == 0 and "[qcomm] codec int4" in logs[0] and "fewer bytes" in logs[0], logs
