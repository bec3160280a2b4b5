"""The exact steps inside a host, before and after a bucket crosses the link.

Each is a part of a `Job`: a kernel stage, a wire stage, and the start of the next kernel stage.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..codecs.base import FlatCodec
from ..codecs.cast import LOSSLESS_FOR
from ..codecs.catalog import get_codec
from ..codecs.packers import packer_for
from ..codecs.pieces import TileRange, read_pieces, write_pieces
from ..codecs.views import dtypes_of, first_tensor
from ..paddle_compat import tensors
from .host_plan import HostBucket
from .pipeline import Job
from .tasks import AllOf
from .transport import Hosts


class InsideHost:
    """Moves the buckets of some tensors between the ranks of this host."""

    def __init__(self, values: Sequence[Tensor], hosts: Hosts) -> None:
        self._values, self._hosts, self._inside = values, hosts, hosts.inside
        self._device_of, self._dtype = first_tensor(values), paddle.float32
        self.carrier: FlatCodec | None = None
        """The format in which all shares travel together. None if some rank here has no share."""
        self._has_reduce_scatter = False
        if not (inside := hosts.inside) or inside.size != hosts.group_count:
            return
        dtype, *others = dtypes_of(values)
        self._has_reduce_scatter = inside.reduce_scatter_method() == "native"
        # The CCL would sum 16 bits in 16 bits. An all-to-all sends as little, and we sum in fp32.
        is_direct = inside.all_to_all_method() == "native" or not self._has_reduce_scatter
        if dtype in LOSSLESS_FOR and not others and is_direct:
            self._dtype, self._has_reduce_scatter = dtype, False
        self.carrier = LOSSLESS_FOR.get(self._dtype, get_codec("none"))

    def sum(self, bucket: HostBucket, weight: float) -> Generator[Any, None, Tensor | None]:
        """Returns `weight` times the host's sum of this rank's share, in fp32."""
        inside = self._inside
        if bucket.side_by_side is None:
            shares = {
                group: read_pieces(share, self._values, count)
                for group, (share, count) in enumerate(zip(bucket.shares, bucket.counts))
                if share
            }
            yield
            yield AllOf(inside.start_sum(shares[group], group) for group in shares if inside)
            return _scaled(shares.get(self._hosts.local_rank), weight)
        assert inside is not None and self.carrier is not None
        count = max(bucket.counts)
        outgoing = read_pieces(bucket.side_by_side, self._values, count * inside.size, self._dtype)
        yield
        if self._has_reduce_scatter:
            total, task = inside.start_scattered_sum(outgoing)
            yield task
            return _scaled(total, weight)
        incoming, task = inside.all_to_all(_as_bytes(outgoing))
        yield task
        total = tensors.empty(count, paddle.float32, incoming)
        packer = packer_for(self.carrier, [total])
        packer.decode([TileRange.whole(count)], incoming, inside.size, weight)
        return total

    def gather(self, bucket: HostBucket, total: Tensor | None, ceiling: float) -> Job:
        """Store every share's result in the tensors."""
        if bucket.side_by_side is None:
            everything = dict(enumerate(bucket.shares))
            yield from self.hand_out(bucket, total, everything, list(everything), ceiling)
            return
        assert self._inside is not None and total is not None
        count, part = total.shape[0], total
        whole = tensors.empty(count * self._inside.size, self._dtype, total)
        if self._dtype != paddle.float32:  # The rounding that the tensors would get anyway.
            part = tensors.empty(count, self._dtype, total)
            write_pieces([TileRange.whole(count)], [part], total, ceiling)
        yield
        is_short = self._dtype != paddle.float32  # Some CCLs have no bf16.
        buffers = list(map(_as_bytes, (whole, part))) if is_short else [whole, part]
        yield self._inside.start_gather(*buffers)
        write_pieces(bucket.side_by_side, self._values, whole, ceiling)

    def hand_out(
        self,
        bucket: HostBucket,
        total: Tensor | None,
        wanted: dict[int, list[TileRange]],
        broadcast: Sequence[int],
        ceiling: float,
    ) -> Job:
        """Store some pieces of some shares. All the host's ranks name the same to `broadcast`."""
        sent = [group for group in broadcast if bucket.shares[group] and self._inside]
        results = {} if total is None else {self._hosts.local_rank: total}
        for group in sent:
            count = bucket.counts[group]
            if group in results:
                results[group] = tensors.narrow(results[group], 0, count)
            else:
                results[group] = tensors.empty(count, paddle.float32, self._device_of)
        yield
        inside = self._inside
        yield AllOf(inside.start_broadcast(results[group], group) for group in sent if inside)
        for group, result in results.items():
            if wanted.get(group):
                write_pieces(wanted[group], self._values, result, ceiling)


def _as_bytes(buffer: Tensor) -> Tensor:
    return tensors.viewed_as(buffer, paddle.uint8)


def _scaled(total: Tensor | None, weight: float) -> Tensor | None:
    return total if total is None or weight == 1 else total.scale_(weight)
