"""Cuts tensors into the buckets of a hierarchical sum, and each bucket into its shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..codecs.base import FlatCodec
from ..codecs.catalog import get_codec
from ..codecs.pieces import Matrix, TileRange
from ..kernels.formats import TILE
from .owner_plan import runs_by_owner, split
from .plan import Tiles, divide_up, lay_out

_MOST_PADDING = 1.5


@dataclass(frozen=True)
class HostBucket:
    shares: list[list[TileRange]]
    """By inter-host group, each laid out in fp32."""
    counts: list[int]
    """The values in each share, as whole tiles."""
    side_by_side: list[TileRange] | None
    """All pieces in one buffer, in which each share is as large as the largest, so that one call
    serves the whole host. None if they need a call each."""


@dataclass(frozen=True)
class OwnedBucket(HostBucket):
    targets: list[int]
    """The owner's host, for each piece of this rank's share."""
    wanted: dict[int, list[TileRange]]
    """The pieces that this rank owns, by inter-host group."""
    broadcast: list[int]
    """The groups that carry the values of a rank on this host that is in no group."""
    leaving_tiles: int
    """Those whose owner is on another host."""


@lru_cache(maxsize=1024)
def plan_for_all(
    matrices: tuple[Matrix, ...], share_tiles: int, groups: int, carrier: FlatCodec | None
) -> list[HostBucket]:
    """`carrier` is the format inside the host. None if its ranks do not all have a share."""
    tiles, buckets = Tiles(matrices), []
    for first, stop in tiles.runs(share_tiles * groups, groups):
        size = divide_up(stop - first, groups)
        cuts = [min(first + group * size, stop) for group in range(groups + 1)]
        shares = [list(tiles.pieces(*ends)) for ends in zip(cuts, cuts[1:])]
        whole = lay_out(list(tiles.pieces(first, stop)), carrier)[0] if carrier else None
        buckets.append(HostBucket(*_in_fp32(shares), whole))
    return buckets


@lru_cache(maxsize=1024)
def plan_for_owners(
    matrices: tuple[Matrix, ...],
    owners: tuple[int, ...],
    members: tuple[tuple[int, ...], ...],
    rank: int,
    share_tiles: int,
    carrier: FlatCodec | None,
) -> list[OwnedBucket]:
    """`members` are the ranks on each host. An owner's values take its own inter-host group."""
    tiles, buckets, groups = Tiles(matrices), [], min(map(len, members))
    host_of = {member: host for host, ranks in enumerate(members) for member in ranks}
    neighbors = members[host_of[rank]]
    served = [[owner for ranks in members for owner in ranks[at::groups]] for at in range(groups)]
    runs = runs_by_owner(tiles, owners, len(host_of))
    busiest = max(sum(runs[owner][1] - runs[owner][0] for owner in group) for group in served)
    for row in zip(*(split(*run, divide_up(busiest, share_tiles)) for run in runs)):
        shares, counts = _in_fp32(
            [[piece for owner in group for piece in tiles.pieces(*row[owner])] for group in served]
        )
        is_even = 0 < groups * max(counts) <= _MOST_PADDING * sum(counts)
        whole = _padded(shares, max(counts), carrier) if carrier and is_even else None
        local_rank, own_group = neighbors.index(rank), neighbors.index(rank) % groups
        own = shares[local_rank] if local_rank < groups else []
        without_share = [at for at in range(groups, len(neighbors)) if _size(row[neighbors[at]])]
        buckets.append(
            OwnedBucket(
                *(shares, counts, whole),
                targets=[host_of[owners[piece.index]] for piece in own],
                wanted={own_group: [one for one in shares[own_group] if owners[one.index] == rank]},
                broadcast=sorted({at % groups for at in without_share}),
                leaving_tiles=sum(_size(row[owner]) for owner in host_of if owner not in neighbors),
            )
        )
    return buckets


def _size(run: tuple[int, int]) -> int:
    return run[1] - run[0]


def _in_fp32(shares: Sequence[list[TileRange]]) -> tuple[list[list[TileRange]], list[int]]:
    placed = [lay_out(share, get_codec("none"))[0] for share in shares]
    return placed, [sum(piece.tiles for piece in share) * TILE for share in shares]


def _padded(shares: Sequence[list[TileRange]], count: int, carrier: FlatCodec) -> list[TileRange]:
    return [
        replace(piece, offset=group * carrier.nbytes(count) + piece.offset)
        for group, share in enumerate(shares)
        for piece in lay_out(share, carrier)[0]
    ]
