"""Fused CPU kernels: one pass between a tensor's memory and a payload. See tasks.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numba
import numpy as np

from .changes import run_changes
from .compiler import compile_kernel, inlined, kernel
from .formats import (
    CHANGES,
    FP16,
    FP32,
    GUARD_CODE,
    MARKING_FORMATS,
    SMALLEST_STEP,
    TILE,
    TILE_BYTES,
)
from .intrinsics import (
    add,
    count_zeros,
    fit_fp16,
    forward,
    from_rotated,
    has_zero,
    inverse,
    keep_zeros,
    must_unpack_alone,
    pack,
    pack_with_zeros,
    pointer,
    prefetch_tile,
    rarely,
    scale,
    to_rotated,
    unpack,
    unpack_alone,
)
from .tasks import Call, Task

Window = tuple[int, int, int, int, int, int]
Payload = tuple[int, int]
Sources = tuple[int, int, int, int]
"""A `Call`'s sources, stride, gap_at and gap."""
_WINDOW, _PAYLOAD = "UniTuple(int64, 6)", "UniTuple(int64, 2)"
_SUM = f"{_PAYLOAD}, UniTuple(int64, 4), float32"
_DECODER = f"void({_SUM}, {_WINDOW}, float32)"
# Rows that are staged together, so that a transposed window uses whole cache lines.
_STRIP = 16
# Packing a tile is a long chain of dependent steps, which keeps the CPU from reading ahead.
_PREFETCH_BYTES = 4096
_RESIDUAL_BYTES = TILE_BYTES["residual"]
_ONE = np.float32(1)


class TileKernels:
    """The kernels of one tile format. Each compiles, or loads from disk, at its first use."""

    def __init__(self, name: str, feedback: bool) -> None:
        self._name, self._feedback = name, feedback
        self._variant = name.replace("-", "_") + ("_feedback" if feedback else "")

    @cached_property
    def encode(self) -> Callable[[Window, Payload, int], None]:
        function = _encoder(self._name, self._feedback)
        return compile_kernel(function, f"void({_WINDOW}, {_PAYLOAD}, int64)", self._variant)

    @cached_property
    def decode(self) -> Callable[[Payload, Sources, float, Window, float], None]:
        function = _decoder(self._name, False)
        return compile_kernel(function, _DECODER, self._variant)

    @cached_property
    def collect(self) -> Callable[[Payload, Sources, float, Window, float], None]:
        function = _decoder(self._name, True)
        return compile_kernel(function, _DECODER, f"{self._variant}_collect")

    @cached_property
    def merge(self) -> Callable[[Payload, Sources, float, int, int, int], None]:
        function = _merger(self._name, self._feedback)
        return compile_kernel(function, f"void({_SUM}, int64, int64, int64)", self._variant)


@cache
def tile_kernels(name: str, feedback: bool = False) -> TileKernels:
    return TileKernels(name, feedback)


def run_on_cpu(call: Call, tasks: Sequence[Task]) -> None:
    if call.format == CHANGES:
        return run_changes(call, tasks)
    run = getattr(tile_kernels(call.format, call.feedback), call.kernel)
    sources = call.sources, call.stride, call.gap_at, call.gap
    for task in tasks:
        window, payload = task[:6], (task.payload, task.layout)
        if call.kernel == "encode":
            run(window, payload, task.residual)
        elif call.kernel in ("decode", "collect"):
            run(payload, sources, call.factor, window, call.ceiling)
        else:
            run(payload, sources, call.factor, task.tiles, task.out, task.residual)
        if task.guard:
            packed = task.out if call.kernel == "merge" else task.payload
            tiles = packed, task.tiles, TILE_BYTES[call.format]
            _guard(*tiles, task.guard, call.guard_factor, call.alarms)


@kernel("void(int64, int64, int64, int64, float32, int64)")
def _guard(packed: int, tiles: int, nbytes: int, guard: int, factor: float, alarms: int) -> None:
    limit = max(np.uint32(guard & 0xFFFFFFFF).view(np.float32) * factor, np.float32(SMALLEST_STEP))
    for number in range(tiles):
        header = numba.carray(pointer(packed + number * nbytes), 1, np.uint32)
        bits = header[0]
        if limit < np.uint32(bits & 0x7FFFFFFF).view(np.float32) < np.inf:
            code = max(bits & 15 if bits >> 31 else 0, GUARD_CODE)
            header[0] = (bits & 0x7FFFFFF0) | 0x80000000 | code
            numba.carray(pointer(alarms + 4 * (guard >> 32)), 1, np.int32)[0] = 1


