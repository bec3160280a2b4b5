"""The exact steps inside a host, before and after a bucket crosses the link.

Each is a part of a `Job`: a kernel stage, a wire stage, and the start of the next kernel stage.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..codecs import backends
from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.formats.cast import LOSSLESS_FOR
from ..codecs.packers import packer_for
from ..codecs.pieces import TileRange, all_of, read_pieces, sum_of_parts, write_pieces
from ..codecs.views import dtypes_of, first_tensor
from ..comm.tasks import AllOf
from ..comm.transport import Hosts
from ..kernels.formats import TILE
from ..paddle_compat import tensors
from .pipeline import Job
from .plans.chunks import divide_up, round_up
from .plans.hosts import HostBucket

_FP32 = get_codec("none")


class InsideHost:
    """Moves the buckets of some tensors between the ranks of this host."""

    def __init__(self, values: Sequence[Tensor], hosts: Hosts) -> None:
        self._values, self._hosts, self._inside = values, hosts, hosts.inside
        self._device_of = first_tensor(values)
        dtype, *others = dtypes_of(values)
        narrow = None if others else LOSSLESS_FOR.get(dtype)
        self._dtype, self._format = (dtype, narrow) if narrow else (paddle.float32, _FP32)
        is_even = hosts.inside is not None and hosts.inside.size == hosts.group_count
        self.carrier: FlatCodec | None = self._format if is_even else None
        """The format in which all shares travel together. None if some rank here has no share."""

    def sum(self, bucket: HostBucket, factor: float) -> Generator[Any, None, Tensor | None]:
        """Returns `factor` times the host's sum of this rank's share, in fp32.

        The values travel in an all-to-all, and we add them in rank order. A device's CCL would sum
        16 bits in 16 bits, and in an order that depends on the bucket's size and so on the memory.
        """
        inside, local_rank = self._inside, self._hosts.local_rank
        if inside is None or (bucket.side_by_side is None and inside.blocks):
            return (yield from self._sum_each_share(bucket, factor))
        pieces, count = bucket.side_by_side, max(bucket.counts)
        if pieces is None:  # Each rank sums an equal part of the bucket, whoever's share that is.
            pieces = bucket.in_a_row(self._format)
            count = round_up(divide_up(sum(bucket.counts), inside.size), TILE)
        outgoing = read_pieces(pieces, self._values, count * inside.size, self._dtype)
        yield
        incoming, task = inside.all_to_all(self._for_the_wire(outgoing))
        if bucket.side_by_side is None:
            task.wait()
        else:
            yield task
        del outgoing
        total = self._sum_of_parts(incoming, count, inside.size, factor)
        del incoming
        if bucket.side_by_side is not None:
            return total
        whole, task = inside.all_gather(total)
        yield task
        if local_rank >= len(bucket.shares) or not bucket.shares[local_rank]:
            return None
        start = sum(bucket.counts[:local_rank])
        return tensors.narrow(whole, start, start + bucket.counts[local_rank])

    def _sum_each_share(
        self, bucket: HostBucket, factor: float
    ) -> Generator[Any, None, Tensor | None]:
        """`sum` with a call for each share: on a lone rank, and for Gloo's fixed buckets."""
        inside = self._inside
        shares = {
            group: read_pieces(share, self._values, count)
            for group, (share, count) in enumerate(zip(bucket.shares, bucket.counts))
            if share
        }
        yield
        yield AllOf(inside.start_sum(shares[group], group) for group in shares if inside)
        total = shares.get(self._hosts.local_rank)
        return total if total is None or factor == 1 else total.scale_(factor)

    def _sum_of_parts(self, parts: Tensor, count: int, ranks: int, factor: float) -> Tensor:
        if kernels := backends.kernels_for(parts):
            return sum_of_parts(kernels, parts, ranks, count, self._dtype, factor)
        total = tensors.empty(count, paddle.float32, parts)
        payloads = tensors.viewed_as(parts, paddle.uint8) if self._format is _FP32 else parts
        packer_for(self._format, [total]).decode(all_of(count), payloads, ranks, factor)
        return total

    def _for_the_wire(self, buffer: Tensor) -> Tensor:
        """The buffer as fp32 or as bytes, since some CCLs have no bf16."""
        return buffer if self._format is _FP32 else tensors.viewed_as(buffer, paddle.uint8)

    def gather(self, bucket: HostBucket, total: Tensor | None, ceiling: float) -> Job:
        """Store every share's result in the tensors."""
        if bucket.side_by_side is None:
            everything = dict(enumerate(bucket.shares))
            yield from self.hand_out(bucket, total, everything, list(everything), ceiling)
            return
        assert self._inside is not None and total is not None
        count, part = total.shape[0], total
        whole = tensors.empty(count * self._inside.size, self._dtype, total)
        if self._format is not _FP32:  # The rounding that the tensors would get anyway.
            part = tensors.empty(count, self._dtype, total)
            write_pieces(all_of(count), [part], total, ceiling)
        yield
        buffers = list(map(self._for_the_wire, (whole, part)))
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
