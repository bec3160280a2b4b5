import copy
import json
import pickle

import pytest
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddle_qcomm import Config
from paddle_qcomm.config import to_config
from paddle_qcomm.paddlenlp import QCommCallback, QCommMixin, QCommTrainer, QCommTrainingArguments


@pytest.fixture
def basics(tmp_path):
    return {"output_dir": str(tmp_path), "device": "cpu", "report_to": ["none"]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("int8", Config()),
        ("none", Config(codec="none")),
        ({"codec": "none", "bucket_mb": 4}, Config(codec="none", bucket_mb=4)),
        (True, Config()),
        ("off", None),
        (None, None),
        (False, None),
    ],
)
def test_json_file_dict_and_keyword(basics, tmp_path, value, expected):
    settings, file = {**basics, "qcomm": value}, tmp_path / "job.json"
    file.write_text(json.dumps(settings))
    parser = PdArgumentParser(QCommTrainingArguments)
    parsed = [*parser.parse_json_file(file), *parser.parse_dict(dict(settings))]
    for args in (*parsed, QCommTrainingArguments(**settings)):
        if expected is None:
            assert args.qcomm is None
        else:
            assert type(args.qcomm) is str and to_config(args.qcomm) == expected


def test_command_line(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("warmup_steps: 7")

    def parse(*words):
        parser = PdArgumentParser(QCommTrainingArguments)
        return parser.parse_args_into_dataclasses(["--output_dir", str(tmp_path), *words])[0]

    assert parse().qcomm is None
    assert to_config(parse("--qcomm", str(file)).qcomm).warmup_steps == 7
    with pytest.raises(ValueError, match="Did you mean 'int8'"):
        parse("--qcomm", "in8")
    with pytest.raises(ValueError, match="no such file"):
        QCommCallback("lost.yaml")


def test_pickled_arguments_do_not_need_this_package(basics):
    args = QCommTrainingArguments(**basics, qcomm=Config(warmup_steps=2))
    assert b"paddle_qcomm" not in pickle.dumps(args)
    assert pickle.loads(pickle.dumps(args)).qcomm == args.qcomm
    assert copy.copy(args) == args == copy.deepcopy(args)


def test_setups_that_would_do_nothing_are_refused(basics):
    with pytest.raises(TypeError, match="list QCommMixin before Trainer"):

        class Backwards(Trainer, QCommMixin):
            pass

    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=0))
    with pytest.raises(TypeError, match="Use QCommTrainingArguments"):
        QCommTrainer(model, args=TrainingArguments(**basics))
