"""Measures the cost model's constants on the ranks of this job. All of them take part."""

from __future__ import annotations

import math
from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from ...codecs import backends
from ...codecs.base import FlatCodec
from ...codecs.catalog import get_codec
from ...codecs.formats import changes
from ...codecs.packers import packer_for
from ...codecs.pieces import Matrix
from ...collectives.hierarchy import hosts_of, sum_to_owners
from ...collectives.plans.bucket_size import bucket_mb_for, chunk_tiles_for
from ...comm.timing import grown_until_slow, seconds_for
from ...comm.transport import Transport
from ...compression.policy import takes_feedback
from ...config import Config
from ...kernels.formats import TILE
from ...paddle_compat import tensors
from ..passes import LONG_ENOUGH, to_owners_seconds
from ..weight_updates import WeightUpdates
from .cost_model import BUFFER_VALUES, CodecCost, Fleet

_MOST_BYTES, _LINK_SECONDS = 1 << 30, 0.2
_WORD = 4


class FleetCosts:
    """Times calls of the sizes that a job of `params` weights would give them by default."""

    def __init__(self, params: float, transport: Transport) -> None:
        self._params, self._world, self._config = int(params), transport, Config()
        self._hosts = hosts = hosts_of(transport, self._config)
        self._peers = len(hosts.members) if hosts else transport.size
        self._shares = hosts.group_count if hosts else 1

    def fleet(self) -> Fleet:
        world, hosts = self._world, self._hosts
        buffer = 4 * min(self._params, BUFFER_VALUES)
        int8 = get_codec("int8")
        payload = int8.nbytes(self._bucket_values(int8))
        return Fleet(
            self._peers,
            self._shares,
            reduce_scatter=self._per_sent_byte(_reduce_scatter, world, buffer),
            all_gather=self._per_sent_byte(_all_gather, world, buffer // 2),
            all_to_all=self._per_sent_byte(_all_to_all, hosts.between if hosts else world, payload),
            inside=self._per_sent_byte(_reduce_scatter, hosts.inside, buffer) if hosts else 0.0,
            memory=self._seconds_per_memory_byte(),
            gradient_buffer=self._smallest_sum(int8),
            weight_buffer=self._smallest_transfer(),
            has_kernels=bool(backends.kernels_for(paddle.zeros([1]))),
        )

    def codec(self, name: str, dtype: str) -> CodecCost:
        codec = get_codec(name)
        feedback = takes_feedback(self._config, codec)

        def seconds_of(count: int) -> float:
            # Under a hierarchy, the codec gets the host's sum.
            bucket = paddle.randn([count]).astype("float32" if self._hosts else dtype)
            return to_owners_seconds(codec, bucket, self._peers, feedback, self._world)

        count, seconds = grown_until_slow(seconds_of, self._bucket_values(codec), LONG_ENOUGH)
        return CodecCost(codec.bits, seconds / count)

    def _bucket_values(self, codec: FlatCodec) -> int:
        bucket_mb = bucket_mb_for(self._config, self._world, self._shares, self._hosts is not None)
        tiles = chunk_tiles_for(codec, self._world, bucket_mb, self._peers)
        return TILE * max(self._peers, min(tiles, self._params // self._shares // TILE))

    def _per_sent_byte(
        self, call: Callable[[Transport, Tensor], object], group: Transport | None, call_bytes: int
    ) -> float:
        """The seconds for each byte that a rank sends, timed on at most a step's gradients."""
        ranks = group.size if group else 2

        def calls_for(total: int) -> tuple[int, int]:
            words = max(1, min(total, call_bytes) // (_WORD * ranks)) * ranks
            return max(1, total // call_bytes), words

        def seconds_of(total: int) -> float:
            calls, words = calls_for(total)
            buffer = paddle.zeros([words], "float32")
            return seconds_for(lambda: [call(group, buffer) for _ in range(calls) if group], world)

        world, most = self._world, min(4 * self._params, _MOST_BYTES)
        total, seconds = grown_until_slow(seconds_of, most, _LINK_SECONDS)
        return seconds / (math.prod(calls_for(total)) * _WORD * (ranks - 1) / ranks)

    def _seconds_per_memory_byte(self) -> float:
        weights = paddle.zeros([min(self._params, BUFFER_VALUES) // 2 + 1], "float32")
        copy = paddle.zeros_like(weights)
        if backends.kernels_for(weights):
            seconds = seconds_for(lambda: changes.checksums([weights]), self._world)
        else:
            seconds = seconds_for(lambda: tensors.copy_into(copy, weights), self._world) / 2
        return seconds / tensors.nbytes_of(weights)

    def _smallest_sum(self, codec: FlatCodec) -> float:
        """The seconds of a sum with a tile for each owner: the host's time and the latency."""
        ranks = self._world.size
        with tensors.plain_ops():
            packer = packer_for(codec, tensors.cut(paddle.randn([TILE * ranks]), [TILE] * ranks))
            problem = packer, [Matrix(1, TILE)] * ranks, range(ranks), self._world, 1 / ranks
            return seconds_for(lambda: sum_to_owners(*problem, self._config), self._world)

    def _smallest_transfer(self) -> float:
        return WeightUpdates(self._config, TILE * self._world.size, self._world).measure()[0]


def _reduce_scatter(group: Transport, buffer: Tensor) -> None:
    group.reduce_scatter(buffer, ReduceOp.SUM)


def _all_gather(group: Transport, buffer: Tensor) -> None:
    group.start_gather(buffer, group.shard(buffer, group.rank)).wait()


def _all_to_all(group: Transport, buffer: Tensor) -> None:
    _, task = group.all_to_all(tensors.viewed_as(buffer, paddle.uint8))
    task.wait()
