"""The vector steps of the lossless kernels, as intrinsics that take addresses.

A step handles a run of weights, or a batch of wide changes, which are those beyond 1. No step
branches on the values, since changes are as good as random.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .shuffles import load_selected, store_selected
from .simd import I8, I16, I32, I64, Memory, Vector

RUN, BATCH = 64, 32
GROUPS_IN_RUN = RUN // 4
_BYTE_ESCAPE, _WORD_ESCAPE = 14, 15
_CACHE_LINE = 64


def _step(emit: Callable[..., Memory | Vector | None]) -> Any:
    """Makes an intrinsic of `emit`, with an int64 for each memory and for the result."""

    def typed(typing: Any, *addresses: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = emit(
                *(Memory(builder, at) for at in cgutils.unpack_tuple(builder, *arguments))
            )
            if isinstance(result, Vector):
                return builder.extract_element(result.convert("zext", I64).value, I32(0))
            return result.address if result else I64(0)

        return types.int64(types.StarArgTuple.from_types([types.int64] * len(addresses))), generate

    typed.__name__ = emit.__name__
    return intrinsic(typed)


@_step
def prefetch_run(weights: Memory) -> None:
    """Asks for the bytes of a run of 16-bit weights."""
    for offset in range(0, 2 * RUN, _CACHE_LINE):
        weights.prefetch(offset)


@_step
def classify_run(new: Memory, old: Memory, groups: Memory, wide: Memory) -> Memory:
    """Writes a run's groups, appends its wide changes, and brings `old` up to date."""
    weights = new.load(I16, RUN)
    changes = weights - old.load(I16, RUN)
    old.store(weights)
    # These are the symbols with 0 and 1 swapped, which is cheaper to undo four at a time.
    swapped = (changes.like(1) - changes).at_most(3).convert("trunc", I8)
    fours = (swapped.regroup(I32) * 0x01041040 >> 24).convert("trunc", I8)
    groups.store(fours ^ ((fours >> 1 & 0x55) ^ 0x55))
    return store_selected(wide, changes, swapped.equals(3))


@_step
def group_mask(groups: Memory) -> Vector:
    """A bit for each of a run's groups that has a change."""
    return _has_change(groups.load(I8, GROUPS_IN_RUN)).regroup(I16)


@_step
def pack_groups(groups: Memory, packed: Memory) -> Memory:
    """Appends those of a run's groups that have a change."""
    found = groups.load(I8, GROUPS_IN_RUN)
    return store_selected(packed, found, _has_change(found))


@_step
def pack_batch(wide: Memory, codes: Memory, escapes: Memory) -> Memory:
    """Writes the codes of a batch of wide changes, and appends their escapes."""
    changes = wide.load(I16, BATCH)
    is_short, is_byte = changes + 8 < 17, changes + 128 < 256
    short = (changes < 0x8000).where(changes + 5, changes + 8)
    found = is_short.where(short, is_byte.where(changes.like(_BYTE_ESCAPE), _WORD_ESCAPE))
    pairs = found.convert("trunc", I8).regroup(I16)
    codes.store((pairs | pairs >> 4).convert("trunc", I8))
    return store_selected(escapes, changes.regroup(I8), _escaped_bytes(found))


@_step
def unpack_groups(packed: Memory, mask: Memory, groups: Memory) -> Memory:
    """Writes all of a run's groups, and returns the end of those that it has read."""
    found, rest = load_selected(packed, I8, mask.load(I16, 1))
    groups.store(found)
    return rest


@_step
def count_wide(groups: Memory) -> Vector:
    """How many of a run's changes are wide."""
    first, second = (_wide_bits(groups.load(I64, 1, offset)).ones() for offset in (0, 8))
    return first + second


@_step
def unpack_batch(codes: Memory, escapes: Memory, wide: Memory) -> Memory:
    """Writes a batch of wide changes, and returns the end of their escapes."""
    pairs = codes.load(I8, BATCH // 2).convert("zext", I32)
    found = (pairs | pairs << 12).regroup(I16) & 15
    octets, rest = load_selected(escapes, I8, _escaped_bytes(found))
    words = octets.regroup(I16)
    escaped = found.equals(_BYTE_ESCAPE).where((words ^ 128) - 128, words)
    wide.store((found < _BYTE_ESCAPE).where((found < 7).where(found - 8, found - 5), escaped))
    return rest


@_step
def apply_run(weights: Memory, groups: Memory, wide: Memory) -> Memory:
    """Adds a run's changes to its weights, and returns the end of its wide changes."""
    eights = groups.load(I16, RUN // 8)
    mask = _wide_bits(eights)
    for shift, kept in ((1, 0x3333), (2, 0x0F0F), (4, 0x00FF)):
        mask = (mask | mask >> shift) & kept
    changes, rest = load_selected(wide, I16, mask.convert("trunc", I8))
    symbols = eights.pick([lane // 8 for lane in range(RUN)])
    # A wide change's symbol has both bits, which cancel.
    rises, falls = ([bit << 2 * (lane % 8) for lane in range(RUN)] for bit in (1, 2))
    minus_rise, minus_fall = (
        (symbols & bits).equals(bits).convert("sext", I16) for bits in (rises, falls)
    )
    weights.store(weights.load(I16, RUN) + changes - minus_rise + minus_fall)
    return rest


def _has_change(groups: Vector) -> Vector:
    return groups.like(0) < groups


def _wide_bits(symbols: Vector) -> Vector:
    """The lower bit of each symbol that stands for a wide change."""
    return symbols & symbols >> 1 & (1 << symbols.element.width) // 3


def _escaped_bytes(codes: Vector) -> Vector:
    """Whether each change's low byte and its high byte are among the escapes."""
    # The sum reaches the low byte's top bit from 14 on, and the high byte's at 15.
    sums = codes * 0x0101 + ((128 - _BYTE_ESCAPE) | (128 - _WORD_ESCAPE) << 8)
    octets = sums.regroup(I8)
    return octets.like(127) < octets
