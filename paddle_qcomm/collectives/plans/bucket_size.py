"""How many values travel together.

A config and a group's hosts give a bucket's full size. Where the memory budget is too small for
that, a bucket travels in parts. Each tile keeps its route and its arithmetic, and so its bits.
Work whose result does depend on the size has a small, fixed one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ...codecs.base import FlatCodec, TileCodec
from ...codecs.interned import interned
from ...codecs.packers import Packer
from ...codecs.pieces import Matrix
from ...codecs.views import first_tensor
from ...comm.transport import Hosts, Transport
from ...config import Config
from ...kernels.formats import TILE
from .memory_budget import Budget

SMALL_BUCKET_MB = 25.0
"""The size on Gloo, and wherever it must be fixed, unless the config names one."""
# A device finishes a small bucket faster than Python can issue its calls.
_DEVICE_MB, _SHARE_MB = 256, 64
# On a host of 8, one bucket then holds a whole buffer of `split_param`.
_OWNERS_SHARE_MB = 96
# Gloo's calls block, so only small chunks let kernels and wire overlap. Larger groups make more
# calls for each chunk, and need larger chunks to pay for them.
_GLOO_BYTES_PER_RANK = 1 << 19
_MOST_GROWTH = 3  # Of those chunks on a fast link. Larger ones leave too little to overlap.
_SMALLEST_MB = 1 / 8
# What a sum holds at its peak, at most. A test measures it on each route.
# In a bucket's payloads: those that are encoded, sent and received.
_PAYLOADS = 8
_TEMPORARIES = 6  # In fp32 buckets, if the codec runs as Paddle ops.
_HOST_BUCKETS, _HOST_TEMPORARIES = 5.5, 2  # In a host's fp32 buckets, for the sums inside it.


class BucketSize(NamedTuple):
    """What one rank encodes at once, in MiB of fp32."""

    full_mb: float
    """The size where memory is plentiful."""
    mb: float
    """The size within the budget."""


def chosen_bucket_mb(config: Config, transport: Transport) -> float | None:
    """The size that the config or Gloo fixes. None where it is left to a device's default."""
    return config.bucket_mb or (SMALL_BUCKET_MB if transport.blocks else None)


def bucket_mb_for(
    config: Config, transport: Transport, shares: int = 1, to_owners: bool = False
) -> float:
    """A bucket's full size. A host that sums inside itself takes `shares` of those."""
    on_a_device = max(_DEVICE_MB / shares, _OWNERS_SHARE_MB if to_owners else _SHARE_MB)
    return chosen_bucket_mb(config, transport) or on_a_device


def fixed_bucket_mb(config: Config, transport: Transport, shares: int = 1) -> float:
    """The size for work whose result depends on it, and that memory therefore must not change."""
    return chosen_bucket_mb(config, transport) or SMALL_BUCKET_MB / shares


def bucket_size_for(
    packer: Packer,
    matrices: Sequence[Matrix],
    config: Config,
    transport: Transport,
    budget: Budget,
    hosts: Hosts | None = None,
    to_owners: bool = False,
    stays_in_flight: bool = False,
) -> BucketSize:
    """The size of one sum's buckets. All ranks find the same, whichever host they are on."""
    codec, shares = packer.codec, hosts.group_count if hosts else 1
    if chosen_bucket_mb(config, transport) or not isinstance(codec, TileCodec):
        return BucketSize(*[fixed_bucket_mb(config, transport, shares)] * 2)
    how = codec, stays_in_flight, codec.has_kernels(first_tensor(packer.values))
    factor = buckets_held(shares if hosts else 0, *how)
    full_mb = bucket_mb_for(config, transport, shares, to_owners)
    call_mb = _tiles_in(interned(matrices)) * TILE * 4 / 2**20
    as_one_bucket = call_mb * buckets_held(1 if hosts else 0, *how)
    wanted = int(min(full_mb * factor, as_one_bucket) * 2**20)
    if (allowed := budget.limit_for(wanted)) == wanted:
        return BucketSize(full_mb, full_mb)
    return BucketSize(full_mb, halved_until(full_mb, max(allowed / factor / 2**20, _SMALLEST_MB)))


def buckets_held(shares: int, codec: FlatCodec, stays_in_flight: bool, has_kernels: bool) -> float:
    """The most memory that a sum takes at a time, in buckets. A flat sum has no `shares`."""
    buffers = _PAYLOADS * codec.bits / 32 + shares * _HOST_BUCKETS
    if stays_in_flight:  # Several buckets then start together, beside those of the sum before.
        buffers *= 2
    if has_kernels:
        return buffers
    return buffers + _TEMPORARIES + shares * _HOST_TEMPORARIES


def halved_until(size: float, most: float) -> float:
    """The size, halved until it is at most `most`, so that similar budgets share their plans."""
    while size > most:
        size /= 2
    return size


def bucket_tiles(bucket_mb: float) -> int:
    return max(1, int(bucket_mb * 2**20) // (4 * TILE))


def chunk_tiles_for(codec: FlatCodec, transport: Transport, bucket_mb: float, ranks: int) -> int:
    """The tiles in a chunk of a sum between that many ranks."""
    if not transport.blocks:
        return bucket_tiles(bucket_mb)
    nbytes = _GLOO_BYTES_PER_RANK * (2 if transport.shares_cores else 1)
    per_rank = max(1, int(nbytes * 8 / codec.bits) // TILE)
    return min(bucket_tiles(bucket_mb), per_rank * ranks)


def grown_for_the_link(tiles: int, packer: Packer, transport: Transport, bucket_mb: float) -> int:
    """A chunk's tiles, times the Gbit/s that the group has reached, so that it takes fewer calls.

    That speed differs between runs, so a chunk stays as it is where its size decides any bit.
    """
    if packer.residuals or not isinstance(packer.codec, TileCodec):
        return tiles
    growth = min(transport.agreed.fastest_gbit, _MOST_GROWTH)
    return max(tiles, min(growth * tiles, bucket_tiles(bucket_mb)))


@lru_cache(maxsize=1024)
def _tiles_in(matrices: tuple[Matrix, ...]) -> int:
    return sum(matrix.tiles for matrix in matrices)