@inlined
def _load(address: int, element: int) -> Any:
    place = (address, 0)
    if element == FP32:
        return unpack("fp32", place, _ONE)
    return unpack("fp16", place, _ONE) if element == FP16 else unpack("bf16", place, _ONE)


@inlined
def _store(tile: Any, address: int, element: int, ceiling: float) -> None:
    place = (address, 0)
    if element == FP32:
        pack("fp32", tile, place)
    elif element == FP16:
        pack("fp16", fit_fp16(tile, ceiling), place)
    else:
        pack("bf16", tile, place)


@inlined
def _place(address: int, layout: int, tile: int, tile_bytes: int) -> tuple[int, int]:
    """The address and size of a packed tile. A `tile_bytes` of 0 leaves both to the layout."""
    if tile_bytes:
        return address + tile * tile_bytes, tile_bytes
    starts = numba.carray(pointer(layout), tile + 2, np.int64)
    return address + starts[tile] - starts[0], starts[tile + 1] - starts[tile]


@inlined
def _residual_at(place: tuple[int, int]) -> Any:
    return inverse("residual", unpack("residual", place, _ONE))


@inlined
def _offset(source: int, sources: Sources) -> int:
    _, stride, gap_at, gap = sources
    return source * stride + (source >= gap_at) * gap


@inlined
def _sum(name: str, first: int, nbytes: int, sources: Sources, factor: float) -> Any:
    """The sources' sum, for one `inverse` to serve all; and whether `_sum_alone` must redo it."""
    place = first + _offset(0, sources), nbytes
    total, is_alone = unpack(name, place, factor), must_unpack_alone(name, place)
    for source in range(1, sources[0]):
        place = first + _offset(source, sources), nbytes
        total = add(total, unpack(name, place, factor))
        is_alone |= must_unpack_alone(name, place)
    return total, is_alone


@inlined
def _sum_alone(name: str, first: int, nbytes: int, sources: Sources, factor: float) -> Any:
    total = unpack_alone(name, (first + _offset(0, sources), nbytes), factor)
    for source in range(1, sources[0]):
        total = add(total, unpack_alone(name, (first + _offset(source, sources), nbytes), factor))
    return total


@inlined
def _strip_height(width: int, column_step: int, size: int) -> int:
    """How many rows to take at once. Those that need no staging are fastest one by one."""
    return 1 if column_step == size and width % TILE == 0 else _STRIP


@numba.njit
def _copy_rows(source: Any, target: Any, rows: int, width: int, size: int) -> None:
    """Copy between two places, each given as (address, row step, column step)."""
    for column in range(width):
        read, write = source[0] + column * source[2], target[0] + column * target[2]
        for row in range(rows):
            origin, destination = pointer(read + row * source[1]), pointer(write + row * target[1])
            if size == 4:
                numba.carray(destination, 1, np.uint32)[0] = numba.carray(origin, 1, np.uint32)[0]
            else:
                numba.carray(destination, 1, np.uint16)[0] = numba.carray(origin, 1, np.uint16)[0]


