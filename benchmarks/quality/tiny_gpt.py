"""A byte-level GPT in so few ops that thousands of steps take seconds."""

from __future__ import annotations

import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

VOCABULARY, CONTEXT, HEADS, BLOCKS = 128, 32, 2, 2


def windows_of(ids: Any, length: int) -> np.ndarray:
    """Runs of tokens that do not overlap, shuffled."""
    windows = np.array(ids[: len(ids) // length * length], np.int64).reshape(-1, length)
    return np.random.default_rng(0).permutation(windows)


def python_source() -> np.ndarray:
    """Windows of the standard library's code, which is so long that no part is read twice."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b" ".join(word for module in modules for word in module.read_bytes().split())
    return windows_of(np.frombuffer(text, np.uint8) % VOCABULARY, CONTEXT + 1)


def _normal(inputs: int) -> nn.initializer.Initializer:
    return nn.initializer.Normal(std=0.5 / inputs**0.5)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, _normal(inputs), bias_attr=False)


def _normed(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1])


class Block(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend, self.mix = _linear(width, 3 * width), _linear(width, width)
        self.up, self.down = _linear(width, 4 * width), _linear(4 * width, width)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        size = hidden.shape[-1] // HEADS
        heads = self.attend(_normed(hidden)).reshape([-1, CONTEXT, 3, HEADS, size])
        query, key, value = heads.transpose([2, 0, 3, 1, 4]).unbind()
        scores = paddle.matmul(query * size**-0.5, key, transpose_y=True) + mask
        seen = (functional.softmax(scores) @ value).transpose([0, 2, 1, 3])
        hidden = hidden + self.mix(seen.reshape(hidden.shape))
        return hidden + self.down(functional.relu(self.up(_normed(hidden))))


class TinyGPT(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width, weight_attr=_normal(width))
        self.positions = self.create_parameter([CONTEXT, width], _normal(width))
        self.blocks = nn.LayerList(Block(width) for _ in range(BLOCKS))
        self.lm_head = _linear(width, VOCABULARY)
        self._mask = paddle.to_tensor(np.triu(np.full((CONTEXT, CONTEXT), -1e9, np.float32), 1))

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden = self.tokens(input_ids) + self.positions
        for block in self.blocks:
            hidden = block(hidden, self._mask)
        return self.lm_head(_normed(hidden))
