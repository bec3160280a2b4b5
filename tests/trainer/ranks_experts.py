"""LoRA on experts that are divided among the data-parallel ranks, in PaddleNLP's Trainer."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import LlamaConfig, PretrainedModel
from paddlenlp.transformers.moe_layer import MoELayer
from sharded_checks import run
from support import relative_error

from harness.jobs.fleets import leave_fleet
from harness.ranks import RANK, WORLD, gather

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
WIDTH, EXPERTS = 64, 8
SHORT = {"use_expert_parallel": True, "max_steps": 3, "logging_steps": 3}
SHARDED = {**SHORT, "sharding": "stage1", "sharding_parallel_degree": 2}


class Expert(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return self.up_proj(hidden).tanh()


class InTurn(nn.Layer):
    """A gate that gives the tokens to the experts in turn."""

    def forward(self, hidden):
        tokens = hidden.shape[0] * hidden.shape[1]
        places = paddle.eye(tokens).reshape([tokens, EXPERTS, -1])
        return None, places, places, None, None, None


class Mixture(PretrainedModel):
    config_class = LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.mlp = MoELayer(config, EXPERTS, Expert, {}, InTurn())

    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(self.head(self.mlp(self.table(input_ids))[0]), labels)


def with_lora():
    paddle.seed(RANK)
    model = LoRAModel(Mixture(LlamaConfig()), LoRAConfig(target_modules=[".*up_proj"], r=16))
    model.mark_only_lora_as_trainable()
    return model


def adapters(door, config, options):
    leave_fleet()
    if options is SHORT:  # The Trainer would not call it, and the layer needs fleet's data group.
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": WORLD}
        fleet.init(is_collective=True, strategy=strategy)
    trainer = run(door, config, {**options, "make_model": with_lora}, sgd=1.0)
    found = {name: one for name, one in trainer.model.named_parameters() if "lora_B" in name}
    values = np.stack([weight.numpy() for weight in found.values()])
    assert len(set(gather(tuple(found)))) > 1 and len(set(gather(values.tobytes()))) == 1
    return values


@pytest.mark.parametrize("options", [SHORT, SHARDED], ids=["data parallel", "sharded"])
def test_the_experts_adapters_are_averaged_by_position_as_in_stock(options, backend):
    stock = adapters("stock", None, options)
    assert 1e-4 < relative_error(adapters("callback", "int8", options), stock) < 0.02


def test_a_rule_for_one_ranks_expert_is_refused_on_all(backend):
    config = {"rules": [{"match": "*.experts.0.*", "codec": "int4"}]}
    with pytest.raises(ValueError, match=r"rank 0: \S+experts\.\*\.up_proj.*int4 by a rule\); "):
        adapters("callback", config, SHORT)
