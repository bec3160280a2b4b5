"""Gradients of `Embedding(sparse=True)`, which hold only the rows that were used."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.clip import get_tensor_from_selected_rows, merge_selected_rows

from ...comm.flags import largest
from ...compression.channel import Channel
from ...paddle_compat import tensors


def average_sparse(weight: Tensor, channel: Channel) -> None:
    """Average the gradient exactly, and leave it sparse, as a lazy optimizer needs."""
    transport = channel.transport
    rows, values = [], tensors.zeros(0, weight.dtype, weight)
    if weight.grad is not None and weight.grad.rows():
        merged = merge_selected_rows(weight.grad)
        rows, values = merged.rows(), get_tensor_from_selected_rows(merged).reshape([-1])
    (most,) = largest([len(rows)], transport)
    if not most:
        return
    ids = np.array([*rows, *[-1] * (most - len(rows))], np.int64)
    values = tensors.padded(values, most * weight.shape[1])
    all_ids = channel.gather_exactly(tensors.to_device(ids.view(np.uint8)), transport)
    all_values = channel.gather_exactly(values, transport).reshape([-1, weight.shape[1]])
    every = tensors.to_host(all_ids).view(np.int64)
    used = np.flatnonzero(every >= 0)
    share = paddle.gather(all_values, tensors.to_device(used)) * (1 / transport.size)
    weight.clear_gradient(False)
    # Only a backward pass can make a sparse gradient.
    with paddle.set_grad_enabled(True):
        lookup = paddle.nn.functional.embedding(tensors.to_device(every[used]), weight, sparse=True)
        lookup.backward(share)


def make_dense(weight: Tensor) -> None:
    """Make a sparse gradient dense, by adding a dense one of zeros."""
    with paddle.set_grad_enabled(True):
        (weight * 1.0).backward(paddle.zeros_like(weight))
