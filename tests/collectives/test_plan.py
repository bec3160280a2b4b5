import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_qcomm import get_codec
from paddle_qcomm.codecs.bit_map import layout_of
from paddle_qcomm.codecs.pieces import Matrix
from paddle_qcomm.collectives.plan import Tiles, plan_chunks, plan_mapped_chunks
from paddle_qcomm.collectives.transport import round_robin_peer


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
        for piece, track_loss_scale in zip(chunk.pieces, starts[1:]):
            assert piece.offset + codec.for_piece(piece).nbytes(piece.count) <= track_loss_scale
        assert chunk.nbytes % shards == 0


@pytest.mark.parametrize("size", [2, 4, 6, 8, 14])
def test_each_rank_meets_every_other_once(size):
    for rank in range(size):
        peers = [round_robin_peer(rank, size, turn) for turn in range(size - 1)]
        assert sorted([rank, *peers]) == list(range(size))
        assert all(round_robin_peer(peer, size, turn) == rank for turn, peer in enumerate(peers))
