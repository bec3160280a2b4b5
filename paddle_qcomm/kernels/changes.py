"""CPU kernels for the lossless changes of weights. docs/formats.md has the format.

A task's `address` is the weights, and its `residual` the 16-bit copy that they are compared with.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from .compiler import compile_kernel, inlined
from .formats import CHANGES_TILE, FP32, HASH_FACTORS
from .intrinsics import pointer
from .tasks import Call, Task

_SIGNATURE = "void(int64, int64, int64, int64, int64, int64)"
_GROUPS, _RUNS = CHANGES_TILE // 4, CHANGES_TILE // 64
_BYTE_ESCAPE, _WORD_ESCAPE = 14, 15
_AT_ONCE = 3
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
def _classify(new: Any, old: Any, step: int, changes: Any, symbols: Any, groups: Any) -> None:
    """Fills in a tile's changes, symbols and groups, and brings `old` up to date.

    Symbols are 0 for no change, 1 for +1, 2 for -1 and 3 for more. A group packs four.
    """
    for at in range(len(old)):
        change = i16(new[step * at + step - 1] - old[at])
        old[at] = new[step * at + step - 1]
        changes[at] = change
        symbols[at] = u8(3) if u16(change + 1) > 2 else u8((change & 1) + (change < 0))
    symbols[len(old) :] = 0
    fours = symbols.view(u32)
    for at in range(_GROUPS):
        groups[at] = u8(u32(fours[at] * u32(0x01041040)) >> u32(24))


@inlined
def _nonzero_bytes(word: Any) -> Any:
    """One bit for each of a word's eight bytes, set if that byte is not zero."""
    low = u64(0x7F7F7F7F7F7F7F7F)
    return ((((word & low) + low) | word) & ~low) * u64(0x0002040810204081) >> u64(56)


@inlined
def _wide_symbols(word: Any) -> Any:
    return word & (word >> u64(1)) & u64(0x5555555555555555)


