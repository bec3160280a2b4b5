"""How many values travel together."""

from __future__ import annotations

from ..codecs.base import FlatCodec
from ..config import Config
from ..kernels.formats import TILE
from .transport import Transport

# A device finishes a small bucket faster than Python can issue its calls.
_DEVICE_MB, _DEVICE_MB_FOR_EACH_LOCAL_RANK = 256, 64
# Gloo's calls block, so only small chunks let kernels and wire overlap. Larger groups make more
# calls for each chunk, and need larger chunks to pay for them.
_GLOO_BYTES_PER_RANK = 1 << 19


def chosen_bucket_mb(config: Config, transport: Transport) -> float | None:
    """None where the config leaves the size to a device's default."""
    return config.bucket_mb if transport.blocks or "bucket_mb" in config.model_fields_set else None


def bucket_mb_for(config: Config, transport: Transport, shares: int = 1) -> float:
    """What one rank encodes at once. A host that sums inside itself takes `shares` of those."""
    on_a_device = max(_DEVICE_MB / shares, _DEVICE_MB_FOR_EACH_LOCAL_RANK)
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
