"""A codec of your own: one class and one registration. This script then runs finetune.py.

    PADDLE_DISTRI_BACKEND=gloo fleetrun --nproc_per_node 2 examples/own_codec.py \
        --qcomm examples/own_codec.yaml
"""

from collections.abc import Sequence
from typing import Any

import paddle

import paddle_qcomm as qcomm


class Linear8(qcomm.Codec):
    """One fp32 scale, then a signed byte for each value."""

    name = "linear8"

    def nbytes(self, count: int) -> int:
        return 4 + count

    def encode(self, tensor: paddle.Tensor) -> paddle.Tensor:
        # An inf or NaN must come out non-finite, or a loss scaler would miss the overflow.
        zero_or_nan = (tensor * 0).sum()
        scale = (tensor.abs().max() / 127).clip(min=1e-37) + zero_or_nan
        codes = (tensor / scale).round().astype("int8")
        return paddle.concat([scale.reshape([1]).view("uint8"), codes.view("uint8")])

    def decode(
        self, payload: paddle.Tensor, shape: Sequence[int], dtype: Any = "float32"
    ) -> paddle.Tensor:
        # Tensor.view() misreads a slice with an offset, and cannot widen in Paddle 2.6.
        scale, codes = paddle.empty([1], "float32"), payload.view("int8")[4:]
        scale.view("uint8").copy_(payload[:4], False)
        return (codes.astype("float32") * scale).reshape(shape).astype(dtype)


qcomm.register_codec(Linear8())  # Before the arguments are parsed.

if __name__ == "__main__":
    from finetune import main

    main()
