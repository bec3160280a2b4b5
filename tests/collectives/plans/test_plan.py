import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_qcomm import get_codec
from paddle_qcomm.codecs.formats.bit_map import layout_of
from paddle_qcomm.codecs.pieces import Matrix
from paddle_qcomm.collectives.plans.chunks import Tiles, plan_chunks, plan_mapped_chunks
from paddle_qcomm.collectives.plans.hosts import plan_for_all, plan_for_owners
from paddle_qcomm.collectives.plans.owners import plan_rounds, plan_shares
from paddle_qcomm.comm.transport import round_robin_peer

INT8 = get_codec("int8")
MATRICES = st.lists(
    st.builds(Matrix, st.integers(1, 60), st.integers(1, 600)), min_size=1, max_size=5
).map(tuple)


def cells(pieces):
    return [
        (piece.index, piece.top + row, piece.left + column)
        for piece in pieces
        for row in range(piece.rows)
        for column in range(piece.width)
    ]


@given(
    st.lists(st.builds(Matrix, st.integers(1, 5), st.integers(1, 600)), min_size=1, max_size=4),
    st.integers(1, 20),
    st.integers(1, 7),
    st.sampled_from(["int8", "blockwise8bit", "adaptive"]),
)
def test_each_value_travels_once_and_has_one_owner(matrices, max_tiles, shards, name):
    everything = [
        (index, row, column)
        for index, matrix in enumerate(matrices)
        for row, column in itertools.product(range(matrix.rows), range(matrix.width))
    ]
    codec, tiles = get_codec(name), Tiles(matrices)
    plan = partial(plan_chunks, tuple(matrices), codec, max_tiles, shards)
    if name == "adaptive":
        layout = layout_of(np.random.default_rng(max_tiles).choice([0, 0, 1, 8], tiles.total))
        plan = partial(plan_mapped_chunks, tiles, 0, layout, codec, 64 * max_tiles, shards)
    plans = [plan(own) for own in range(shards)]
    assert cells(piece for chunk in plans[0] for piece in chunk.pieces) == everything
    owned = (piece for chunks in zip(*plans) for chunk in chunks for piece in chunk.owned)
    assert cells(owned) == everything
    for chunk in plans[0]:
        starts = [piece.offset for piece in chunk.pieces] + [chunk.nbytes]
        for piece, end in zip(chunk.pieces, starts[1:]):
            assert piece.offset + codec.for_piece(piece).nbytes(piece.count) <= end
        assert chunk.nbytes % (16 * shards) == 0


def tiles_of(pieces):
    return [(one.index, one.first_tile + at) for one in pieces for at in range(one.tiles)]


def between_hosts(share, places_of):
    """Each tile of a share, with what `places_of` says of it once the share is flat values."""
    flat = tuple(Matrix(1, 128 * piece.tiles) for piece in share)
    places = places_of(flat) if share else {}
    own = [(number, at) for number, piece in enumerate(share) for at in range(piece.tiles)]
    return dict(zip(tiles_of(share), map(places.get, own)))


def summing_ranks(matrices, max_tiles, ranks, part_tiles=None):
    plans = [plan_chunks(matrices, INT8, max_tiles, ranks, own, part_tiles) for own in range(ranks)]
    found = [
        (tile, rank)
        for rank, chunks in enumerate(plans)
        for chunk in chunks
        for tile in tiles_of(chunk.owned)
    ]
    assert len(found) == len(dict(found)) == Tiles(matrices).total
    return dict(found)


def routes(matrices, owners, ranks, chains, max_tiles, is_relayed=None):
    return {
        tile: (shares.root, rank)
        for shares in plan_shares(matrices, tuple(owners), ranks, chains, is_relayed, max_tiles)
        for rank, pieces in enumerate(shares.pieces)
        for tile in tiles_of(pieces)
    }


