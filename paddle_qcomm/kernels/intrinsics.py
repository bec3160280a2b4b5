"""Makes the tile formats callable from Numba code, with a tile as a value held in registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from .formats import FP16_LARGEST, TILE
from .simd import F32, I1, I8, I32, I64, Memory, Vector
from .tile_formats import TILE_FORMATS

_LLVM_TILE = ir.VectorType(F32, TILE)
_CACHE_LINE = 64
_place = types.UniTuple(types.int64, 2)
"""The address and the size of a packed tile."""


class _TileType(types.Type):
    pass


_tile = _TileType("qcomm_tile")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_TILE)


def _with_format(name: Any, returns: Any, takes: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Type an intrinsic whose first argument names a format, and give `emit` vectors."""
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            Memory(builder, *cgutils.unpack_tuple(builder, value))
            if kind == _place
            else Vector(builder, value)
            for kind, value in zip(takes, arguments[1:])
        ]
        result = emit(TILE_FORMATS[name.literal_value], *operands)
        if result is None:
            return context.get_dummy_value()
        return result.value if returns == _tile else builder.extract_element(result.value, I32(0))

    return returns(name, *takes), generate


def _on_vectors(returns: Any, takes: tuple[Any, ...], emit: Callable[..., Vector]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(*(Vector(builder, value) for value in arguments)).value
        return result if returns == _tile else builder.extract_element(result, I32(0))

    return returns(*takes), generate


def _is_zero(tile: Vector, count: Vector) -> Vector:
    """Which of the first `count` values are zero. The rest is padding."""
    return tile.is_zero() & (tile.bits().like(range(TILE)) < count)


@intrinsic(prefer_literal=True)
def forward(typing: Any, name: Any, tile: Any) -> Any:
    return _with_format(name, _tile, (_tile,), lambda form, tile: form.forward(tile))


@intrinsic(prefer_literal=True)
def inverse(typing: Any, name: Any, tile: Any) -> Any:
    return _with_format(name, _tile, (_tile,), lambda form, tile: form.inverse(tile))


@intrinsic(prefer_literal=True)
def to_rotated(typing: Any, name: Any, tile: Any) -> Any:
    return _with_format(name, _tile, (_tile,), lambda form, tile: form.to_rotated(tile))


@intrinsic(prefer_literal=True)
def from_rotated(typing: Any, name: Any, tile: Any) -> Any:
    return _with_format(name, _tile, (_tile,), lambda form, tile: form.from_rotated(tile))


@intrinsic(prefer_literal=True)
def pack(typing: Any, name: Any, tile: Any, place: Any) -> Any:
    takes = (_tile, _place)
    return _with_format(name, types.none, takes, lambda form, tile, to: form.pack(tile, to))


@intrinsic(prefer_literal=True)
def unpack(typing: Any, name: Any, place: Any, factor: Any) -> Any:
    takes = (_place, types.float32)
    return _with_format(name, _tile, takes, lambda form, at, factor: form.unpack(at, factor))


@intrinsic(prefer_literal=True)
def pack_with_zeros(typing: Any, name: Any, tile: Any, raw: Any, count: Any, place: Any) -> Any:
    """Packs a tile so that the zeros among the first `count` values of `raw` stay exact."""

    def emit(form: Any, tile: Vector, raw: Vector, count: Vector, to: Memory) -> None:
        form.pack_with_zeros(tile, _is_zero(raw, count), to)

    return _with_format(name, types.none, (_tile, _tile, types.int32, _place), emit)


@intrinsic(prefer_literal=True)
def unpack_alone(typing: Any, name: Any, place: Any, factor: Any) -> Any:
    takes = (_place, types.float32)
    return _with_format(name, _tile, takes, lambda form, at, factor: form.unpack_alone(at, factor))


@intrinsic(prefer_literal=True)
def must_unpack_alone(typing: Any, name: Any, place: Any) -> Any:
    return _with_format(name, types.boolean, (_place,), lambda form, at: form.must_unpack_alone(at))


@intrinsic
def rarely(typing: Any, condition: Any) -> Any:
    """Marks a condition as rare, so its branch takes no registers or alignment from the usual."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(I1, [I1, I1])
        expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
        return builder.call(expect, [arguments[0], I1(0)])

    return types.boolean(types.boolean), generate


@intrinsic
def has_zero(typing: Any, tile: Any) -> Any:
    return _on_vectors(types.boolean, (_tile,), Vector.has_zero)


@intrinsic
def count_zeros(typing: Any, tile: Any) -> Any:
    return _on_vectors(types.int32, (_tile,), lambda tile: tile.is_zero().count())


@intrinsic
def keep_zeros(typing: Any, tile: Any, raw: Any, count: Any) -> Any:
    """`tile`, with a zero wherever the first `count` values of `raw` have one."""

    def emit(tile: Vector, raw: Vector, count: Vector) -> Vector:
        return _is_zero(raw, count).where(raw, tile)

    return _on_vectors(_tile, (_tile, _tile, types.int32), emit)


@intrinsic
def fit_fp16(typing: Any, tile: Any, ceiling: Any) -> Any:
    def emit(tile: Vector, ceiling: Vector) -> Vector:
        clamped = tile.at_most(FP16_LARGEST).at_least(-FP16_LARGEST)
        return (tile.magnitude_bits().floats() < ceiling).where(clamped, tile)

    return _on_vectors(_tile, (_tile, types.float32), emit)


@intrinsic
def prefetch_tile(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for offset in range(0, 4 * TILE, _CACHE_LINE):
            Memory(builder, arguments[0]).prefetch(offset)
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def add(typing: Any, left: Any, right: Any) -> Any:
    return _tile(_tile, _tile), lambda context, builder, signature, tiles: builder.fadd(*tiles)


@intrinsic
def scale(typing: Any, tile: Any, factor: Any) -> Any:
    return _on_vectors(_tile, (_tile, types.float32), lambda tile, factor: tile * factor)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic(prefer_literal=True)
def zeros_on_stack(typing: Any, nbytes: Any) -> Any:
    """The address of whole cache lines of zeros, which last until the kernel returns.

    Numba would free an array once only its address is in use.
    """
    if not isinstance(nbytes, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, I8, size=nbytes.literal_value)
        memory.align = _CACHE_LINE
        cgutils.memset(builder, memory, I64(nbytes.literal_value), 0)
        return builder.ptrtoint(memory, I64)

    return types.int64(nbytes), generate
