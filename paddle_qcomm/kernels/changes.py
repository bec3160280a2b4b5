"""CPU kernels for the lossless changes of weights. docs/formats.md has the format.

A task's `address` is the weights, and its `residual` the 16-bit copy that they are compared with.
`measure` adds the size of the whole payload to the int32 at `payload`, unless that is 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np

from . import change_steps as steps
from .change_steps import BATCH, GROUPS_IN_RUN, RUN
from .compiler import compile_kernel, inlined
from .formats import CHANGES_TILE, FP32, HASH_FACTORS
from .intrinsics import pointer, zeros_on_stack
from .tasks import Call, Task

_SIGNATURE = "void(int64, int64, int64, int64, int64, int64)"
_GROUPS, _RUNS = CHANGES_TILE // 4, CHANGES_TILE // RUN
# The parts of a kernel's scratch memory, as offsets. Steps read and write past the end of their
# data, so they work here and never in a payload. A coded tile takes two parts, which hold as much
# as any masks and codes can call for.
_PART = 2 * CHANGES_TILE + 256
_NEW, _OLD, _WIDE, _CODED = range(0, 4 * _PART, _PART)
_ALL_GROUPS = _CODED + 2 * _PART
_PACKED_GROUPS = _ALL_GROUPS + _GROUPS
_NO_MASK = _PACKED_GROUPS + 2 * _GROUPS
_SCRATCH = _NO_MASK + 2
_LOWER, _UPPER = 0, 16
_FILLER = -8
"""The change whose code is zero, as padding must be."""
_POSITION, _FIRST_MIX, _SECOND_MIX = map(np.uint32, HASH_FACTORS)
u8, u16, u32, u64, i16 = np.uint8, np.uint16, np.uint32, np.uint64, np.int16


def run_changes(call: Call, tasks: Sequence[Task]) -> None:
    for task in tasks:
        kernel = _kernel(call.kernel, task.element == FP32)
        kernel(task.address, task.width, task.residual, task.payload, task.layout, task.out)


@cache
def _kernel(name: str, is_fp32: bool) -> Callable[..., None]:
    make = {"checksum": _checksum, "measure": _measure, "encode": _encode, "decode": _decode}[name]
    return compile_kernel(make(1 + is_fp32), _SIGNATURE, f"changes_{name}_{is_fp32:d}")


@inlined
def _array(address: int, count: int, dtype: Any) -> Any:
    return numba.carray(pointer(address), count, dtype)


@inlined
def _padded(nbytes: int) -> int:
    return (nbytes + 3) & ~3


@inlined
def _copy(target: int, source: int, count: int) -> None:
    """Copies 16-bit values."""
    to, values = _array(target, count, u16), _array(source, count, u16)
    for at in range(count):
        to[at] = values[at]


@inlined
def _take_halves(target: int, weights: int, step: int, count: int, shift: int) -> None:
    """Copies 16 bits of each weight: of fp32, those from bit `shift` on."""
    if step == 1:
        _copy(target, weights, count)
    else:
        halves, words = _array(target, count, u16), _array(weights, count, u32)
        for at in range(count):
            halves[at] = words[at] >> u32(shift)


@inlined
def _put_halves(weights: int, step: int, count: int, upper: int, lower: int) -> None:
    """Writes weights from their halves. Only fp32 has lower ones."""
    if step == 1:
        _copy(weights, upper, count)
    else:
        # Whole words, since stores to every other half would not be vectorized.
        high, low = _array(upper, count, u16), _array(lower, count, u16)
        words = _array(weights, count, u32)
        for at in range(count):
            words[at] = u32(high[at]) << u32(16) | u32(low[at])


def _checksum(step: int) -> Callable[..., None]:
    def checksum(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        total = position = u32(0)
        for start in range(0, count, CHANGES_TILE):
            size = min(CHANGES_TILE, count - start)
            halves = _array(address + 2 * step * start, step * size, u16)
            for at in range(size):
                mixed = u32(halves[step * at + step - 1] + position)
                position = u32(position + _POSITION)
                mixed = u32(mixed * _FIRST_MIX)
                mixed = u32((mixed ^ (mixed >> u32(15))) * _SECOND_MIX)
                total = u32(total + (mixed ^ (mixed >> u32(15))))
        _array(out, 1, u32)[0] = total

    return checksum


def _measure(step: int) -> Callable[..., None]:
    def measure(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        changed = np.empty(CHANGES_TILE, u8)
        fours = changed.view(u32)
        for tile, start in enumerate(range(0, count, CHANGES_TILE)):
            size = min(CHANGES_TILE, count - start)
            new = _array(address + 2 * step * start, step * size, u16)
            old = _array(copy + 2 * start, size, u16)
            wide = escaped = groups = runs = u16(0)
            for at in range(size):
                change = u16(new[step * at + step - 1] - old[at])
                changed[at] = change != 0
                wide = u16(wide + (u16(change + 1) > 2))
                escaped = u16(escaped + (u16(change + 8) > 16) + (u16(change + 128) > 255))
            changed[size:] = 0
            for run in range(_RUNS):
                in_run = u16(0)
                for at in range(16):
                    in_run = u16(in_run + (fours[u64(16 * run + at)] != 0))
                groups, runs = u16(groups + in_run), u16(runs + (in_run != 0))
            coded = _padded(4 + 2 * runs + groups) + _padded((wide + 1) // 2) + _padded(escaped + 0)
            raw = _padded(2 * size)
            _array(out + 4 * tile, 1, u32)[0] = nbytes = min(coded, raw) + (step - 1) * raw
            if payload:
                _array(payload, 1, u32)[0] += 4 + nbytes

    return measure


def _encode(step: int) -> Callable[..., None]:
    def encode(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        tiles = -(-count // CHANGES_TILE)
        starts, ends = _array(layout, tiles + 1, np.int64), _array(payload, tiles, u32)
        scratch = zeros_on_stack(_SCRATCH)
        for tile in range(tiles):
            size = min(CHANGES_TILE, count - tile * CHANGES_TILE)
            weights, kept = address + 2 * step * tile * CHANGES_TILE, copy + 2 * tile * CHANGES_TILE
            ends[tile] = starts[tile + 1] - starts[0]
            first, raw = payload + 4 * tiles + starts[tile] - starts[0], _padded(2 * size)
            coded = starts[tile + 1] - starts[tile] - (step - 1) * raw
            _take_halves(first + coded, weights, step, (step - 1) * size, _LOWER)
            if coded == raw:
                _take_halves(kept, weights, step, size, _UPPER)
                _copy(first, kept, size)
                continue
            new, old = weights, kept  # The steps take only whole tiles of 16-bit values.
            if step > 1 or size < CHANGES_TILE:
                new = scratch + _NEW
                _take_halves(new, weights, step, size, _UPPER)
            if size < CHANGES_TILE:
                old = scratch + _OLD
                _copy(old, kept, size)
                _copy(kept, new, size)
                _array(new, CHANGES_TILE, u16)[size:] = 0
                _array(old, CHANGES_TILE, u16)[size:] = 0
            wide_end = scratch + _WIDE
            for run in range(_RUNS):
                _prefetch_next_tile(weights, step, run)
                _prefetch_next_tile(kept, 1, run)
                groups, at = scratch + _ALL_GROUPS + GROUPS_IN_RUN * run, 2 * RUN * run
                wide_end = steps.classify_run(new + at, old + at, groups, wide_end)
            _write_wide(scratch + _WIDE, wide_end, _write_groups(scratch))
            _copy(first, scratch + _CODED, coded // 2)

    return encode


@inlined
def _prefetch_next_tile(tile: int, step: int, run: int) -> None:
    """Asks for a run of the next tile, which then arrives during the work in scratch memory."""
    for part in range(step):
        steps.prefetch_run(tile + 2 * step * (CHANGES_TILE + RUN * run) + 2 * RUN * part)


@inlined
def _write_groups(scratch: int) -> int:
    """Writes a tile's first section, and returns where the next one starts."""
    first, packed = scratch + _CODED, scratch + _PACKED_GROUPS
    masks, run_bits, runs, end = _array(first + 4, _RUNS, u16), 0, 0, packed
    for run in range(_RUNS):
        groups = scratch + _ALL_GROUPS + GROUPS_IN_RUN * run
        masks[u64(runs)] = mask = steps.group_mask(groups)
        run_bits, runs = run_bits | (mask != 0) << run, runs + (mask != 0)
        end = steps.pack_groups(groups, end)
    _array(first, 1, u32)[0] = run_bits
    _array(end, 4, u8)[:] = 0
    nbytes = _padded(4 + 2 * runs + end - packed)
    _copy(first + 4 + 2 * runs, packed, nbytes // 2 - 2 - runs)
    return first + nbytes


@inlined
def _write_wide(wide: int, wide_end: int, codes: int) -> None:
    """Writes the sections of the codes and the escapes."""
    count = (wide_end - wide) // 2
    _array(wide_end, BATCH, i16)[:] = _FILLER
    # The escapes replace the changes that are done, since the last codes reach past their section.
    escapes = end = wide
    for at in range(0, count, BATCH):
        end = steps.pack_batch(wide + 2 * at, codes + at // 2, end)
    _array(end, 4, u8)[:] = 0
    _copy(codes + _padded((count + 1) // 2), escapes, _padded(end - escapes) // 2)


def _decode(step: int) -> Callable[..., None]:
    def decode(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        tiles = -(-count // CHANGES_TILE)
        ends, start = _array(payload, tiles, u32), np.int64(0)
        scratch = zeros_on_stack(_SCRATCH)
        for tile in range(tiles):
            size = min(CHANGES_TILE, count - tile * CHANGES_TILE)
            weights = address + 2 * step * tile * CHANGES_TILE
            first, raw = payload + 4 * tiles + start, _padded(2 * size)
            coded, start = ends[tile] - start - (step - 1) * raw, np.int64(ends[tile])
            if coded == raw:
                _put_halves(weights, step, size, first, first + coded)
                continue
            _copy(scratch + _CODED, first, min(coded, raw) // 2)
            codes, wide_count = _read_groups(scratch)
            wide, escapes = scratch + _WIDE, codes + _padded((wide_count + 1) // 2)
            for at in range(0, wide_count, BATCH):
                escapes = steps.unpack_batch(codes + at // 2, escapes, wide + 2 * at)
            is_staged = step > 1 or size < CHANGES_TILE
            new = scratch + _NEW if is_staged else weights
            if is_staged:
                _take_halves(new, weights, step, size, _UPPER)
            for run in range(_RUNS):
                _prefetch_next_tile(weights, step, run)
                groups = scratch + _ALL_GROUPS + GROUPS_IN_RUN * run
                wide = steps.apply_run(new + 2 * RUN * run, groups, wide)
            if is_staged:
                _put_halves(weights, step, size, new, first + coded)

    return decode


@inlined
def _read_groups(scratch: int) -> tuple[int, int]:
    """Unpacks a tile's groups. Returns where the codes start, and how many there are."""
    first = scratch + _CODED
    run_bits, runs = _array(first, 1, u32)[0], 0
    for run in range(_RUNS):
        runs += run_bits >> run & 1
    mask, end, wide_count = first + 4, first + 4 + 2 * runs, 0
    for run in range(_RUNS):
        groups, has_change = scratch + _ALL_GROUPS + GROUPS_IN_RUN * run, run_bits >> run & 1
        end = steps.unpack_groups(end, mask if has_change else scratch + _NO_MASK, groups)
        mask, wide_count = mask + 2 * has_change, wide_count + steps.count_wide(groups)
    return _padded(end), wide_count
