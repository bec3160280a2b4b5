"""The codebook family: each value becomes the number of a bucket. From hivemind and NVFlare."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...kernels import arrays
from ...kernels.formats import FOUR_BIT_LEVELS, SMALLEST_STEP, TILE, borders_of
from ...paddle_compat import tensors
from ...paddle_compat.tensors import reinterpret
from ..base import FlatCodec, TileCodec
from ..pieces import TileRange
from . import blocks

_ONE = np.ones(1, np.float32)


class FourBitCodebook(TileCodec):
    aligns_rows = True

    def pack_tiles(self, tiles: Tensor, padding: blocks.Padding = ()) -> Tensor:
        halves, poison = blocks.split_off_poison(tiles.reshape([-1, TILE // 2]))
        scale = blocks.peak_of(halves)
        codes = blocks.nearest_level(halves / scale, FOUR_BIT_LEVELS[self.name])
        nibbles = blocks.pack_nibbles(codes.reshape([-1, TILE]))
        return blocks.as_bytes((scale + poison).reshape([-1, 2]), nibbles)

    def unpack_tiles(self, packed: Tensor) -> Tensor:
        levels = FOUR_BIT_LEVELS[self.name]
        units = blocks.value_of(blocks.unpack_nibbles(packed[:, 8:]), (*levels, levels[-1]))
        scales = reinterpret(packed[:, :8], paddle.float32).reshape([-1, 1])
        return (units.reshape([-1, TILE // 2]) * scales).reshape([-1, TILE])


class ByteCodebook(FlatCodec):
    """A codec whose payload is a header of fp32 numbers, then one byte for each value."""

    @abstractmethod
    def header_size(self, count: int) -> int: ...

    @abstractmethod
    def encode_on_cpu(self, values: np.ndarray, header: np.ndarray, codes: np.ndarray) -> None: ...

    @abstractmethod
    def decode_on_cpu(self, header: np.ndarray, codes: np.ndarray, values: np.ndarray) -> None: ...

    def has_kernels(self, tensor: Tensor) -> bool:
        return tensors.runs_on_numba(tensor)

    def nbytes(self, count: int) -> int:
        return 4 * self.header_size(count) + count if count else 0

    def encode_with_kernels(self, values: Tensor) -> Tensor:
        count = tensors.count_of(values)
        if values.dtype != paddle.float32:
            values = TileRange.whole(count).read(values)
        payload = tensors.empty(self.nbytes(count), paddle.uint8, values)
        self.encode_on_cpu(tensors.as_numpy(values), *self._arrays_in(payload, count))
        return payload

    def decode_with_kernels(self, payload: Tensor, count: int, dtype: Any) -> Tensor:
        values = tensors.empty(count, paddle.float32, payload)
        self.decode_on_cpu(*self._arrays_in(payload, count), tensors.as_numpy(values))
        if dtype == paddle.float32:
            return values
        narrow = tensors.empty(count, dtype, payload)
        TileRange.whole(count).write(narrow, values, self.fp16_ceiling)
        return narrow

    def _arrays_in(self, payload: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
        octets = tensors.as_numpy(payload)
        return octets[:-count].view(np.float32), octets[-count:]

    def _tensors_in(self, payload: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return reinterpret(payload[:-count], paddle.float32), payload[-count:]

    def _joined(self, header: Tensor, codes: Tensor) -> Tensor:
        return paddle.concat(
            [reinterpret(header.reshape([-1]), paddle.uint8), codes.astype("uint8")]
        )


def _dynamic_levels() -> blocks.Levels:
    """Dettmers' dynamic code: 64 levels in the decade below 1, and half as many in each next."""
    positive = [
        10.0**-decade * (0.1 + 0.9 * (step + 0.5) / (64 >> decade))
        for decade in range(7)
        for step in range(64 >> decade)
    ]
    return tuple(sorted([*(-level for level in positive), 0.0, *positive, 1.0]))


