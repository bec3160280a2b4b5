"""Lets one job on the test device try many of fleet's topologies and strategies in turn."""

import functools
from unittest.mock import patch

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet, sharding
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.parallel import parallel_helper
from paddlenlp.trainer import TrainingArguments, set_seed
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe

from harness.jobs.training import llama_config, settings
from harness.ranks import OLD_PADDLE, RANK, draws

MASTER_GRADIENTS = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}


def shard_on_any_device(model, optimizer, level, scaler, buffer_max_size, segment_size, **options):
    """Paddle 2.6's classes take a custom device, but its function that builds them does not."""
    stages = sharding.group_sharded
    shared = {"group": options["group"], "dp_group": options["dp_group"], "device": "testdev"}
    if level == "p_g_os":
        model = stages.GroupShardedStage3(model, optimizer, segment_size=segment_size, **shared)
        return model, optimizer, scaler
    optimizer = stages.GroupShardedOptimizerStage2(optimizer._parameter_list, optimizer, **shared)
    model = stages.GroupShardedStage2(model, optimizer, buffer_max_size=buffer_max_size, **shared)
    return model, optimizer, scaler


if OLD_PADDLE:
    sharding.group_sharded_parallel = shard_on_any_device
tensor_fusion_helper.alignment["testdev"] = 256
# So that a small model has gradients outside stage 2's buffers too, and stage 3 slices some.
sharding.group_sharded_parallel = functools.partial(
    sharding.group_sharded_parallel, buffer_max_size=60_000, segment_size=20_000
)
_groups = {}


def init_fleet(**options):
    """As PaddleNLP does for the first arguments that a process makes, and only for those."""
    key = tuple(sorted((name, value) for name, value in options.items() if "degree" in name))
    key += ("sharding" in options,)
    topology._HYBRID_PARALLEL_GROUP = _groups.get(key)
    answers, stock = [False], parallel_helper._is_parallel_ctx_initialized
    with patch.object(
        parallel_helper,
        "_is_parallel_ctx_initialized",
        lambda: answers.pop() if answers else stock(),
    ):
        args = TrainingArguments(**settings(**options))
    fleet.fleet._hcg = _groups.setdefault(key, topology._HYBRID_PARALLEL_GROUP)
    return args


def leave_fleet():
    topology._HYBRID_PARALLEL_GROUP = None
    vars(fleet.fleet).pop("_hcg", None)


def stages(**changes):
    paddle.seed(RANK)
    return LlamaForCausalLMPipe(llama_config(pipeline_parallel_degree=2, **changes))


def halves(**changes):
    """One rank's part of a model under tensor parallel."""
    set_seed(0)
    rank = fleet.get_hybrid_communicate_group().get_model_parallel_rank()
    config = llama_config(
        tensor_parallel_degree=2, tensor_parallel_rank=rank, tensor_parallel_output=False, **changes
    )
    model = LlamaForCausalLM(config)
    # set_seed does not rewind the generator that split weights are drawn from.
    for number, weight in enumerate(model.parameters()):
        if weight.is_distributed:
            weight.set_value(0.02 * draws(rank, weight.shape, number))
    return model


class _Ops:
    """Paddle's ops, with stand-ins for the tensor-parallel kernels that its CPU build lacks."""

    def __getattr__(self, name):
        return getattr(paddle._C_ops, name)

    def c_identity(self, tensor, *args):
        return tensor.clone()

    def c_concat(self, tensor, rank, ranks, group_id, *args):
        return _Concat.apply(tensor, rank, dist.get_group(group_id))


class _Concat(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, tensor, rank, group):
        context.rank, context.ranks, parts = rank, group.nranks, []
        dist.all_gather(parts, tensor, group)
        return paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(context, gradient):
        return gradient.split(context.ranks, axis=-1)[context.rank].contiguous()


mp_ops._C_ops = _Ops()
