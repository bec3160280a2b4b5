"""The ways in which models send their activations, as functions of a tensor and a group."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.autograd import PyLayer


class TokensToExperts(PyLayer):
    """An uneven all-to-all, as a model of one's own would have it."""

    @staticmethod
    def forward(
        context: Any, tokens: Tensor, sent: list[int], received: list[int], group: Any
    ) -> Tensor:
        context.splits, context.group = (received, sent), group
        arrived = paddle.empty([sum(received), *tokens.shape[1:]], tokens.dtype)
        dist.alltoall_single(arrived, tokens.contiguous(), sent, received, group, False).wait()
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return TokensToExperts.apply(gradient, *context.splits, context.group)


class SequenceToHeads(PyLayer):
    """Sep parallel's all-to-all of lists, from parts of the sequence to parts of the width."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, group: Any, split_axis: int = 2, concat_axis: int = 1
    ) -> Tensor:
        context.group, context.axes = group, (concat_axis, split_axis)
        parts = [part.contiguous() for part in values.split(group.nranks, axis=split_axis)]
        arrived = [paddle.empty(part.shape, part.dtype) for part in parts]
        dist.stream.alltoall(arrived, parts, group)
        return paddle.concat(arrived, axis=concat_axis)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return SequenceToHeads.apply(gradient, context.group, *context.axes)


class Experts(nn.Layer):
    """An MLP on each rank, with a learned router that sends each token to its `top` best."""

    def __init__(self, width: int, group: Any, top: int = 1) -> None:
        super().__init__()
        self.group, self.top = group, top
        self.router = nn.Linear(width, group.nranks, bias_attr=False)
        self.expert = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        for weight in self.expert.parameters():
            weight.no_sync = True

    def forward(self, hidden: Tensor) -> Tensor:
        tokens, ranks = hidden.reshape([-1, hidden.shape[-1]]), self.group.nranks
        weights, chosen = nn.functional.softmax(self.router(tokens)).topk(self.top)
        order = chosen.flatten().argsort(stable=True)
        sent, received = (
            paddle.bincount(chosen.flatten(), minlength=ranks),
            paddle.empty([ranks], "int64"),
        )
        dist.alltoall_single(received, sent, group=self.group)
        sent, received = sent.tolist(), received.tolist()
        arrived = TokensToExperts.apply(
            tokens.gather(order // self.top), sent, received, self.group
        )
        answers = TokensToExperts.apply(self.expert(arrived), received, sent, self.group)
        answers = answers.gather(order.argsort()).reshape([len(tokens), self.top, -1])
        return (answers * weights.unsqueeze(-1)).sum(axis=1).reshape(hidden.shape)
