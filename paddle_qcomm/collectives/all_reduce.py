"""`all_reduce`."""

from __future__ import annotations

from typing import Any

from paddle import Tensor
from paddle.distributed import ReduceOp

from ..codecs.packers import packer_for
from ..codecs.pieces import Matrix
from ..config import ConfigLike
from ..paddle_compat import tensors
from .calls import Request
from .exact import exact_all_reduce
from .hierarchy import sum_to_all
from .tasks import Finished, task_for


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    sync_op: bool = True,
    *,
    codec: ConfigLike = "int8",
) -> Finished:
    """`paddle.distributed.all_reduce`, with SUM and AVG of fp32, fp16 and bf16 quantized.

    All other dtypes and ops are exact, and bool travels as int32. With `sync_op=False` too, the
    result is ready for any op that follows.
    """
    request = Request("all_reduce", tensor, op, group, codec)
    if request.transport is None:
        return Finished()
    with tensors.plain_ops():
        if request.codec is None:
            exact_all_reduce(tensor, op, request.transport)
        else:
            with tensors.dense_in_place(tensor) as work:
                packer, matrix = (
                    packer_for(request.codec, [work]),
                    Matrix(1, tensors.count_of(work)),
                )
                sum_to_all(packer, [matrix], request.transport, request.weight, request.config)
    return task_for(tensor, sync_op)
