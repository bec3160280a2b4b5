"""What `--qcomm int8` would do with each training config of PaddleNLP or PaddleFormers.

A JSON file counts as PaddleNLP's, and a YAML file as PaddleFormers'. Nothing is trained: the
verdicts follow from a config's keys, its trainer's defaults and the number of ranks.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddle
import yaml

from paddle_qcomm.config import to_config
from paddle_qcomm.hooks.sharding.gradient_adapters import adapter_for
from paddle_qcomm.paddle_compat.topology import Topology
from paddle_qcomm.serialization.schemas import Layout
from paddle_qcomm.sync.sharded.weights import way_for
from paddle_qcomm.sync.topology import copies_in_other_data_groups
from paddle_qcomm.trainer.modes import refuse_other_modes

PROJECTS = {".json": "PaddleNLP", ".yaml": "PaddleFormers", ".yml": "PaddleFormers"}
DEFAULTS = {"PaddleNLP": {}, "PaddleFormers": {"sharding": "stage1", "split_param": True}}
"""As in paddlenlp 3.0.0b4 and paddleformers 1.2.0. Any other mode is off unless it is named."""
VERDICTS = "compressed", "exact", "refused"


def degree(keys: dict[str, Any], kind: str) -> int:
    """Under either trainer's name for it. Below 1, the trainer chooses."""
    names = f"{kind}_parallel_degree", f"{kind}_parallel_size", f"{kind}_model_parallel_size"
    return next((int(keys[name]) for name in names if name in keys), -1)


def topology_of(keys: dict[str, Any], project: str, ranks: int) -> Topology:
    tensor, pipeline, sep = (max(degree(keys, kind), 1) for kind in ("tensor", "pipeline", "sep"))
    if project == "PaddleNLP":  # PaddleFormers splits the context inside its sharding group.
        sep *= max(degree(keys, "context"), 1)
    replicas, left = divmod(ranks, tensor * pipeline * sep)
    sharding = degree(keys, "sharding")
    if sharding < 1:
        sharding = replicas if keys.get("sharding") else 1
    if left or replicas % sharding or ranks % (pipeline * max(degree(keys, "expert"), 1)):
        raise ValueError(f"its parallel degrees do not fit {ranks} ranks")
    return Topology(replicas // sharding, sharding, tensor, pipeline, sep)


def sharding_class(keys: dict[str, Any]) -> str:
    """The name of the class that the trainer has Paddle shard with."""
    for stage in "23":
        if f"stage{stage}" in str(keys.get("sharding")):
            return f"GroupShardedStage{stage}"
    if keys.get("optim") == "muon":
        return "MuonShardingOptimizer"
    splits = keys.get("split_param") or "split_param" in (
        keys.get("sharding_parallel_config") or ""
    )
    return "DygraphShardingOptimizerV2" if splits else "DygraphShardingOptimizer"


def judge(given: dict[str, Any], project: str, ranks: int) -> tuple[str, str]:
    """One of `VERDICTS`, and the rest of its sentence."""
    keys, config, layer = {**DEFAULTS[project], **given}, to_config("int8"), paddle.nn.Linear(1, 1)
    topology, mode, weights = topology_of(keys, project, ranks), "data parallel", "are not sent"
    try:
        refuse_other_modes(SimpleNamespace(**{**keys, "world_size": ranks}))
        if topology.sharding > 1:
            adapter = adapter_for(layer, type(sharding_class(keys), (), {})())
            way, why = way_for(config, gathers_layers=adapter.layout == Layout.STAGE_3)
            mode, weights = adapter.title, f"exact ({why})" if way == "none" else way
    except NotImplementedError as refusal:
        return "refused", f", because {refusal}"
    if keys.get("rl_algorithm"):
        return "refused", ", because PPOTrainer holds a dummy model, which qcomm cannot sync"
    if topology.data * topology.sharding * topology.sep == 1:
        return "exact", ", because no two ranks hold the same part of the model: nothing to average"
    exact = []
    if copies_in_other_data_groups(layer, topology):
        is_lora = keys.get("lora") or str(keys.get("fine_tuning")).lower() == "lora"
        exact.append(f"what tensor parallel replicates ({'half of LoRA' if is_lora else 'norms'})")
    if topology.pipeline > 1:
        exact.append("weights tied across stages")
    gradients = config.codec + (f", but exact for {' and '.join(exact)}" if exact else "")
    if (experts := degree(keys, "expert")) > 1:
        copies = ranks // (topology.pipeline * experts)
        gradients += f"; experts' {f'over {copies} ranks' if copies > 1 else 'are not sent'}"
    return "compressed", f" in {mode}: gradients {gradients}; weights {weights}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="configs, or folders to search")
    parser.add_argument("--ranks", type=int, default=8, help="of the whole job (default: 8)")
    options = parser.parse_args(arguments)
    if options.ranks < 1:
        parser.error("--ranks must be 1 or more")
    counts: dict[str, Counter[str]] = {}
    for path in options.paths:
        found = sorted(file for file in path.rglob("*") if file.suffix in PROJECTS)
        for file in found or [path]:
            try:
                if (project := PROJECTS.get(file.suffix)) is None:
                    raise ValueError("expected JSON or YAML configs")
                keys = (json.loads if project == "PaddleNLP" else yaml.safe_load)(file.read_bytes())
                if not isinstance(keys, dict) or not keys.get("do_train"):
                    print(f"{file}: skipped, as it does not set do_train")
                    continue
                verdict, rest = judge(keys, project, options.ranks)
            except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
                parser.error(f"{file}: {error}")
            print(f"{file}: {verdict}{rest}")
            has_experts = keys.get("use_expert_parallel") or degree(keys, "expert") > 1
            labels = [verdict, "experts"] if has_experts else [verdict]
            counts.setdefault(project, Counter()).update(labels)
    for name, count in [*counts.items(), ("All", sum(counts.values(), Counter()))]:
        tally = ", ".join(f"{count[verdict]} {verdict}" for verdict in VERDICTS)
        print(f"{name} on {options.ranks} ranks: {tally}; {count['experts']} with expert parallel")


if __name__ == "__main__":
    main()