@given(MATRICES, st.integers(8, 200), st.integers(1, 30), st.integers(1, 4), st.integers(3, 7))
def test_parts_change_neither_who_carries_a_tile_nor_who_sums_it(
    matrices, full, part, groups, hosts
):
    def places(part_tiles):
        return {
            tile: (group, host)
            for bucket in plan_for_all(matrices, full, part_tiles, groups, hosts, None)
            for group, share in enumerate(bucket.shares)
            for tile, host in between_hosts(
                share, lambda flat: summing_ranks(flat, full, hosts)
            ).items()
        }

    assert summing_ranks(matrices, full, hosts, part) == summing_ranks(matrices, full, hosts)
    assert places(part) == places(None) and len(places(part)) == Tiles(matrices).total


@given(MATRICES, st.lists(st.integers(1, 3), min_size=2, max_size=5), st.booleans(), st.data())
def test_a_tiles_route_to_its_owner_does_not_depend_on_the_size(matrices, sizes, chains, data):
    ranks, small = sum(sizes), data.draw(st.integers(1, 30))
    owners = sorted(data.draw(st.integers(0, ranks - 1)) for _ in matrices)
    ends = list(itertools.accumulate(sizes, initial=0))
    members = tuple(tuple(range(*pair)) for pair in zip(ends, ends[1:]))

    def places(size):
        found = {}
        for rank in range(min(sizes)):
            problem = matrices, tuple(owners), members, rank, size, None, chains, True
            for bucket in plan_for_owners(*problem):
                how = bucket.targets, len(sizes), chains, 10**6, bucket.is_relayed
                found |= between_hosts(
                    bucket.shares[rank], lambda flat, how=how: routes(flat, *how)
                )
        return found

    flat = matrices, owners, ranks, chains
    assert routes(*flat, small) == routes(*flat, 10**6)
    assert places(small) == places(10**6) and len(places(small)) == Tiles(matrices).total


@given(MATRICES, st.integers(2, 6), st.integers(1, 200), st.booleans(), st.data())
def test_each_shard_for_an_owner_starts_at_a_multiple_of_16(matrices, ranks, most, chains, data):
    one_by_one = data.draw(st.booleans())
    owners = tuple(sorted(data.draw(st.integers(0, ranks - 1)) for _ in matrices))
    plans = [
        plan_rounds(INT8, rank, one_by_one, matrices, owners, ranks, chains, None, most)
        for rank in range(ranks)
    ]
    for by_rank in zip(*plans):
        for step in ([one.sizes for one in by_rank], [one.relay for one in by_rank if one.relay]):
            sent = np.array([sizes.sent for sizes in step])
            assert np.array_equal(sent.T, [sizes.received for sizes in step])
            assert (sent > 0).all() and not (sent % 16).any()


@given(MATRICES, st.integers(1, 8), st.integers(20, 60), st.data())
def test_few_owners_take_larger_shares_within_the_same_memory(matrices, groups, share, data):
    members = tuple(tuple(range(host * groups, (host + 1) * groups)) for host in range(3))
    owners = tuple(sorted(data.draw(st.integers(0, 3 * groups - 1)) for _ in matrices))
    buckets = plan_for_owners(matrices, owners, members, 0, share, None, True, False)
    assert len(buckets) <= 1 + 2 * Tiles(matrices).total / (groups * share)
    for bucket in buckets:
        tiles = [count // 128 for count in bucket.counts]
        # Cutting each owner's run may round it up by a tile.
        assert max(tiles) <= share + 3 or sum(tiles) <= groups * share / 2 + len(matrices)


@pytest.mark.parametrize("size", [2, 4, 6, 8, 14])
def test_each_rank_meets_every_other_once(size):
    for rank in range(size):
        peers = [round_robin_peer(rank, size, turn) for turn in range(size - 1)]
        assert sorted([rank, *peers]) == list(range(size))
        assert all(round_robin_peer(peer, size, turn) == rank for turn, peer in enumerate(peers))
