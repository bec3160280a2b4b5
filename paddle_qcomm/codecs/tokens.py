"""Encodes activations token by token, with no state and little work on the host."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import paddle
from paddle import Tensor

from ..kernels.formats import TILE, tiles_for
from ..kernels.tasks import Call, Task
from ..paddle_compat import tensors
from . import backends
from .base import TileCodec
from .catalog import get_codec
from .packers import Packer, packer_for
from .pieces import Matrix, TileRange

Tokens = Sequence[tuple[Tensor, int]]
"""Tensors, each with how many of its first tokens travel. Their payloads follow each other."""


class TokenCodec:
    """A codec for tokens of one width. Each starts a tile, so that none can change another."""

    def __init__(self, codec: TileCodec, width: int) -> None:
        self.codec, self.width, self.tiles = codec, width, tiles_for(width)
        self.nbytes = codec.nbytes(width)
        """The size of one token's payload."""
        self._encode = Call("encode", codec.tile_format)
        self._decode = Call("decode", codec.tile_format, ceiling=codec.fp16_ceiling)

    def encode(self, parts: Tokens, nbytes: int) -> Tensor:
        """The parts' payloads, and then zeros up to `nbytes`."""
        device_of, used = parts[0][0], self.nbytes * sum(count for _, count in parts)
        kernels = backends.kernels_for(device_of)
        if used and not kernels:
            with tensors.plain_ops():
                packer, pieces = self.packer_for(parts)
                return packer.encode(pieces, nbytes)
        allocate = tensors.empty if used == nbytes else tensors.zeros
        payload = allocate(nbytes, paddle.uint8, device_of)
        if used and kernels:
            dense = _dense(parts)
            kernels(self._encode, self._tasks(dense, payload.data_ptr()))
        return payload

    def decode(
        self, payloads: Tensor, parts: Tokens, sources: int = 1, is_sum: bool = False
    ) -> None:
        """Fill the parts with the sum of that many equal payloads. Only a sum may overflow fp16."""
        if not (dense := _dense(parts)):
            return
        call = self._decode
        if is_sum:
            call = Call("decode", call.format, False, sources, payloads.shape[0] // sources)
        if kernels := backends.kernels_for(payloads):
            kernels(call, self._tasks(dense, payloads.data_ptr()))
        else:
            with tensors.plain_ops():
                packer, pieces = self.packer_for(dense)
                packer.decode(pieces, payloads, sources, 1.0, call.ceiling)
        for (work, _), tensor in zip(dense, (tensor for tensor, count in parts if count)):
            if work is not tensor:
                with tensors.plain_ops():
                    paddle.assign(work, tensor)

    def merge(self, payloads: Tensor, sources: int) -> Tensor:
        """The payload of the sum of that many equal payloads."""
        tiles = payloads.shape[0] // sources // self.codec.tile_bytes
        with tensors.plain_ops():
            packer = packer_for(self.codec, [payloads])
            return packer.merge([TileRange.whole(tiles * TILE)], payloads, sources, 1.0)

    def packer_for(self, parts: Tokens) -> tuple[Packer, list[TileRange]]:
        """A packer with the parts' pieces. It has views of its own, which autograd cannot see."""
        views, pieces, offset = [], list[TileRange](), 0
        for tensor, count in _dense(parts):
            flat = tensors.narrow(tensor, 0, tensor.shape[0]).reshape([-1])
            views.append(tensors.narrow(flat, 0, count * self.width))
            matrix = Matrix(count, self.width)
            pieces.append(TileRange(len(pieces), matrix, 0, count, 0, self.width, offset))
            offset += count * self.nbytes
        return packer_for(self.codec, views), pieces

    def _tasks(self, parts: Tokens, payload: int) -> list[Task]:
        tasks = []
        for tensor, count in parts:
            size, element = tensor.element_size(), tensors.ELEMENTS[tensor.dtype]
            # Without padding, one long row has the same tiles, and spares the kernel a division.
            rows, width = (count, self.width) if self.width % TILE else (1, count * self.width)
            tasks.append(Task(tensor.data_ptr(), element, rows, width, width * size, size, payload))
            payload += count * self.nbytes
        return tasks


@lru_cache(maxsize=256)
def token_codec(name: str, width: int) -> TokenCodec:
    codec = get_codec(name)
    assert isinstance(codec, TileCodec)
    return TokenCodec(codec, width)


def _dense(parts: Tokens) -> Tokens:
    return [(tensors.dense(tensor), count) for tensor, count in parts if count]
