"""Cuts tensors into the buckets of a hierarchical sum, and each bucket into its shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, chain

from ...codecs.base import FlatCodec
from ...codecs.catalog import get_codec
from ...codecs.interned import interned
from ...codecs.pieces import Matrix, Pieces, TileRange
from ...codecs.views import Run as ViewRun
from ...kernels.formats import TILE
from .chunks import Run, Tiles, divide_up, lay_out, shards_in_parts
from .owners import relay_pays, runs_by_owner

_MOST_PADDING = 1.5
_FlatShare = tuple[tuple[ViewRun, ...], tuple[Matrix, ...]]


@dataclass(frozen=True)
class HostBucket:
    shares: list[list[TileRange]]
    """Each inter-host group's pieces, laid out in fp32."""
    counts: list[int]
    """The values in each share, as whole tiles."""
    side_by_side: list[TileRange] | None
    """All pieces in one buffer, in which each share is as large as the largest, so that one call
    serves the whole host. None if they need a call each."""
    _rows: dict[FlatCodec, list[TileRange]] = field(default_factory=dict, init=False)
    _flat_shares: dict[int, _FlatShare] = field(default_factory=dict, init=False)

    def in_a_row(self, carrier: FlatCodec) -> list[TileRange]:
        """All pieces in one buffer, with no gap between the shares."""
        if carrier not in self._rows:
            self._rows[carrier] = lay_out(list(chain(*self.shares)), carrier)[0]
        return self._rows[carrier]

    def flat_share(self, group: int) -> _FlatShare:
        """Where a share's pieces lie in its fp32 sum, and their matrices as flat values."""
        if group not in self._flat_shares:
            pieces = self.shares[group]
            # A token's padding counts as zeros here, also where a cut has left that token alone.
            counts = [one.tiles * TILE if one.matrix.rows > 1 else one.count for one in pieces]
            starts = [piece.offset // 4 for piece in pieces]
            runs = interned((0, start, start + count) for start, count in zip(starts, counts))
            self._flat_shares[group] = runs, interned(Matrix(1, count) for count in counts)
        return self._flat_shares[group]


@dataclass(frozen=True)
class OwnedBucket(HostBucket):
    targets: Sequence[int]
    """The owner's host, for each piece of this rank's share."""
    wanted: dict[int, list[TileRange]]
    """The pieces that this rank owns, by inter-host group."""
    broadcast: list[int]
    """The groups that carry the values of a rank on this host that is in no group."""
    leaving_tiles: int
    """The number of tiles whose owner is on another host."""
    is_relayed: bool
    """The route of this rank's inter-host group, which is the same for all buckets of a sum."""


@lru_cache(maxsize=1024)
def plan_for_all(
    matrices: tuple[Matrix, ...],
    share_tiles: int,
    part_tiles: int | None,
    groups: int,
    shards: int,
    carrier: FlatCodec | None,
) -> list[HostBucket]:
    """The buckets of a sum that all ranks need.

    `carrier` is the format inside the host, or None if its ranks do not all have a share. With
    `part_tiles`, a bucket travels in parts. A part takes about that many tiles of each share, from
    all of the `shards` that the share has between the hosts.
    """
    tiles, buckets = Tiles(matrices), []
    for first, stop in tiles.runs(share_tiles * groups, groups):
        (runs,) = shards_in_parts(first, stop, groups)
        parts = divide_up(_size(runs[0]), part_tiles) if part_tiles else 1
        for by_share in zip(*(shards_in_parts(*run, shards, parts) for run in runs)):
            shares, counts = _in_fp32(list(map(tiles.pieces_in, by_share)))
            whole: list[TileRange] | None = None
            if carrier and parts == 1:  # The shares follow each other, which takes fewer pieces.
                whole = lay_out(list(tiles.pieces(first, stop)), carrier)[0]
            elif carrier:
                whole = _padded(shares, max(counts), carrier)
            if any(counts):
                buckets.append(HostBucket(shares, counts, whole))
    return buckets


@lru_cache(maxsize=1024)
def plan_for_owners(
    matrices: tuple[Matrix, ...],
    owners: tuple[int, ...],
    members: tuple[tuple[int, ...], ...],
    rank: int,
    share_tiles: int,
    carrier: FlatCodec | None,
    chains: bool,
    has_feedback: bool,
) -> list[OwnedBucket]:
    """The buckets of a sum to owners, each by its own inter-host group. `members` is by host."""
    tiles, buckets, groups = Tiles(matrices), [], min(map(len, members))
    host_of = {member: host for host, ranks in enumerate(members) for member in ranks}
    neighbors = members[host_of[rank]]
    local_rank, own_group = neighbors.index(rank), neighbors.index(rank) % groups
    runs = runs_by_owner(tiles, owners, len(host_of))
    # By inter-host group and host, the runs that it carries there.
    served = [
        [[runs[one] for one in ranks[at::groups]] for ranks in members] for at in range(groups)
    ]
    loads = [[sum(map(_size, row)) for row in rows] for rows in served]
    relays = [relay_pays(by_host, chains) for by_host in loads]
    # Where few groups have anything to carry, their shares may take the others' memory. Half of
    # it is left for the payloads, which grow with a share.
    by_share = divide_up(max(map(sum, loads)), share_tiles)
    count = min(by_share, divide_up(2 * tiles.total, groups * share_tiles))
    by_group = []
    for rows, is_relayed in zip(served, relays):
        # In a relay each other host sums a shard, and with error feedback it matters which.
        shards = len(members) - 1 if is_relayed and has_feedback else 1
        by_host = [_row_in_parts(row, shards, count) for row in rows]
        by_group.append([tiles.pieces_in(chain(*part)) for part in zip(*by_host)])
    for pieces in filter(any, zip(*by_group)):
        shares, counts = _in_fp32(pieces)
        is_even = groups * max(counts) <= _MOST_PADDING * sum(counts)
        whole = _padded(shares, max(counts), carrier) if carrier and is_even else None
        own = shares[local_rank] if local_rank < groups else []
        present = {owners[piece.index] for piece in chain(*shares)}
        without_share = [at for at in range(groups, len(neighbors)) if neighbors[at] in present]
        leaving = [piece for piece in chain(*shares) if owners[piece.index] not in neighbors]
        wanted = [piece for piece in shares[own_group] if owners[piece.index] == rank]
        buckets.append(
            OwnedBucket(
                *(shares, counts, whole),
                targets=interned(host_of[owners[piece.index]] for piece in own),
                wanted={own_group: Pieces(wanted)},
                broadcast=sorted({at % groups for at in without_share}),
                leaving_tiles=sum(piece.tiles for piece in leaving),
                is_relayed=relays[own_group],
            )
        )
    return buckets


def _row_in_parts(row: Sequence[Run], shards: int, parts: int) -> list[list[Run]]:
    """`shards_in_parts` for runs that count as one. Returns each part's runs."""
    *starts, total = accumulate(map(_size, row), initial=0)

    def within(begin: int, end: int) -> Iterator[Run]:
        for start, (first, stop) in zip(starts, row):
            run = max(first + begin - start, first), min(first + end - start, stop)
            if _size(run) > 0:
                yield run

    return [
        [run for shard in part for run in within(*shard)]
        for part in shards_in_parts(0, total, shards, parts)
    ]


def _size(run: Run) -> int:
    return run[1] - run[0]


def _in_fp32(shares: Sequence[list[TileRange]]) -> tuple[list[list[TileRange]], list[int]]:
    placed: list[list[TileRange]] = [lay_out(share, get_codec("none"))[0] for share in shares]
    return placed, [sum(piece.tiles for piece in share) * TILE for share in shares]


def _padded(shares: Sequence[list[TileRange]], count: int, carrier: FlatCodec) -> list[TileRange]:
    return Pieces(
        replace(piece, offset=group * carrier.nbytes(count) + piece.offset)
        for group, share in enumerate(shares)
        for piece in lay_out(share, carrier)[0]
    )
