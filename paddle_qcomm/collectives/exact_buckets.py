"""Exact all-reduces of many tensors, fused into buckets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..paddle_compat import tensors
from .exact import exact_all_reduce
from .transport import Transport


def reduce_in_buckets(
    values: Sequence[Tensor], op: Any, transport: Transport, bucket_mb: float
) -> None:
    for bucket in _buckets(values, bucket_mb * 2**20):
        if len(bucket) == 1:
            exact_all_reduce(bucket[0], op, transport)
            continue
        fused = paddle.concat([tensor.reshape([-1]) for tensor in bucket])
        exact_all_reduce(fused, op, transport)
        start = 0
        for tensor in bucket:
            stop = start + tensors.count_of(tensor)
            paddle.assign(tensors.narrow(fused, start, stop).reshape(tensor.shape), tensor)
            start = stop


def _buckets(values: Sequence[Tensor], limit: float) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in values):
        bucket: list[Tensor] = []
        filled = 0
        for tensor in (tensor for tensor in values if tensor.dtype == dtype):
            size = tensors.nbytes_of(tensor)
            if bucket and filled + size > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append(tensor)
            filled += size
        yield bucket
