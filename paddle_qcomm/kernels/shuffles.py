"""Packs the lanes that a mask selects into memory, and spreads them out again, without a branch.

AVX2 and NEON have no instruction for that, and LLVM's own intrinsics then branch on each lane. But
both can shuffle 16 bytes, so a table gives the shuffle for each mask of 8 lanes.
"""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from .simd import I8, I32, I64, Memory, Vector

_LANES, _BYTES = 8, 16
_ZERO = 0x80
"""The index for which every CPU's shuffle gives zero."""
# Every x86 CPU with F16C, which the compiler demands, has SSSE3.
NATIVE_SHUFFLES = {
    "x86_64": "llvm.x86.ssse3.pshuf.b.128",
    "aarch64": "llvm.aarch64.neon.tbl1.v16i8",
    "arm64": "llvm.aarch64.neon.tbl1.v16i8",
}


def store_selected(target: Memory, values: Vector, mask: Vector) -> Memory:
    """Stores the 8-bit or 16-bit lanes whose bit is set, and returns the memory after them.

    It may overwrite as many bytes as all the lanes have.
    """
    width = values.element.width // 8
    for number, bits in enumerate(_bytes_of(mask)):
        octets = values.pick(range(_LANES * number, _LANES * (number + 1))).regroup(I8)
        octets = octets if width == 2 else octets.followed_by(octets)
        packed = _shuffle(octets, _indices(bits, width, packs=True))
        target.store(packed.pick(range(_LANES * width)))
        target = target.skip(bits.ones() * width)
    return target


def load_selected(source: Memory, element: ir.Type, mask: Vector) -> tuple[Vector, Memory]:
    """Undoes `store_selected`, with zeros in the other lanes. It reads 16 bytes past the end."""
    width, parts = element.width // 8, []
    for bits in _bytes_of(mask):
        spread = _shuffle(source.load(I8, _BYTES), _indices(bits, width, packs=False))
        parts.append(spread.pick(range(_LANES * width)))
        source = source.skip(bits.ones() * width)
    while len(parts) > 1:
        parts = list(map(Vector.followed_by, parts[::2], parts[1::2]))
    return parts[0].regroup(element), source


def _bytes_of(mask: Vector) -> Iterator[Vector]:
    count = mask.lanes * mask.element.width
    word = mask.regroup(ir.IntType(count)).convert("zext", I64)
    return (word >> shift & 0xFF for shift in range(0, count, _LANES))


def _indices(bits: Vector, width: int, packs: bool) -> Vector:
    builder, name = bits.builder, f"shuffles_{width}_{packs:d}"
    if not (table := builder.module.globals.get(name)):
        rows = bytearray().join(_row(mask, width, packs) for mask in range(1 << _LANES))
        table = cgutils.global_constant(builder.module, name, cgutils.make_bytearray(rows))
        table.align = _BYTES
    return Memory(builder, builder.ptrtoint(table, I64)).skip(bits * _BYTES).load(I8, _BYTES)


def _row(mask: int, width: int, packs: bool) -> bytearray:
    row = bytearray([_ZERO] * _BYTES)
    selected = (place for place in range(_LANES * width) if mask >> place // width & 1)
    for packed, spread in enumerate(selected):
        to, source = (packed, spread) if packs else (spread, packed)
        row[to] = source
    return row


def _shuffle(octets: Vector, indices: Vector) -> Vector:
    builder = octets.builder
    if name := NATIVE_SHUFFLES.get(builder.module.triple.split("-")[0]):
        return octets.call(name, octets.value.type, octets, indices)
    found, inside = octets.value, (indices & _BYTES - 1).value
    for lane in map(I32, range(_BYTES)):
        octet = builder.extract_element(octets.value, builder.extract_element(inside, lane))
        found = builder.insert_element(found, octet, lane)
    return (indices < _BYTES).where(Vector(builder, found), 0)
