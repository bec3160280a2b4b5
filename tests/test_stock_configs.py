import json
import runpy
from unittest.mock import patch

import pytest

from harness import ROOT

EXPERTS = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 4, "lora": True}


def main(arguments):
    """Runs the benchmark as a program, in this process."""
    with patch("sys.argv", ["stock_configs.py", *arguments]):
        runpy.run_path(str(ROOT / "benchmarks/upstream/stock_configs.py"), run_name="__main__")


def write(file, keys):
    file.write_text(json.dumps({"do_train": True, **keys}))  # JSON is also YAML.
    return str(file)


@pytest.mark.parametrize(
    ("name", "keys", "ranks", "expected"),
    [
        ("a.json", {}, 8, "compressed in data parallel: gradients int8; weights are not sent"),
        ("a.yaml", {}, 8, "compressed in split_param: gradients int8; weights lossless"),
        ("a.json", {"sharding": "stage1"}, 8, "compressed in sharding stage 1"),
        ("a.yaml", {"sharding": "stage3"}, 8, "gradients int8; weights exact (stage 3"),
        ("a.yaml", EXPERTS, 8, "(half of LoRA); experts' over 2 ranks"),
        ("a.yaml", EXPERTS, 4, "experts' are not sent"),
        ("a.json", {"tensor_parallel_degree": 8, "sharding": "stage1"}, 8, "exact, because no two"),
        ("a.json", {"tensor_parallel_degree": 8, "sharding": "stage1"}, 16, "compressed in"),
        ("a.json", {"enable_auto_parallel": True}, 8, "refused, because qcomm cannot compress"),
        ("a.json", {"rl_algorithm": "grpo"}, 8, "refused, because PPOTrainer"),
        ("a.yaml", {"optim": "muon"}, 8, "compressed in Muon's sharding"),
    ],
)
def test_a_config_gets_its_verdict(tmp_path, capsys, name, keys, ranks, expected):
    main([write(tmp_path / name, keys), "--ranks", str(ranks)])
    assert expected in capsys.readouterr().out.splitlines()[0]


def test_a_folder_is_counted_by_project_without_what_does_not_train(tmp_path, capsys):
    write(tmp_path / "a.json", {"tensor_parallel_degree": 8})
    write(tmp_path / "b.yaml", EXPERTS)
    write(tmp_path / "c.yaml", {"enable_auto_parallel": True})
    write(tmp_path / "export.yaml", {"do_train": False})
    main([str(tmp_path)])
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "PaddleNLP on 8 ranks: 0 compressed, 1 exact, 0 refused; 0 with expert parallel",
        "PaddleFormers on 8 ranks: 1 compressed, 0 exact, 1 refused; 1 with expert parallel",
        "All on 8 ranks: 1 compressed, 1 exact, 1 refused; 1 with expert parallel",
    ]


@pytest.mark.parametrize("text", [None, "{", '{"do_train": true, "tensor_parallel_degree": 16}'])
def test_a_config_that_cannot_be_judged_is_named(tmp_path, capsys, text):
    file = tmp_path / "bad.json"
    if text:
        file.write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main([str(file)])
    assert f"{file}: " in capsys.readouterr().err