class Blockwise8Bit(ByteCodebook):
    name = "blockwise8bit"
    BLOCK = 4096
    LEVELS = _dynamic_levels()

    def header_size(self, count: int) -> int:
        return -(-count // self.BLOCK)

    def encode_portable(self, values: Tensor) -> Tensor:
        rows, poison = blocks.split_off_poison(blocks.as_blocks(values, self.BLOCK))
        scale = blocks.peak_of(rows)
        codes = blocks.nearest_level(rows / scale, self.LEVELS)
        return self._joined(scale + poison, codes.reshape([-1])[: values.shape[0]])

    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        scales, codes = self._tensors_in(payload, count)
        units = blocks.as_blocks(blocks.value_of(codes, self.LEVELS), self.BLOCK)
        return (units * scales.unsqueeze(1)).reshape([-1])[:count]

    def encode_on_cpu(self, values: np.ndarray, header: np.ndarray, codes: np.ndarray) -> None:
        arrays.block_peaks(values, self.BLOCK, header)
        header[:] = np.where(np.isfinite(header), header.clip(SMALLEST_STEP), np.nan)
        _bucketize(values, 0.0, header, self.BLOCK, borders_of(self.LEVELS), codes)

    def decode_on_cpu(self, header: np.ndarray, codes: np.ndarray, values: np.ndarray) -> None:
        arrays.look_up(codes, np.array(self.LEVELS, np.float32), header, self.BLOCK, values)


class BucketMeans(ByteCodebook):
    """255 buckets that decode to their means, and a last one for zeros, which stay exact."""

    BUCKETS = 256

    @abstractmethod
    def buckets_portable(self, unit: Tensor) -> Tensor:
        """The bucket of each value, as fp32. The values lie in [-1, 1]."""

    @abstractmethod
    def buckets_on_cpu(self, values: np.ndarray, codes: np.ndarray) -> None: ...

    def header_size(self, count: int) -> int:
        return self.BUCKETS

    def encode_portable(self, values: Tensor) -> Tensor:
        row, poison = blocks.split_off_poison(values.unsqueeze(0))
        size = blocks.peak_of(row).reshape([1])
        values, last = row.reshape([-1]), paddle.full_like(values, self.BUCKETS - 1)
        codes = paddle.where(blocks.is_zero(values), last, self.buckets_portable(values / size))
        # Sums of integers, since a GPU adds in any order and floats would then vary by run.
        one = 2.0 ** (62 - values.shape[0].bit_length())
        terms = paddle.stack([values / size * one, paddle.ones_like(values)], axis=1).astype(
            "int64"
        )
        empty = tensors.zeros(2 * self.BUCKETS, paddle.int64, values).reshape([-1, 2])
        sums = paddle.scatter_nd_add(empty, codes.astype("int32").unsqueeze(1), terms)
        sums = sums.astype("float32")
        means = (sums[:, 0] * (1 / one) / sums[:, 1].clip(min=1)).clip(-1, 1) * size
        return self._joined(means + poison.reshape([1]), codes)

    def decode_portable(self, payload: Tensor, count: int) -> Tensor:
        return blocks.look_up(*self._tensors_in(payload, count))

    def encode_on_cpu(self, values: np.ndarray, header: np.ndarray, codes: np.ndarray) -> None:
        arrays.block_peaks(values, len(values), header[:1])
        if np.isfinite(header[0]):
            self.buckets_on_cpu(values, codes)
            arrays.bucket_means(values, codes, header)
        else:
            header[:], codes[:] = np.nan, self.BUCKETS - 1

    def decode_on_cpu(self, header: np.ndarray, codes: np.ndarray, values: np.ndarray) -> None:
        arrays.look_up(codes, header, _ONE, len(codes), values)


class Uniform8Bit(BucketMeans):
    name = "uniform8bit"
    WIDTH = 6 / 255
    """The width of a bucket, in standard deviations."""

    def buckets_portable(self, unit: Tensor) -> Tensor:
        centered = unit - unit.mean()
        width = ((centered * centered).mean().sqrt() * self.WIDTH).clip(min=SMALLEST_STEP)
        return paddle.round((centered / width).clip(-127, 127)) + 127

    def buckets_on_cpu(self, values: np.ndarray, codes: np.ndarray) -> None:
        mean, deviation = arrays.mean_and_deviation(values)
        width = np.array([max(deviation * self.WIDTH, SMALLEST_STEP)], np.float32)
        _bucketize(values, mean, width, len(values), np.arange(-126.5, 127), codes)


class Quantile8Bit(BucketMeans):
    name = "quantile8bit"
    SAMPLE = 1 << 16
    """The most values that are sorted to find the quantiles."""

    def buckets_portable(self, unit: Tensor) -> Tensor:
        # By the same formula as on the CPU, since a copy from the host would wait for the device.
        sample, ranks = self._picks(len(unit), lambda *ends: paddle.arange(*ends, dtype="int64"))
        borders = paddle.gather(paddle.sort(paddle.gather(unit, sample)), ranks)
        return blocks.count_below(unit, paddle.concat([borders, paddle.ones_like(unit[:1])]))

    def buckets_on_cpu(self, values: np.ndarray, codes: np.ndarray) -> None:
        sample, ranks = self._picks(len(values), np.arange)
        _bucketize(values, 0.0, _ONE, len(values), np.sort(values[np.sort(sample)])[ranks], codes)

    def _picks(self, count: int, arange: Any) -> tuple[Any, Any]:
        """Which values are sampled, and the ranks of the borders among them."""
        size = min(count, self.SAMPLE)
        # A prime stride, which cannot fall in step with a matrix's columns.
        sample = arange(size) * 2_147_483_647 % count
        # The outermost buckets lose the most, so they get half a share.
        borders = self.BUCKETS - 2
        return sample, arange(1, 2 * borders, 2) * size // (2 * borders)


def _bucketize(
    values: np.ndarray,
    shift: float,
    scales: np.ndarray,
    block: int,
    borders: Any,
    codes: np.ndarray,
) -> None:
    borders = np.append(borders, np.inf).astype(np.float32)
    guesses = np.empty(arrays.CELLS, np.uint8)
    arrays.first_codes(borders, guesses)
    arrays.bucketize(values, shift, scales, block, borders, guesses, codes)