def _encoder(name: str, feedback: bool) -> Any:
    tile_bytes = TILE_BYTES.get(name, 0)
    updates_residual = feedback and name != "level"
    minds_zeros = feedback or name in MARKING_FORMATS

    def encode(window: Window, payload: Payload, residual: int) -> None:
        address, element, rows, width, row_step, column_step = window
        size = 4 if element == FP32 else 2
        per_row = -(-width // TILE)
        scratch = np.empty(_STRIP * TILE, np.float32)
        staged = (np.int64(scratch.ctypes.data), TILE * size, size)
        strip = _strip_height(width, column_step, size)
        for top in range(0, rows, strip):
            height = min(strip, rows - top)
            for left in range(0, width, TILE):
                source: Any = (address + top * row_step + left * column_step, row_step, column_step)
                count = min(TILE, width - left)
                if count < TILE or column_step != size:
                    scratch[: height * TILE] = 0
                    _copy_rows(source, staged, height, count, size)
                    source = staged
                for row in range(height):
                    number = (top + row) * per_row + left // TILE
                    out = _place(payload[0], payload[1], number, tile_bytes)
                    kept = (residual + number * _RESIDUAL_BYTES, 0)
                    prefetch_tile(source[0] + row * source[1] + _PREFETCH_BYTES)
                    tile = raw = _load(source[0] + row * source[1], element)
                    zeros = 0
                    if minds_zeros and rarely(has_zero(raw)):
                        zeros = count_zeros(raw) - (TILE - count)
                    if minds_zeros and 0 < zeros < count:
                        if feedback:
                            tile = keep_zeros(add(raw, _residual_at(kept)), raw, count)
                        pack_with_zeros(name, tile, raw, count, out)
                        if updates_residual:
                            lost = add(tile, scale(unpack_alone(name, out, _ONE), -_ONE))
                            pack("residual", forward("residual", lost), kept)
                        continue
                    tile = forward(name, raw)
                    # A tile of zeros keeps its residual for when it has a gradient again.
                    if feedback and not zeros:
                        tile = add(tile, from_rotated(name, unpack("residual", kept, _ONE)))
                    pack(name, tile, out)
                    if updates_residual and not zeros:
                        lost = add(tile, unpack(name, out, -_ONE))
                        pack("residual", to_rotated(name, lost), kept)
        scratch[0] = 0  # Numba frees an array after its last use by name.

    return encode


def _decoder(name: str, collects: bool) -> Any:
    tile_bytes, has_marks = TILE_BYTES.get(name, 0), name in MARKING_FORMATS

    def decode(
        payload: Payload, sources: Sources, factor: float, window: Window, ceiling: float
    ) -> None:
        address, element, rows, width, row_step, column_step = window
        size = 4 if element == FP32 else 2
        per_row = -(-width // TILE)
        scratch = np.empty(_STRIP * TILE, np.float32)
        staged = (np.int64(scratch.ctypes.data), TILE * size, size)
        strip = _strip_height(width, column_step, size)
        for top in range(0, rows, strip):
            height = min(strip, rows - top)
            for left in range(0, width, TILE):
                target = (address + top * row_step + left * column_step, row_step, column_step)
                is_staged = width - left < TILE or column_step != size
                out: Any = staged if is_staged else target
                if collects and is_staged:
                    _copy_rows(target, staged, height, min(TILE, width - left), size)
                for row in range(height):
                    number = (top + row) * per_row + left // TILE
                    first, nbytes = _place(payload[0], payload[1], number, tile_bytes)
                    total, is_alone = _sum(name, first, nbytes, sources, factor)
                    if has_marks and rarely(is_alone):
                        total = _sum_alone(name, first, nbytes, sources, factor)
                    else:
                        total = inverse(name, total)
                    place = out[0] + row * out[1]
                    if collects:
                        total = add(scale(_load(place, element), factor), total)
                    _store(total, place, element, ceiling)
                if is_staged:
                    _copy_rows(staged, target, height, min(TILE, width - left), size)
        scratch[0] = 0

    return decode


def _merger(name: str, feedback: bool) -> Any:
    tile_bytes, has_marks = TILE_BYTES.get(name, 0), name in MARKING_FORMATS

    def merge(
        payload: Payload, sources: Sources, factor: float, tiles: int, out: int, kept: int
    ) -> None:
        for number in range(tiles):
            first, nbytes = _place(payload[0], payload[1], number, tile_bytes)
            merged, has_zeros = (out + first - payload[0], nbytes), False
            total, is_alone = _sum(name, first, nbytes, sources, factor)
            if has_marks and rarely(is_alone):
                total = _sum_alone(name, first, nbytes, sources, factor)
                has_zeros = 0 < count_zeros(total) < TILE
                total = total if has_zeros else forward(name, total)
            if has_marks and has_zeros:
                pack_with_zeros(name, total, total, TILE, merged)
                lost = forward(name, add(total, scale(unpack_alone(name, merged, _ONE), -_ONE)))
            else:
                pack(name, total, merged)
                lost = add(total, unpack(name, merged, -_ONE))
            if feedback:
                # It will take the factor again, as a part of this rank's next gradient.
                lost = to_rotated(name, scale(lost, _ONE / factor))
                residual = (kept + number * _RESIDUAL_BYTES, 0)
                pack("residual", add(lost, unpack("residual", residual, _ONE)), residual)

    return merge
