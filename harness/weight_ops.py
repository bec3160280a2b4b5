"""The passes of lossless weights as Paddle ops, and a count of what they ask of a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import paddle
from paddle import Tensor

from paddle_qcomm.codecs.formats import change_codes, changes
from paddle_qcomm.paddle_compat import tensors


class Work(NamedTuple):
    ops: int
    copies: int
    nbytes: int
    """Of all their inputs and results, as if no cache held any."""


def passes(
    slices: int, count: int, dtype: str = "bfloat16", step: float = 4e-6, whole: bool = False
) -> dict[str, Callable[[], object]]:
    """The passes over one batch, in their order, after a `step` as AdamW makes it at 1e-5."""
    noise = np.random.default_rng(0).standard_normal((2, slices * count), np.float32)
    old, new = (
        tensors.cut(paddle.to_tensor(masters).astype(dtype), [count] * slices)
        for masters in (0.02 * noise[0], 0.02 * noise[0] + step * noise[1])
    )
    copies, most = list(map(changes.new_copy, old)), slices * (count + change_codes.TILE)

    def payloads_for(plans: list[change_codes.Plan]) -> list[Tensor]:
        sizes = [plan.nbytes(count, old[0].element_size()) for plan in plans]
        return tensors.cut(tensors.zeros(sum(sizes), paddle.uint8, old[0]), sizes)

    plans = [change_codes.Plan(change_codes.WHOLE)] * slices
    change_codes.encode(old, copies, plans, payloads_for(plans), most)
    plans = plans if whole else change_codes.survey([], new, copies, 0, most)[1]
    payloads = payloads_for(plans)
    return {
        "checksum": lambda: change_codes.survey(old, [], [], 0, most),
        "measure": lambda: change_codes.survey([], new, copies, 0, most),
        "encode": lambda: change_codes.encode(new, copies, plans, payloads, most),
        "decode": lambda: change_codes.decode(old, plans, payloads, most),
    }


def work_of(one_pass: Callable[[], object]) -> Work:
    """Runs the pass, and notes the tensors that each of Paddle's functions takes and returns."""
    ops: list[int] = []
    copies: list[int] = []

    def noting(function: Callable[..., Any], calls: list[int]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            calls.append(_nbytes([result] if function is zeros else [args, result]))
            return result

        return call

    class NotingPaddle:
        def __getattr__(self, name: str) -> Any:
            found = getattr(paddle, name)
            return noting(found, ops) if callable(found) else found

    zeros = tensors.zeros
    helpers: dict[str, Any] = {
        "zeros": noting(zeros, ops),
        "copy_into": noting(tensors.copy_into, copies),
    }
    with patch.object(change_codes, "paddle", NotingPaddle()), patch.multiple(tensors, **helpers):
        one_pass()
    return Work(len(ops), len(copies), sum(ops) + sum(copies))


def _nbytes(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return sum(map(_nbytes, value))
    return tensors.nbytes_of(value) if isinstance(value, Tensor) else 0
