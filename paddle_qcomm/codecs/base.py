"""What a codec is, and what the built-in ones share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import FP16_LARGEST, TILE, TILE_BYTES, tiles_for
from ..kernels.tasks import Call
from ..paddle_compat import tensors
from . import backends
from .formats.blocks import Padding, as_blocks, padding_of
from .pieces import Matrix, TileRange


class Codec(ABC):
    """Turns floats into bytes and back. Derive from it for a codec of your own.

    Example:
        >>> class Half(qcomm.Codec):
        ...     name = "half"
        ...
        ...     def nbytes(self, count):
        ...         return 2 * count
        ...
        ...     def encode(self, tensor):
        ...         return tensor.astype("float16").flatten().view("uint8")
        ...
        ...     def decode(self, payload, shape, dtype="float32"):
        ...         return payload.view("float16").reshape(shape).astype(dtype)
    """

    name: str

    aligns_rows = False
    """Whether each embedding row should start a block, so that rows never share a scale."""

    @abstractmethod
    def nbytes(self, count: int) -> int:
        """Tell a payload's size, which must not depend on the values.

        Args:
            count: The number of values.

        Returns:
            The bytes that `encode` makes of them.
        """

    @abstractmethod
    def encode(self, tensor: Tensor) -> Tensor:
        """Compress a tensor.

        Args:
            tensor: Of fp32, fp16 or bf16, in any shape. A registered codec gets flat fp32 only.

        Returns:
            A flat uint8 tensor of `nbytes` bytes, on the same device.

        Raises:
            TypeError: For another dtype.
        """

    @abstractmethod
    def decode(self, payload: Tensor, shape: Sequence[int], dtype: Any = "float32") -> Tensor:
        """Restore a tensor.

        Args:
            payload: What `encode` returned.
            shape: That of the result.
            dtype: That of the result: fp32, fp16 or bf16.

        Returns:
            The values that `payload` stands for.

        Raises:
            ValueError: If the payload's size does not fit the shape.
        """


class FlatCodec(Codec):
    """A codec that checks its input, and works on flat values: by kernels, or else Paddle ops."""

    survey: FlatCodec | None = None
    """The codec that sums up each tile in one byte, if a tile's size depends on the values.
    Ranks take the largest of each byte, and `layout_for` turns those into sizes."""

    def layout_for(self, surveyed: np.ndarray) -> np.ndarray:
        """The position of each tile, and of the last one's end."""
        raise NotImplementedError

    @property
    def bits(self) -> float:
        """The bits sent for each value of a large tensor."""
        return 8 * self.nbytes(1 << 20) / (1 << 20)

    @property
    def fp16_ceiling(self) -> float:
        """The most that the codec's error can make of a finite fp16 value."""
        return FP16_LARGEST * (1 + 2 ** (6 - self.bits))

    def for_piece(self, piece: TileRange) -> FlatCodec:
        return self

    def has_kernels(self, tensor: Tensor) -> bool:
        return backends.kernels_for(tensor) is not None

    def backend_for(self, tensor: Tensor) -> str:
        return backends.name_for(tensor) if self.has_kernels(tensor) else "Paddle ops"

    def __repr__(self) -> str:
        return f"<codec {self.name}>"

    def encode(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.dtype not in tensors.ELEMENTS:
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{self.name} encodes fp32, fp16 or bf16 Paddle tensors, not {kind}")
        count = tensors.count_of(tensor)
        if count == 0 or self.nbytes(count) == 0:
            return tensors.empty(0, paddle.uint8, tensor)
        with tensors.plain_ops():
            values = tensors.dense(tensor)
            if self.has_kernels(values):
                return self.encode_with_kernels(values)
            return self.encode_portable(values.reshape([count]).astype("float32"))

    def decode(self, payload: Tensor, shape: Sequence[int], dtype: Any = "float32") -> Tensor:
        count, dtype = math.prod(shape), _float_dtype(dtype)
        if not isinstance(payload, Tensor) or payload.dtype != paddle.uint8:
            raise TypeError("a payload is a uint8 Paddle tensor")
        if min(shape, default=0) < 0 or tensors.count_of(payload) != self.nbytes(count):
            raise ValueError(
                f"a payload of {tensors.count_of(payload)} bytes does not fit the shape "
                f"{list(shape)}, for which {self.name} writes {self.nbytes(max(count, 0))} bytes"
            )
        with tensors.plain_ops():
            if self.nbytes(count) == 0:
                values = tensors.zeros(count, dtype, payload)
            elif self.has_kernels(payload):
                payload = tensors.dense(payload)
                # A GPU faults on words that are not aligned.
                payload = tensors.copy_of(payload) if payload.data_ptr() % 4 else payload
                values = self.decode_with_kernels(payload, count, dtype)
            else:
                values = self.decode_portable(tensors.dense(payload), count)
                values = tensors.cast_within(values, dtype, self.fp16_ceiling)
            return values.reshape(list(shape))

    @abstractmethod
    def encode_portable(self, values: Tensor) -> Tensor:
        """Encode flat fp32 values with Paddle ops. This defines the format."""

    @abstractmethod
    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        """Decode to flat fp32 values with Paddle ops."""

    def encode_with_kernels(self, values: Tensor) -> Tensor:
        """Encode a contiguous tensor of any shape and float dtype."""
        raise NotImplementedError

    def decode_with_kernels(self, payload: Tensor, count: int, dtype: Any) -> Tensor:
        """Decode to flat values of `dtype`."""
        raise NotImplementedError


class FusedCodec(FlatCodec):
    """A codec whose kernels work tile by tile, straight on a tensor's memory."""

    tile_format: str
    layout: np.ndarray | None = None
    row_width: int = 0
    """A row's own width, if the values are rows that are padded to whole tiles."""

    def encode_with_kernels(self, values: Tensor) -> Tensor:
        piece = TileRange.whole(tensors.count_of(values), self.layout)
        payload = tensors.empty(self.nbytes(piece.count), paddle.uint8, values)
        if self.row_width:
            padded = tiles_for(self.row_width) * TILE
            rows = piece.count // padded
            piece = TileRange(0, Matrix(rows, padded), 0, rows, 0, self.row_width, 0, self.layout)
        backends.run(
            Call("encode", self.tile_format), [piece.task(values, payload.data_ptr())], values
        )
        return payload

    def decode_with_kernels(self, payload: Tensor, count: int, dtype: Any) -> Tensor:
        piece, values = TileRange.whole(count, self.layout), tensors.empty(count, dtype, payload)
        call = Call("decode", self.tile_format, ceiling=self.fp16_ceiling)
        backends.run(call, [piece.task(values, payload.data_ptr())], values)
        return values


class TileCodec(FusedCodec):
    """A codec with the same bytes for each tile of 128 values, so a payload splits anywhere."""

    def __init__(self, name: str, tile_format: str | None = None) -> None:
        self.name = name
        self.tile_format = tile_format or name
        self.tile_bytes = TILE_BYTES[self.tile_format]

    @abstractmethod
    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        """Encodes fp32 [n, 128] as uint8 [n, tile_bytes]. Leaves `tiles` as they are."""

    @abstractmethod
    def unpack_tiles(self, packed: Tensor) -> Tensor:
        """Decodes uint8 [n, tile_bytes] to fp32 [n, 128], in new memory."""

    def nbytes(self, count: int) -> int:
        return tiles_for(count) * self.tile_bytes

    def encode_portable(self, values: Tensor) -> Tensor:
        padding = padding_of(values.shape[0], self.row_width)
        return self.pack_tiles(as_blocks(values), padding).reshape([-1])

    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        tiles = self.unpack_tiles(payload.reshape([-1, self.tile_bytes]))
        return tensors.narrow(tiles.reshape([-1]), 0, count)


def _float_dtype(dtype: Any) -> Any:
    found = getattr(paddle, dtype, None) if isinstance(dtype, str) else dtype
    if found not in tensors.ELEMENTS:
        raise TypeError(f"codecs decode to float32, float16 or bfloat16, not {dtype!r}")
    return found
