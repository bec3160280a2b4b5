"""The cast family: codecs that store each value as a float."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from ...kernels.formats import FP8_LARGEST, SMALLEST_STEP
from ...paddle_compat.tensors import reinterpret, viewed_as
from ..base import TileCodec
from .blocks import Padding, as_bytes, nearest_level, peak_of, split_off_poison, value_of

_DTYPES = {"fp32": paddle.float32, "fp16": paddle.float16, "bf16": paddle.bfloat16}
_E4M3 = tuple(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float))


class Cast(TileCodec):
    """Rounds to the nearest float of its dtype. An overflow becomes inf, for a loss scaler."""

    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        if self.tile_format == "fp32":
            return reinterpret(tiles, paddle.uint8)
        return viewed_as(tiles.astype(_DTYPES[self.tile_format]), paddle.uint8)

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        if self.tile_format == "fp32":
            return reinterpret(packed, paddle.float32)
        return viewed_as(packed, _DTYPES[self.tile_format]).astype("float32")


class ScaledFp16(TileCodec):
    aligns_rows = True

    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        tiles, poison = split_off_poison(tiles)
        size = peak_of(tiles)
        mean = (tiles / size).mean(axis=1, keepdim=True)
        centered = tiles / size - mean
        deviation = (centered * centered).mean(axis=1, keepdim=True).sqrt()
        codes = centered / deviation.clip(min=SMALLEST_STEP)
        return as_bytes(mean * size + poison, deviation * size, codes.astype("float16"))

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        # In halves, since a value's distance from the mean may pass fp32's range.
        halves = reinterpret(packed[:, :8], paddle.float32) * 0.5
        codes = reinterpret(packed[:, 8:], paddle.float16).astype("float32")
        return (codes * halves[:, 1:] + halves[:, :1]) * 2.0


class Fp8(TileCodec):
    """Scaled e4m3 floats. They go through a table, since not every device has an fp8 dtype."""

    aligns_rows = True

    def pack_tiles(self, tiles: Tensor, padding: Padding = ()) -> Tensor:
        tiles, poison = split_off_poison(tiles)
        step = (peak_of(tiles) * (1 / FP8_LARGEST)).clip(min=SMALLEST_STEP)
        codes = nearest_level(tiles.abs() / step, _E4M3[:127]) + (tiles < 0).astype("float32") * 128
        return as_bytes(step + poison, codes.astype("uint8"))

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        return value_of(packed[:, 4:], _E4M3) * reinterpret(packed[:, :4], paddle.float32)


LOSSLESS_FOR = {paddle.float16: Cast("fp16"), paddle.bfloat16: Cast("bf16")}
"""The codec that carries each 16-bit dtype unchanged, to be summed in fp32 and not by the CCL."""
