"""Rectangular pieces of tensors, which is what payloads are made from."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import FP32, TILE, TILE_BYTES, tiles_for
from ..kernels.tasks import Call, Kernels, Recording, Task
from ..paddle_compat import tensors
from . import backends
from .views import Views, first_tensor, memory_of

_FORMATS = {paddle.float32: "fp32", paddle.float16: "fp16", paddle.bfloat16: "bf16"}
_FEWEST_TO_RECORD = 3  # Fewer tasks are made sooner than replayed.


class Matrix(NamedTuple):
    """How a contiguous tensor is laid onto tiles: each row starts a new one.

    It is a tuple since each sum looks up its plan by many of them, and tuples compare in C.
    """

    rows: int
    width: int
    transposed: bool = False
    """Whether the rows are the tensor's columns."""

    @classmethod
    def flat(cls, tensor: Tensor) -> Matrix:
        return cls(1, tensors.count_of(tensor))

    @property
    def flattened(self) -> Matrix:
        return Matrix(1, self.rows * self.width)

    @property
    def tiles(self) -> int:
        return self.rows * -(-self.width // TILE)

    def rectangles(self, first: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """(top, rows, left, width) of the at most three rectangles that cover a range of tiles."""
        per_row = tiles_for(self.width)
        while first < stop:
            top, column = divmod(first, per_row)
            rows = max(1, (stop - first) // per_row) if column == 0 else 1
            across = min(per_row - column, stop - first)
            yield top, rows, column * TILE, min(across * TILE, self.width - column * TILE)
            first += rows * across


@dataclass(frozen=True, eq=False)
class TileRange:
    """A rectangle of the tensor number `index`, whose payload starts at the byte `offset`."""

    index: int
    matrix: Matrix
    top: int
    rows: int
    left: int
    width: int
    offset: int = 0
    layout: np.ndarray | None = None
    """The position of each tile and of the last one's end, as int64, if tiles differ in size."""

    @classmethod
    def whole(cls, count: int, layout: np.ndarray | None = None) -> TileRange:
        return cls(0, Matrix(1, count), 0, 1, 0, count, 0, layout)

    @cached_property
    def first_tile(self) -> int:
        return self.top * tiles_for(self.matrix.width) + self.left // TILE

    @cached_property
    def tiles(self) -> int:
        return self.rows * tiles_for(self.width)

    @cached_property
    def count(self) -> int:
        """The number of values that a codec sees, with the zeros that keep rows apart."""
        return self.width if self.rows == 1 else self.tiles * TILE

    @property
    def padded_row_width(self) -> int:
        """A row's width if zeros pad the rows, and else 0."""
        return self.width if self.rows > 1 and self.width % TILE else 0

    @cached_property
    def window(self) -> tuple[int, int, int]:
        """Where it starts in its tensor, and the steps to the next row and column, in values."""
        steps = (1, self.matrix.rows) if self.matrix.transposed else (self.matrix.width, 1)
        return self.top * steps[0] + self.left * steps[1], *steps

    def task(self, tensor: Tensor, payload: int, residual: int = 0) -> Task:
        """The kernel task for this piece alone, whatever its `index` and `offset`."""
        (task,) = tasks_for([replace(self, index=0, offset=0)], [tensor], payload)
        return task._replace(residual=residual)

    def read(self, tensor: Tensor) -> Tensor:
        """The piece as `count` fp32 values. May share the tensor's memory."""
        if kernels := backends.kernels_for(tensor):
            values = tensors.empty(self.tiles * TILE, paddle.float32, tensor)
            kernels(Call("encode", "fp32"), [self.task(tensor, values.data_ptr())])
            return tensors.narrow(values, 0, self.count)
        return tensors.cast(self.taken_from(tensor), paddle.float32)

    def write(self, tensor: Tensor, values: Tensor, ceiling: float = 0.0) -> None:
        """Stores fp32 values in the piece, the reverse of `read`. `ceiling` is that of a `Call`."""
        if kernels := backends.kernels_for(tensor):
            whole = tensors.dense(tensors.padded(values, self.tiles * TILE))
            kernels(Call("decode", "fp32", ceiling=ceiling), [self.task(tensor, whole.data_ptr())])
        else:
            self.put_into(tensor, tensors.cast_within(values, tensor.dtype, ceiling))

    def taken_from(self, tensor: Tensor) -> Tensor:
        """Its `count` values in the tensor's dtype, by Paddle ops. A view where it can be."""
        if self._is_one_run:
            return self._run_in(tensor)
        values = self._transposed_if_needed(self._as_matrix(tensor)[self._slices()])
        if gap := self.count // self.rows - self.width:
            filler = tensors.zeros(self.rows * gap, tensor.dtype, tensor)
            values = paddle.concat([values, filler.reshape([self.rows, gap])], axis=1)
        return tensors.dense(values).reshape([-1])

    def put_into(self, tensor: Tensor, values: Tensor) -> None:
        """Stores values of the tensor's dtype in the piece, the reverse of `taken_from`."""
        if not tensor.shape:  # reshape() copies a 0-d tensor.
            paddle.assign(values.reshape([]), tensor)
        elif self._is_one_run:
            tensors.copy_into(self._run_in(tensor), values)
        else:
            rows = values.reshape([self.rows, -1])[:, : self.width]
            self._as_matrix(tensor)[self._slices()] = self._transposed_if_needed(rows)

    @property
    def _is_one_run(self) -> bool:
        """Whether its `count` values follow each other in the tensor's memory."""
        is_gapless = self.width == self.matrix.width and not self.padded_row_width
        return not self.matrix.transposed and (self.rows == 1 or is_gapless)

    def _run_in(self, tensor: Tensor) -> Tensor:
        start = self.top * self.matrix.width + self.left
        return tensors.narrow(tensors.flat(tensor), start, start + self.count)

    def _as_matrix(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(
            [self.matrix.width if self.matrix.transposed else self.matrix.rows, -1]
        )

    def _transposed_if_needed(self, values: Tensor) -> Tensor:
        return tensors.dense(values.T) if self.matrix.transposed else values

    def _slices(self) -> tuple[slice, slice]:
        rows = slice(self.top, self.top + self.rows)
        columns = slice(self.left, self.left + self.width)
        return (columns, rows) if self.matrix.transposed else (rows, columns)


class Pieces(list[TileRange]):
    """The pieces of a plan. They must not change, since their kernel tasks are recorded."""

    def __init__(self, pieces: Iterable[TileRange] = ()) -> None:
        super().__init__(pieces)
        self.tiles = sum(piece.tiles for piece in self)
        self._recordings: dict[Hashable, Recording | None] = {}

    @cached_property
    def _indices(self) -> list[int]:
        return list(dict.fromkeys(piece.index for piece in self))

    def tasks(
        self,
        values: Sequence[Tensor],
        payload: int,
        residuals: Sequence[Tensor],
        out: int,
        guards: Sequence[int],
    ) -> Sequence[Task]:
        """`tasks_for`, replayed once these pieces have twice met values of the same layout."""
        indices = self._indices
        runs = values.key if type(values) is Views else None
        sources = values.sources if type(values) is Views else [values[at] for at in indices]
        key = runs, bool(residuals), bool(guards), *[source.dtype for source in sources]
        bases = [0, payload, out, *[source.data_ptr() for source in sources]]
        bases += [residuals[at].data_ptr() for at in indices] if residuals else ()
        bases += [guards[at] for at in indices] if guards else ()
        if recording := self._recordings.get(key):
            return recording.replay(bases)
        tasks = _new_tasks(self, values, payload, residuals, out, guards)
        if key in self._recordings and not any(task.layout for task in tasks):
            places = {index: place for place, index in enumerate(indices)}
            nth = np.array([places[piece.index] for piece in self])
            address = 3 + (nth if runs is None else np.array([runs[one.index][0] for one in self]))
            residual = 3 + len(sources) + nth if residuals else 0
            guard = len(bases) - len(indices) + nth if guards else 0
            numbers = {"address": address, "residual": residual, "guard": guard}
            recording = Recording(tasks, bases, payload=1, out=2, **numbers)
        self._recordings[key] = recording
        return tasks


@lru_cache(maxsize=256)
def all_of(count: int) -> Pieces:
    """The one piece of a flat tensor with that many values."""
    return Pieces([TileRange.whole(count)])


def tiles_in(pieces: Sequence[TileRange]) -> int:
    return pieces.tiles if type(pieces) is Pieces else sum(piece.tiles for piece in pieces)


def read_pieces(
    pieces: Sequence[TileRange], values: Sequence[Tensor], count: int, dtype: Any = paddle.float32
) -> Tensor:
    """`count` values of `dtype` that hold the pieces, in whole tiles, and zeros everywhere else.

    The pieces' offsets rise, and are in bytes. Only a NaN's bits may change if no dtype does.
    """
    device_of = first_tensor(values)
    kernels = backends.kernels_for(device_of)
    if not kernels:
        return gather(pieces, _starts(pieces, dtype), values, count, dtype)
    if tiles_in(pieces) * TILE == count:
        flat = tensors.empty(count, dtype, device_of)
    elif device_of.place.is_cpu_place():
        flat, starts = tensors.empty(count, dtype, device_of), _starts(pieces, dtype)
        ends = [start + piece.tiles * TILE for start, piece in zip(starts, pieces)]
        for first, stop in zip([0, *ends], [*starts, count]):
            if first < stop:
                tensors.as_numpy(flat)[first:stop] = 0
    else:
        flat = tensors.zeros(count, dtype, device_of)
    if pieces:
        kernels(_copy("encode", dtype), tasks_for(pieces, values, flat.data_ptr()))
    return flat


def write_pieces(
    pieces: Sequence[TileRange], values: Sequence[Tensor], flat: Tensor, ceiling: float
) -> None:
    """Stores `flat` in the pieces, the reverse of `read_pieces`."""
    if not pieces:
        return
    if kernels := backends.kernels_for(flat):
        kernels(_copy("decode", flat.dtype, ceiling), tasks_for(pieces, values, flat.data_ptr()))
    else:
        scatter(pieces, _starts(pieces, flat.dtype), values, flat, ceiling)


def sum_of_parts(
    kernels: Kernels, parts: Tensor, sources: int, count: int, dtype: Any, factor: float
) -> Tensor:
    """`factor` times the sum of a buffer's parts, in fp32. Each has `count` values of `dtype`."""
    total, stride = tensors.empty(count, paddle.float32, parts), tensors.nbytes_of(parts) // sources
    task = Task(total.data_ptr(), FP32, 1, count, 4 * count, 4, parts.data_ptr())
    kernels(Call("decode", _FORMATS[dtype], False, sources, stride, factor), [task])
    return total


def gather(
    pieces: Sequence[TileRange],
    starts: Sequence[int],
    values: Sequence[Tensor],
    count: int,
    dtype: Any,
) -> Tensor:
    """`read_pieces` by Paddle ops, with each piece's place in values. It shares no memory."""
    parts = [piece.taken_from(values[piece.index]) for piece in pieces]
    if len({part.dtype for part in parts}) > 1:
        parts = [tensors.cast(part, dtype) for part in parts]
    if not parts:
        return tensors.zeros(count, dtype, values[0])
    parts = tensors.with_zeros_between(parts, starts, count)
    if len(parts) == 1 and parts[0].dtype != dtype:
        return tensors.cast(parts[0], dtype)
    return tensors.cast(paddle.concat(parts), dtype)


def scatter(
    pieces: Sequence[TileRange],
    starts: Sequence[int],
    values: Sequence[Tensor],
    flat: Tensor,
    ceiling: float,
) -> None:
    """Stores `flat` in the pieces by Paddle ops, the reverse of `gather`."""
    by_dtype = {flat.dtype: flat}
    for piece, start in zip(pieces, starts):
        tensor = values[piece.index]
        if tensor.dtype not in by_dtype:
            wide = tensors.cast(flat, paddle.float32)
            by_dtype[tensor.dtype] = tensors.cast_within(wide, tensor.dtype, ceiling)
        piece.put_into(tensor, tensors.narrow(by_dtype[tensor.dtype], start, start + piece.count))


@cache
def _copy(kernel: str, dtype: Any, ceiling: float = 0.0) -> Call:
    """The call that copies values to a flat buffer of `dtype` (encode), or back (decode)."""
    return Call(kernel, _FORMATS[dtype], ceiling=ceiling)


def _starts(pieces: Sequence[TileRange], dtype: Any) -> list[int]:
    size = TILE_BYTES[_FORMATS[dtype]] // TILE
    return [piece.offset // size for piece in pieces]


def tasks_for(
    pieces: Sequence[TileRange],
    values: Sequence[Tensor],
    payload: int,
    residuals: Sequence[Tensor] = (),
    out: int = 0,
    guards: Sequence[int] = (),
) -> Sequence[Task]:
    """One kernel task for each piece. Offsets count from the addresses `payload` and `out`.
    `residuals` and `guards` have one entry for each tensor."""
    if type(pieces) is Pieces and len(pieces) >= _FEWEST_TO_RECORD:
        return pieces.tasks(values, payload, residuals, out, guards)
    return _new_tasks(pieces, values, payload, residuals, out, guards)


def _new_tasks(
    pieces: Sequence[TileRange],
    values: Sequence[Tensor],
    payload: int,
    residuals: Sequence[Tensor],
    out: int,
    guards: Sequence[int],
) -> list[Task]:
    memory, tasks = memory_of(values, {piece.index for piece in pieces}), []
    for piece in pieces:
        (address, element, size), (start, row_step, column_step) = memory[piece.index], piece.window
        layout = residual = 0
        if piece.layout is not None:
            layout = backends.layout_address(piece.layout, first_tensor(values))
        if residuals:
            residual = residuals[piece.index].data_ptr() + piece.first_tile * TILE_BYTES["residual"]
        task = Task(
            address + start * size, element, piece.rows, piece.width, row_step * size,
            column_step * size, payload + piece.offset, layout, residual, out + piece.offset,
            guards[piece.index] if guards else 0,
        )  # fmt: skip
        tasks.append(task)
    return tasks
