"""Rectangular pieces of tensors, which is what payloads are made from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from ..kernels.formats import TILE, tiles_for
from ..kernels.tasks import Call, Task
from ..paddle_compat import tensors
from . import backends


@dataclass(frozen=True)
class Matrix:
    """How a contiguous tensor is laid onto tiles: each row starts a new one."""

    rows: int
    width: int
    transposed: bool = False
    """Whether the rows are the tensor's columns."""

    @classmethod
    def flat(cls, tensor: Tensor) -> Matrix:
        return cls(1, tensors.count_of(tensor))

    @property
    def tiles(self) -> int:
        return self.rows * tiles_for(self.width)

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
    """Where tiles differ in size: the position of each, and of the last one's end, as int64."""

    @classmethod
    def whole(cls, count: int, layout: np.ndarray | None = None) -> TileRange:
        return cls(0, Matrix(1, count), 0, 1, 0, count, 0, layout)

    @property
    def first_tile(self) -> int:
        return self.top * tiles_for(self.matrix.width) + self.left // TILE

    @property
    def tiles(self) -> int:
        return self.rows * tiles_for(self.width)

    @property
    def count(self) -> int:
        """The values that a codec sees, with the zeros that keep rows apart."""
        return self.width if self.rows == 1 else self.tiles * TILE

    @property
    def padded_row_width(self) -> int:
        """The width, if there are such zeros, and else 0."""
        return self.width if self.rows > 1 and self.width % TILE else 0

    @property
    def span(self) -> tuple[int, int]:
        """Where its values start and stop, if its payload is fp32."""
        return self.offset // 4, self.offset // 4 + self.count

    def task(self, tensor: Tensor, payload: int, residual: int = 0, out: int = 0) -> Task:
        size = tensor.element_size()
        row_step, column_step = self.matrix.width * size, size
        if self.matrix.transposed:
            row_step, column_step = size, self.matrix.rows * size
        address = tensor.data_ptr() + self.top * row_step + self.left * column_step
        element = tensors.ELEMENTS[tensor.dtype]
        window = address, element, self.rows, self.width, row_step, column_step
        return Task(*window, payload, backends.layout_address(self.layout, tensor), residual, out)

    def read(self, tensor: Tensor) -> Tensor:
        """The piece as `count` fp32 values. May share the tensor's memory."""
        if kernels := backends.kernels_for(tensor):
            values = tensors.empty(self.tiles * TILE, paddle.float32, tensor)
            kernels(Call("encode", "fp32"), [self.task(tensor, values.data_ptr())])
            return tensors.narrow(values, 0, self.count)
        values = self._turned(self._as_matrix(tensor)[self._slices()].astype("float32"))
        if gap := self.count // self.rows - self.width:
            filler = tensors.zeros(self.rows * gap, paddle.float32, tensor)
            values = paddle.concat([values, filler.reshape([self.rows, gap])], axis=1)
        return values.reshape([-1])

    def write(self, tensor: Tensor, values: Tensor, ceiling: float = 0.0) -> None:
        """The reverse of `read`. `ceiling` is that of a `Call`."""
        if kernels := backends.kernels_for(tensor):
            whole = tensors.dense(tensors.padded(values, self.tiles * TILE))
            kernels(Call("decode", "fp32", ceiling=ceiling), [self.task(tensor, whole.data_ptr())])
        else:
            rows = values.reshape([self.rows, -1])[:, : self.width]
            matrix = self._as_matrix(tensor)
            matrix[self._slices()] = tensors.cast_within(self._turned(rows), tensor.dtype, ceiling)
            if matrix.data_ptr() != tensor.data_ptr():  # reshape() copies a 0-d tensor.
                paddle.assign(matrix.reshape(tensor.shape), tensor)

    def _as_matrix(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(
            [self.matrix.width if self.matrix.transposed else self.matrix.rows, -1]
        )

    def _turned(self, values: Tensor) -> Tensor:
        return tensors.dense(values.T) if self.matrix.transposed else values

    def _slices(self) -> tuple[slice, slice]:
        rows = slice(self.top, self.top + self.rows)
        columns = slice(self.left, self.left + self.width)
        return (columns, rows) if self.matrix.transposed else (rows, columns)


def read_pieces(pieces: Sequence[TileRange], values: Sequence[Tensor], count: int) -> Tensor:
    """One fp32 tensor that holds the pieces, which are laid out in whole tiles."""
    if kernels := backends.kernels_for(values[0]):
        flat = tensors.empty(count, paddle.float32, values[0])
        kernels(Call("encode", "fp32"), _tasks(pieces, values, flat))
        return flat
    return paddle.concat(
        [tensors.padded(piece.read(values[piece.index]), piece.tiles * TILE) for piece in pieces]
    )


def write_pieces(
    pieces: Sequence[TileRange], values: Sequence[Tensor], flat: Tensor, ceiling: float
) -> None:
    """The reverse of `read_pieces`."""
    if kernels := backends.kernels_for(flat):
        kernels(Call("decode", "fp32", ceiling=ceiling), _tasks(pieces, values, flat))
        return
    for piece in pieces:
        piece.write(values[piece.index], tensors.narrow(flat, *piece.span), ceiling)


def _tasks(pieces: Sequence[TileRange], values: Sequence[Tensor], flat: Tensor) -> list[Task]:
    return [piece.task(values[piece.index], flat.data_ptr() + piece.offset) for piece in pieces]
