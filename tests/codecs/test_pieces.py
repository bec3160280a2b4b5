"""Pieces of many tensors, to one flat buffer and back."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

from paddle_qcomm.codecs import backends
from paddle_qcomm.codecs.pieces import Matrix, Pieces, read_pieces, tasks_for, write_pieces
from paddle_qcomm.codecs.views import Views
from paddle_qcomm.collectives.plans.chunks import Tiles
from paddle_qcomm.kernels.cuda.source import launches
from paddle_qcomm.kernels.tasks import Call, TaskTable

DTYPES = ["float32", "float16", "bfloat16"]
MATRICES = [Matrix(1, 300), Matrix(4, 256), Matrix(5, 200), Matrix(6, 130, True), Matrix(1, 1)]
SHAPES = [(300,), (4, 256), (5, 200), (130, 6), ()]


@pytest.fixture(autouse=True, params=["kernels", "portable"])
def backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(backends, "kernels_for", lambda tensor: None)


def laid_out(size, gap):
    """Three runs of tiles, cut inside rows, each with `gap` values before it; and their end."""
    tiles, pieces, end = Tiles(MATRICES), [], 0
    for ends in [(0, 4), (4, 24), (24, tiles.total)]:
        end += gap
        for piece in tiles.pieces(*ends):
            pieces.append(replace(piece, offset=end * size))
            end += piece.tiles * 128
    return pieces, end + gap


def expected_in(pieces, arrays, size, count):
    flat = np.zeros(count, np.float32)
    for piece in pieces:
        array, matrix = arrays[piece.index], piece.matrix
        rows = array.T if matrix.transposed else array.reshape(matrix.rows, -1)
        rows = rows[piece.top : piece.top + piece.rows, piece.left : piece.left + piece.width]
        rows = np.pad(rows, [(0, 0), (0, -piece.width % 128)]).ravel()
        flat[piece.offset // size :][: len(rows)] = rows
    return flat


@pytest.mark.parametrize("gap", [0, 256])
@pytest.mark.parametrize("flat_dtype", DTYPES)
@pytest.mark.parametrize("dtypes", [*([one] * 5 for one in DTYPES), (DTYPES * 2)[:5]])
def test_pieces_pass_through_a_buffer_of_any_dtype(dtypes, flat_dtype, gap):
    draw, size = np.random.default_rng(0).integers, 4 if flat_dtype == "float32" else 2
    arrays = [np.asarray(draw(1, 200, shape), np.float32) for shape in SHAPES]
    values = [paddle.to_tensor(array).astype(dtype) for array, dtype in zip(arrays, dtypes)]
    pieces, count = laid_out(size, gap)
    flat = read_pieces(pieces, values, count, getattr(paddle, flat_dtype))
    assert flat.dtype == getattr(paddle, flat_dtype)
    assert np.array_equal(flat.astype("float32").numpy(), expected_in(pieces, arrays, size, count))
    targets = [paddle.zeros(shape).astype(dtype) for shape, dtype in zip(SHAPES, dtypes)]
    write_pieces(pieces, targets, flat, 0.0)
    for target, array in zip(targets, arrays):
        assert np.array_equal(target.astype("float32").numpy(), array)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_number_keeps_its_bits_in_its_own_dtype(dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[bits & 0x7FFF <= (0x7C00 if dtype == "float16" else 0x7F80)]
    source = paddle.to_tensor(bits.view(np.float16) if dtype == "float16" else bits)
    tiles, target = Tiles([Matrix.flat(source)]), paddle.zeros(source.shape).astype(dtype)
    pieces = list(tiles.pieces(0, tiles.total))
    flat = read_pieces(pieces, [source], tiles.total * 128, source.dtype)
    write_pieces(pieces, [target], flat, np.inf)
    assert np.array_equal(target.numpy().view(np.uint16), bits)


def test_a_buffer_is_its_own_memory_and_may_hold_no_piece():
    source = paddle.ones([128])
    flat = read_pieces(list(Tiles([Matrix.flat(source)]).pieces(0, 1)), [source], 128)
    assert flat.data_ptr() != source.data_ptr()
    assert read_pieces([], [source], 256).numpy().tolist() == [0] * 256


@pytest.mark.parametrize("as_views", [False, True])
def test_replayed_tasks_are_those_that_would_be_made_anew(as_views):
    plain, random = laid_out(4, 128)[0] * 5, np.random.default_rng(0)  # Enough for two launches.
    pieces, counts, replays = Pieces(plain), [one.rows * one.width for one in MATRICES], 0
    for turn in range(24):
        # Each kind of call comes three times, with other addresses and limits.
        dtype, has_residuals, has_guards = DTYPES[turn % 2], turn // 2 % 2, turn // 4 % 2
        values = [paddle.zeros([count + turn], dtype) for count in counts]
        if as_views:
            runs = [(at % 2, 2000 * at, 2000 * at + count) for at, count in enumerate(counts)]
            values = Views([paddle.zeros([10_000], kind) for kind in (dtype, "float32")], runs)
        residuals = [paddle.zeros([9], "uint8") for _ in counts] if has_residuals else ()
        payload, out, *limits = random.integers(1, 1 << 40, 2 + len(counts)).tolist()
        given = values, payload, residuals, out, limits if has_guards else ()
        tasks, expected = tasks_for(pieces, *given), tasks_for(plain, *given)
        replays += isinstance(tasks, TaskTable)
        assert list(tasks) == expected
        for call in (Call("encode", "int8"), Call("decode", "changes")):
            found = list(launches(call, tasks))
            assert len(found) > 1 and found == list(launches(call, expected))
    assert replays == 8
