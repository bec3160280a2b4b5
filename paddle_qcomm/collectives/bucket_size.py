"""How many values travel together."""

from __future__ import annotations

from ..codecs.base import FlatCodec
from ..config import Config
from ..kernels.formats import TILE
from .transport import Transport

# A device finishes a small bucket faster than Python can issue its calls.
_DEVICE_MB, _SHARE_MB = 256, 64
_OWNERS_SHARE_MB = 96
"""On a host of 8, one bucket then holds a whole buffer of `split_param`."""
# Gloo's calls block, so only small chunks let kernels and wire overlap. Larger groups make more
# calls for each chunk, and need larger chunks to pay for them.
_GLOO_BYTES_PER_RANK = 1 << 19


def chosen_bucket_mb(config: Config, transport: Transport) -> float | None:
    """None where the config leaves the size to a device's default."""
    return config.bucket_mb if transport.blocks or "bucket_mb" in config.model_fields_set else None


def bucket_mb_for(
    config: Config, transport: Transport, shares: int = 1, to_owners: bool = False
) -> float:
    """What one rank encodes at once. A host that sums inside itself takes `shares` of those."""
    on_a_device = max(_DEVICE_MB / shares, _OWNERS_SHARE_MB if to_owners else _SHARE_MB)
    return chosen_bucket_mb(config, transport) or on_a_device


def bucket_tiles(bucket_mb: float) -> int:
    return max(1, int(bucket_mb * 2**20) // (4 * TILE))


def chunk_tiles_for(codec: FlatCodec, transport: Transport, bucket_mb: float, ranks: int) -> int:
    """For a sum between that many ranks."""
    if not transport.blocks:
        return bucket_tiles(bucket_mb)
    nbytes = _GLOO_BYTES_PER_RANK * (2 if transport.shares_cores else 1)
    per_rank = max(1, int(nbytes * 8 / codec.bits) // TILE)
    return min(bucket_tiles(bucket_mb), per_rank * ranks)
