"""`TinyGPT` and SmolLM2, split over two ranks in each way that sends activations."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.nn import functional
from tiny_gpt import CONTEXT, TinyGPT

from harness.jobs.exchanges import Experts, SequenceToHeads
from harness.jobs.fleets import init_fleet, leave_fleet
from harness.ranks import RANK

WIDTH = 128


def normed(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1])


def attend(head: Tensor) -> Tensor:
    """One head's causal attention. Its queries, keys and values lie side by side."""
    query, key, value = head.split(3, axis=-1)
    scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
    return functional.softmax(scores + paddle.full([CONTEXT, CONTEXT], -1e9).triu(1)) @ value


def keep_half(layer: nn.Layer, axis: int) -> None:
    half = np.split(layer.weight.numpy(), 2, axis)[RANK]
    layer.weight = layer.create_parameter(half.shape, nn.initializer.Assign(half))
    layer.weight.is_distributed = True


def into_parts(hidden: Tensor, group: Any) -> Tensor:
    return mp_ops._c_identity(hidden, group, skip_c_identity_dynamic=True)


def sum_of_parts(part: Tensor, group: Any) -> Tensor:
    return mp_ops._mp_allreduce(part, group=group, skip_c_identity_dynamic=True)


class Split(nn.Layer):
    """A model on two ranks. Called with windows of tokens, it returns this rank's loss."""

    sync_group: Any = None
    """The ranks that average its gradients."""

    def step(self, windows: Tensor) -> None:
        self(windows).backward()

    @paddle.no_grad()
    def held_out_loss(self, windows: Tensor) -> float:
        self.eval()
        loss = self(windows)
        dist.all_reduce(loss)
        return float(loss) / 2


class WithExperts(Split):
    """Each rank has half of the batch, and one expert in place of each MLP."""

    def __init__(self) -> None:
        leave_fleet()
        super().__init__()
        self.gpt = gpt = TinyGPT(WIDTH)
        self.experts = nn.LayerList(Experts(WIDTH, dist.get_group(0)) for _ in gpt.blocks)
        for block, experts in zip(gpt.blocks, self.experts):
            del block.up, block.down
            for layer in experts.expert[::2]:  # All ranks have drawn the same.
                layer.weight.set_value(layer.weight.roll(RANK, 0))

    def forward(self, windows: Tensor) -> Tensor:
        windows = windows.split(2)[RANK]
        hidden = self.gpt.tokens(windows[:, :-1]) + self.gpt.positions
        for block, experts in zip(self.gpt.blocks, self.experts):
            heads = block.attend(normed(hidden)).split(2, axis=-1)
            hidden = hidden + block.mix(paddle.concat(list(map(attend, heads)), axis=-1))
            hidden = hidden + experts(normed(hidden))
        return functional.cross_entropy(self.gpt.lm_head(normed(hidden)), windows[:, 1:])


class InContext(Split):
    """Each rank has half of each sequence, and for attention the whole of one head."""

    def __init__(self) -> None:
        leave_fleet()
        super().__init__()
        self.gpt = TinyGPT(WIDTH)

    def forward(self, windows: Tensor) -> Tensor:
        ids, labels = (part.split(2, axis=1)[RANK] for part in (windows[:, :-1], windows[:, 1:]))
        hidden, group = self.gpt.tokens(ids) + self.gpt.positions.split(2)[RANK], dist.get_group(0)
        for block in self.gpt.blocks:
            seen = attend(SequenceToHeads.apply(block.attend(normed(hidden)), group))
            hidden = hidden + block.mix(SequenceToHeads.apply(seen, group, 1, 2))
            hidden = hidden + block.down(functional.relu(block.up(normed(hidden))))
        return functional.cross_entropy(self.gpt.lm_head(normed(hidden)), labels)