def _checksum(step: int) -> Callable[..., None]:
    def checksum(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        total = u32(0)
        for start in range(0, count, CHANGES_TILE):
            size = min(CHANGES_TILE, count - start)
            halves = _array(address + 2 * step * start, step * size, u16)
            for at in range(size):
                mixed = u32(halves[step * at + step - 1] + u32(start + at) * _POSITION)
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
            _array(out + 4 * tile, 1, u32)[0] = min(coded, raw) + (step - 1) * raw

    return measure


def _encode(step: int) -> Callable[..., None]:
    def encode(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        tiles = -(-count // CHANGES_TILE)
        starts, ends = _array(layout, tiles + 1, np.int64), _array(payload, tiles, u32)
        changes, symbols = np.empty(CHANGES_TILE, i16), np.empty(CHANGES_TILE, u8)
        groups, kept = np.empty(_GROUPS, u8), np.empty(_GROUPS + 1, u8)
        codes, escapes = np.empty(CHANGES_TILE + 1, u8), np.empty(2 * CHANGES_TILE + 2, u8)
        words, places = groups.view(u64), np.empty(CHANGES_TILE + _AT_ONCE, u16)
        for tile in range(tiles):
            size = min(CHANGES_TILE, count - tile * CHANGES_TILE)
            new = _array(address + 2 * step * tile * CHANGES_TILE, step * size, u16)
            old = _array(copy + 2 * tile * CHANGES_TILE, size, u16)
            ends[tile] = starts[tile + 1] - starts[0]
            first, raw = payload + 4 * tiles + starts[tile] - starts[0], _padded(2 * size)
            coded = starts[tile + 1] - starts[tile] - (step - 1) * raw
            _classify(new, old, step, changes, symbols, groups)
            lower = _array(first + coded, (step - 1) * size, u16)
            for at in range(len(lower)):
                lower[at] = new[step * at]
            if coded == raw:
                upper = _array(first, size, u16)
                for at in range(size):
                    upper[at] = old[at]
                continue
            octets, masks = _array(first, coded, u8), _array(first + 4, _RUNS, u16)
            runs, run_bits, filled = 0, u32(0), u64(0)
            for run in range(_RUNS):
                mask = _nonzero_bytes(words[2 * run]) | _nonzero_bytes(words[2 * run + 1]) << u64(8)
                if mask:
                    masks[runs], runs, run_bits = mask, runs + 1, u32(run_bits | 1 << run)
            _array(first, 1, u32)[0] = run_bits
            for at in range(_GROUPS):  # No branch, as it would be mispredicted half of the time.
                kept[filled] = groups[at]
                filled += u64(groups[at] != 0)
            end = _append(octets, 4 + 2 * runs, kept, np.int64(filled))
            wide = _find_wide(words, places)
            escaped = _code_wide_changes(places[:wide], changes, codes, escapes)
            codes[wide] = 0
            for at in range((wide + 1) // 2):
                symbols[at] = codes[2 * at] | codes[2 * at + 1] << 4
            _append(octets, _append(octets, end, symbols, (wide + 1) // 2), escapes, escaped)

    return encode


@inlined
def _append(octets: Any, start: int, source: Any, count: int) -> int:
    target = octets[start:]
    for at in range(count):
        target[at] = source[at]
    return _padded(start + count)


@inlined
def _code_wide_changes(places: Any, changes: Any, codes: Any, escapes: Any) -> Any:
    escaped = u64(0)
    for number in range(len(places)):
        change = np.int64(changes[places[number]])
        nbytes = (u64(change + 8) > u64(16)) + (u64(change + 128) > u64(255))
        codes[number] = _BYTE_ESCAPE - 1 + nbytes if nbytes else change + 8 - 3 * (change > 0)
        escapes[escaped], escapes[escaped + u64(1)] = change, change >> 8
        escaped += u64(nbytes)
    return np.int64(escaped)


def _decode(step: int) -> Callable[..., None]:
    def decode(address: int, count: int, copy: int, payload: int, layout: int, out: int) -> None:
        tiles = -(-count // CHANGES_TILE)
        ends, start = _array(payload, tiles, u32), np.int64(0)
        groups, symbols = np.empty(_GROUPS, u8), np.empty(CHANGES_TILE, u8)
        places, fours = np.empty(CHANGES_TILE + _AT_ONCE, u16), symbols.view(u32)
        for tile in range(tiles):
            size = min(CHANGES_TILE, count - tile * CHANGES_TILE)
            halves = _array(address + 2 * step * tile * CHANGES_TILE, step * size, u16)
            first, raw = payload + 4 * tiles + start, _padded(2 * size)
            coded, start = ends[tile] - start - (step - 1) * raw, np.int64(ends[tile])
            lower = _array(first + coded, (step - 1) * size, u16)
            for at in range(len(lower)):
                halves[step * at] = lower[at]
            if coded == raw:
                upper = _array(first, size, u16)
                for at in range(size):
                    halves[step * at + step - 1] = upper[at]
                continue
            octets = _array(first, coded, u8)
            end = _read_groups(first, octets, groups)
            for at in range(_GROUPS):
                pairs = u32(groups[at]) | u32(groups[at]) << u32(12)
                fours[at] = (pairs | pairs << u32(6)) & u32(0x03030303)
            for at in range(size):
                halves[step * at + step - 1] += u16((symbols[at] & 1) - (symbols[at] >> 1))
            wide = _find_wide(groups.view(u64), places)
            escape = end + _padded((wide + 1) // 2)
            for number in range(wide):
                code = np.int64(octets[u64(end + number // 2)] >> 4 * (number & 1) & 15)
                # Each form is computed, so the bytes that are read must stay inside the tile.
                low = octets[u64(min(escape, coded - 1))]
                high = octets[u64(min(escape + 1, coded - 1))]
                change = (code - 8 + 3 * (code > 6)) * (code < _BYTE_ESCAPE)
                change += np.int8(low) * (code == _BYTE_ESCAPE)
                change += np.int64(low | high << 8) * (code == _WORD_ESCAPE)
                escape += max(code - _BYTE_ESCAPE + 1, 0)
                halves[u64(step * places[number] + step - 1)] += u16(change)

    return decode


@inlined
def _read_groups(first: int, octets: Any, groups: Any) -> int:
    """Unpacks a tile's groups, and returns where the next section starts."""
    run_bits, masks, runs = _array(first, 1, u32)[0], _array(first + 4, _RUNS, u16), 0
    for run in range(_RUNS):
        runs += run_bits >> run & 1
    source, runs = u64(3 + 2 * runs), 0
    for run in range(_RUNS):
        mask = u64(masks[runs]) if run_bits >> run & 1 else u64(0)
        runs += run_bits >> run & 1
        for at in range(16):
            bit = mask >> u64(at) & u64(1)
            source += bit
            groups[u64(16 * run + at)] = octets[source] * bit
    return _padded(np.int64(source) + 1)


@inlined
def _find_wide(words: Any, places: Any) -> Any:
    """Lists the places of the changes beyond 1, and returns their number."""
    # It takes a few at once whether they are there or not, which is cheaper than a branch on each.
    wide = u64(0)
    for number in range(len(words)):
        left = _wide_symbols(words[number])
        while True:
            for _ in range(_AT_ONCE):
                places[wide] = u64(32 * number) + (trailing_zeros(left) >> u64(1))
                left, wide = left & (left - u64(1)), wide + u64(left != 0)
            if not left:
                break
    return np.int64(wide)
