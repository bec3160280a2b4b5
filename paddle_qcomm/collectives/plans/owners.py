"""Who sends which pieces to whom, when each tensor's sum is wanted on one rank only."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from ...codecs.base import FlatCodec
from ...codecs.pieces import Matrix, Pieces, TileRange
from ...comm.transport import FILLER, Sizes
from .chunks import ALIGNMENT, Run, Tiles, divide_up, lay_out, shard_size, shards_in_parts, split

_CHAIN_ROUNDS, _FEWEST_TILES_IN_A_SHARE = 8, 16


@dataclass(frozen=True)
class Shares:
    """The pieces that each rank sums in one round."""

    pieces: list[list[TileRange]]
    root: int | None
    """The owner that the sums are then relayed to. None if each rank owns what it sums."""


@dataclass(frozen=True)
class Round:
    root: int | None
    pieces: list[TileRange]
    """What this rank sends, with offsets in its buffer. For the root, what it gets in the end."""
    mine: list[TileRange]
    """What this rank sums, with offsets in one sender's payload."""
    sizes: Sizes
    """The call that carries its shares, and in a chain the sums of the round before."""
    relay: Sizes | None
    """The call that would carry its sums alone."""
    leaving: int
    """The bytes that this rank sends to others, in both steps."""


@lru_cache(maxsize=1024)
def plan_shares(
    matrices: tuple[Matrix, ...],
    owners: tuple[int, ...],
    ranks: int,
    chains: bool,
    is_relayed: bool | None,
    max_tiles: int,
) -> list[Shares]:
    """For each round, the pieces that each rank sums. `owners` are in rising order.

    With `chains`, relayed rounds overlap. `is_relayed` is for a part of a larger sum, whose route
    is already chosen. Neither the route nor the rank that sums a tile depends on `max_tiles`.
    """
    tiles = Tiles(matrices)
    runs = runs_by_owner(tiles, owners, ranks)
    if is_relayed is None:
        is_relayed = relay_pays([stop - first for first, stop in runs], chains)
    if not is_relayed:
        rounds = divide_up(tiles.total, max_tiles)
        by_owner = [split(first, stop, rounds) for first, stop in runs]
        return [Shares([list(tiles.pieces(*run)) for run in row], None) for row in zip(*by_owner)]
    plans = []
    for root, (first, stop) in enumerate(runs):
        rounds = max(divide_up(stop - first, max_tiles), _chain_rounds(stop - first, ranks, chains))
        for shares in shards_in_parts(first, stop, ranks - 1, rounds):
            if any(pieces := [list(tiles.pieces(*share)) for share in shares]):
                plans.append(Shares([*pieces[:root], [], *pieces[root:]], root))
    return plans


def relay_pays(loads: Sequence[int], chains: bool) -> bool:
    """Whether a relay is faster than sending these tiles directly to their owners.

    Sent directly, every other rank's copy crosses the busiest owner's link. A relay takes two
    steps, and in each of them no link carries more than one copy. In a chain, the first step adds
    to the time only once.
    """
    relayed = sum(load + load / _chain_rounds(load, len(loads), chains) for load in loads)
    return not is_balanced(loads) and (len(loads) - 1) * max(loads) > relayed


def is_balanced(loads: Sequence[int]) -> bool:
    """Whether, sent directly to their owners, no link carries much more than one copy."""
    return (len(loads) - 1) * max(loads) <= 1.1 * sum(loads)


def _chain_rounds(tiles: int, ranks: int, chains: bool) -> int:
    most = tiles // (_FEWEST_TILES_IN_A_SHARE * (ranks - 1))
    return max(1, min(_CHAIN_ROUNDS, most)) if chains else 1


@lru_cache(maxsize=1024)
def plan_rounds(codec: FlatCodec, rank: int, one_by_one: bool, *problem: Any) -> list[Round]:
    """This rank's rounds for the shares that `plan_shares(*problem)` gives."""
    return rounds_of(plan_shares(*problem), codec, rank, one_by_one)


def rounds_of(
    every: Iterable[Shares], codec: FlatCodec, rank: int, one_by_one: bool
) -> list[Round]:
    """This rank's rounds. Those that are relayed to one root make a chain, unless `one_by_one`."""
    rounds: list[Round] = []
    for shares in every:
        follows = rounds and not one_by_one and rounds[-1].root == shares.root
        rounds.append(_round_of(shares, codec, rank, rounds[-1].relay if follows else None))
    return rounds


def _round_of(shares: Shares, codec: FlatCodec, rank: int, earlier_sums: Sizes | None) -> Round:
    placed, used = zip(*(lay_out(pieces, codec, ALIGNMENT) for pieces in shares.pieces))
    root, ranks = shares.root, len(placed)
    widest = tuple(nbytes and shard_size(nbytes) for nbytes in used)
    # An owner's own values never travel, and so stay exact.
    owner = rank if root is None else root
    slots = _with_filler_at(owner, [max(nbytes, FILLER) for nbytes in widest])
    nothing, own = (FILLER,) * ranks, max(widest[rank], FILLER)
    sizes = Sizes(nothing if rank == root else slots, _with_filler_at(owner, [own] * ranks), widest)
    relay, leaving = None, _leaving(rank, sizes)
    if root is not None:
        relay = Sizes(
            tuple(own if peer == root else FILLER for peer in range(ranks)),
            slots if rank == root else nothing,
            tuple(max(slots) if peer == root else 0 for peer in range(ranks)),
        )
        leaving += _leaving(rank, relay)
    if earlier_sums:
        sizes = Sizes(*(tuple(map(max, *both)) for both in zip(sizes, earlier_sums)))
    starts = accumulate(slots if rank == root else sizes.sent, initial=0)
    pieces = Pieces(
        replace(piece, offset=start + piece.offset)
        for peer, start in zip(range(ranks), starts)
        if peer != owner
        for piece in placed[peer]
    )
    return Round(root, pieces, placed[rank], sizes, relay, leaving)


def runs_by_owner(tiles: Tiles, owners: Sequence[int], ranks: int) -> list[Run]:
    cuts = [tiles.starts[bisect_left(owners, rank)] for rank in range(ranks + 1)]
    return list(zip(cuts, cuts[1:]))


def _leaving(rank: int, sizes: Sizes) -> int:
    return sum(sizes.sent) - sizes.sent[rank]


def _with_filler_at(rank: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:rank], FILLER, *sizes[rank + 1 :])