class TensorParallel(Split):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = TinyGPT(WIDTH)
        for block in self.gpt.blocks:
            for layer, axis in (block.attend, 1), (block.mix, 0), (block.up, 1), (block.down, 0):
                keep_half(layer, axis)
        self.group, self.sync_group = _tensor_groups()

    def forward(self, windows: Tensor) -> Tensor:
        hidden, group = self.gpt.tokens(windows[:, :-1]) + self.gpt.positions, self.group
        for block in self.gpt.blocks:
            seen = attend(block.attend(into_parts(normed(hidden), group)))
            hidden = hidden + sum_of_parts(block.mix(seen), group)
            wide = functional.relu(block.up(into_parts(normed(hidden), group)))
            hidden = hidden + sum_of_parts(block.down(wide), group)
        return functional.cross_entropy(self.gpt.lm_head(normed(hidden)), windows[:, 1:])


class _Stage(nn.Layer):
    def __init__(self, gpt: TinyGPT, number: int) -> None:
        super().__init__()
        self.block, self.mask, self.is_last = gpt.blocks[number], gpt._mask, number == 1
        self.ends = gpt.lm_head if self.is_last else gpt.tokens
        self.positions = None if self.is_last else gpt.positions

    def forward(self, given: Tensor) -> Tensor:
        if self.is_last:
            return self.ends(normed(self.block(given, self.mask)))
        return self.block(self.ends(given) + self.positions, self.mask)


class Pipeline(Split):
    def __init__(self) -> None:
        super().__init__()
        gpt = TinyGPT(WIDTH)
        init_fleet(pipeline_parallel_degree=2)
        groups, parallel = fleet.get_hybrid_communicate_group(), fleet.meta_parallel
        stages = [parallel.LayerDesc(_Stage, gpt, number) for number in range(2)]
        self.stage = parallel.PipelineLayer(
            stages, topology=groups.topology(), loss_fn=functional.cross_entropy
        )
        strategy = fleet.DistributedStrategy()
        strategy.pipeline_configs = {"accumulate_steps": 2, "p2p_cache_shape": False}
        self.schedule = parallel.PipelineParallel(self.stage, groups, strategy)
        self.sync_group = groups.get_data_parallel_group()

    def step(self, windows: Tensor) -> None:
        self.schedule.forward_backward_pipeline(self._micro_batches(windows))

    def held_out_loss(self, windows: Tensor) -> float:
        return float(self.schedule.eval_batch(self._micro_batches(windows), compute_loss=True))

    def _micro_batches(self, windows: Tensor) -> list[list[Tensor]]:
        return [
            [half.contiguous() for half in part.split(2)]
            for part in (windows[:, :-1], windows[:, 1:])
        ]


class _HalfMlp(nn.Layer):
    def __init__(self, mlp: nn.Layer, group: Any) -> None:
        super().__init__()
        self.mlp, self.group = mlp, group
        for layer, axis in (mlp.gate_proj, 1), (mlp.up_proj, 1), (mlp.down_proj, 0):
            keep_half(layer, axis)

    def forward(self, hidden: Tensor) -> Tensor:
        return sum_of_parts(self.mlp(into_parts(hidden, self.group)), self.group)


class Pretrained(Split):
    """SmolLM2 with its 30 MLPs under tensor parallel, and only those trained.

    Its nine heads do not go into two parts.
    """

    def __init__(self, llama: nn.Layer) -> None:
        super().__init__()
        self.llama = llama
        group, self.sync_group = _tensor_groups()
        for weight in llama.parameters():
            weight.stop_gradient = True
        for layer in llama.llama.layers:
            layer.mlp = _HalfMlp(layer.mlp, group)

    def forward(self, windows: Tensor) -> Tensor:
        return functional.cross_entropy(self.llama(input_ids=windows[:, :-1])[0], windows[:, 1:])


def _tensor_groups() -> tuple[Any, Any]:
    init_fleet(tensor_parallel_degree=2)
    groups = fleet.get_hybrid_communicate_group()
    return groups.get_model_parallel_group(), groups.get_data_parallel_group()
