"""Lets Paddle's CPU build run a bf16, sharded job. A GPU or XPU needs none of this.

Weights and their gradients are real bf16, with fp32 masters. Only the arithmetic is fp32.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import tensor_fusion_helper

from paddle_qcomm.comm.groups import open_store
from paddle_qcomm.comm.tasks import Finished
from paddle_qcomm.comm.transport import Transport
from paddle_qcomm.paddle_compat.tensors import narrow


def with_bf16_weights(model: nn.Layer, dtype: str = "bfloat16") -> nn.Layer:
    """Each layer computes with an fp32 cast of its weights, since the CPU has no bf16 matmul."""
    for weight in model.parameters():
        weight.detach().astype(dtype)._share_underline_tensor_to(weight)
    for layer in model.sublayers(include_self=True):
        if layer.parameters(include_sublayers=False):
            layer.forward = partial(_forward_in_fp32, layer, layer.forward)
    return model


def _forward_in_fp32(
    layer: nn.Layer, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    weights = dict(layer.named_parameters(include_sublayers=False))
    for name, weight in weights.items():
        vars(layer)[name] = wide = weight.astype("float32")
        wide.is_distributed = weight.is_distributed
    try:
        return forward(*args, **kwargs)
    finally:
        for name in weights:
            del vars(layer)[name]


class MasterAdamW(paddle.optimizer.AdamW):
    """Steps the master with the fp32 kernel, and rounds it into the weight."""

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        weight, gradient = param_and_grad
        master = self._master_weights.get(weight.name)
        if master is None:
            return super()._append_optimize_op(block, param_and_grad)
        stock = paddle._C_ops.adamw_

        def on_master(*args: Any) -> Any:
            # A master is the ninth argument, and `multi_precision` the third from the end.
            given = master, gradient.astype("float32"), *args[2:8], None, *args[9:-3]
            return stock(*given, False, *args[-2:])

        paddle._C_ops.adamw_ = on_master
        try:
            super()._append_optimize_op(block, param_and_grad)
        finally:
            paddle._C_ops.adamw_ = stock
        weight.copy_(master.astype(weight.dtype), False)


def adapt(trainer: Any, piece_mib: int) -> None:
    """Call it before `train()`."""
    with_bf16_weights(trainer.model)
    use_master_adamw(trainer)
    allow_split_param_on_gloo(piece_mib)


def use_master_adamw(trainer: Any) -> None:
    create = trainer.create_optimizer

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = create(*args, **kwargs)
        if type(optimizer) is paddle.optimizer.AdamW:
            optimizer.__class__ = MasterAdamW
        return optimizer

    trainer.create_optimizer = create_optimizer


def allow_split_param_on_gloo(piece_mib: int) -> None:
    """Gives stock the two collectives of `split_param`, with NCCL's bytes and at the link's speed.

    Gloo has no reduce-scatter, and its all-gather fills a slow link only in pieces of about 1 MiB.
    On a fast one the pieces cost more than they gain, and a `piece_mib` of 0 sends whole buffers.
    """
    gloo = paddle.base.core.ProcessGroupGloo
    stock_gather = gloo.all_gather

    def pieces_of(shard: Tensor) -> list[tuple[int, int]]:
        count, step = shard.shape[0], (piece_mib << 20) // shard.element_size() or shard.shape[0]
        return [(start, min(count, start + step)) for start in range(0, count, step)]

    def reduce_scatter(shard: Tensor, whole: Tensor, op: Any, group: Any, sync_op: bool) -> Any:
        transport, shards = Transport(group), _views(whole, group.nranks)
        for piece in pieces_of(shard):
            parts = [narrow(one, *piece) for one in shards]
            received, _ = transport.all_to_all(paddle.concat(parts) if piece_mib else whole)
            for rank in set(range(transport.size)) - {transport.rank}:
                # Paddle asks for a sum, in place.
                narrow(shard, *piece).add_(transport.shard(received, rank))
        return Finished()

    def all_gather(group: Any, shard: Any, whole: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:  # Another function of the same name.
            return stock_gather(group, shard, whole, *args, **kwargs)
        shards = _views(whole, group.size())
        for start, stop in pieces_of(shard):
            gathered = paddle.empty([len(shards) * (stop - start)], shard.dtype)
            stock_gather(group, narrow(shard, start, stop), gathered).wait()
            for target, part in zip(shards, _views(gathered, len(shards))):
                narrow(target, start, stop).copy_(part, True)
        return Finished()

    dist.reduce_scatter = reduce_scatter
    if piece_mib:
        gloo.all_gather = all_gather
    tensor_fusion_helper.alignment["unknown"] = 256  # Its name for a CPU.


def _views(whole: Tensor, count: int) -> list[Tensor]:
    size = whole.shape[0] // count
    return [narrow(whole, start, start + size) for start in range(0, count * size, size)]


def separate_gloo_groups() -> None:
    """Call it before `fleet.init`. Gloo's groups share one store's keys, so a rank that comes early
    reads its peer's address of an earlier group, and fails to connect."""
    create = dist.collective._new_process_group_impl

    def with_own_store(
        backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if backend == "gloo" and rank == 0:
            shared, (store, endpoint) = store, open_store()
            shared.set(name, json.dumps(endpoint))
        elif backend == "gloo":
            store = paddle.base.core.TCPStore(*json.loads(store.get(name)), False, 1)
        return create(backend, store, rank, size, name, *args, **kwargs)

    dist.collective._new_process_group_impl = with_own_store
