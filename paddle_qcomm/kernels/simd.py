"""Vectors with operators, which emit LLVM IR.

Numba's auto-vectorizer cannot keep a Hadamard transform in registers. Explicit 128-lane vectors
can, and LLVM splits them to fit the CPU at hand. No operation here is approximate, so every CPU
computes the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

F16, F32 = ir.HalfType(), ir.FloatType()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class Vector:
    """An LLVM vector. Integers are unsigned, except where a method says otherwise.

    An operand may be another vector, a one-lane vector, a number or a sequence of numbers.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        if not isinstance(value.type, ir.VectorType):
            empty = ir.Constant(ir.VectorType(value.type, 1), None)
            value = builder.insert_element(empty, value, I32(0))
        self.value = value
        self.lanes: int = value.type.count
        self.element: ir.Type = value.type.element

    def like(self, operand: Any) -> Vector:
        """The operand, with this vector's number of lanes."""
        if isinstance(operand, Vector):
            return operand if operand.lanes == self.lanes else operand.pick([0] * self.lanes)
        numbers = list(operand) if isinstance(operand, Sequence) else [operand] * self.lanes
        return self._new(ir.Constant(self.value.type, numbers))

    def pick(self, lanes: Sequence[int], second: Vector | None = None) -> Vector:
        """Lanes by index, from this vector followed by `second`."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.value, (second or self).value, mask))

    def look_up(self, table: Sequence[float]) -> Vector:
        """The entry of the table for each lane."""
        if self.lanes > len(table):
            first, second = self.halves()
            return first.look_up(table).followed_by(second.look_up(table))
        # Where the CPU has a permutation as wide as the table, LLVM turns this into it.
        entries = found = ir.Constant(ir.VectorType(F32, len(table)), list(table))
        for lane in map(I32, range(self.lanes)):
            index = self.builder.extract_element(self.value, lane)
            entry = self.builder.extract_element(entries, index)
            found = self.builder.insert_element(found, entry, lane)
        return self._new(found)

    def convert(self, instruction: str, element: ir.Type) -> Vector:
        """Convert each lane with an LLVM cast, such as `sitofp`, `trunc` or `bitcast`."""
        target = ir.VectorType(element, self.lanes)
        return self._new(getattr(self.builder, instruction)(self.value, target))

    def regroup(self, element: ir.Type) -> Vector:
        """The same bits, as integer lanes of another width."""
        lanes = self.lanes * self.element.width // element.width
        return self._new(self.builder.bitcast(self.value, ir.VectorType(element, lanes)))

    def halves(self) -> tuple[Vector, Vector]:
        middle = self.lanes // 2
        return self.pick(range(middle)), self.pick(range(middle, self.lanes))

    def followed_by(self, second: Vector) -> Vector:
        return self.pick(range(2 * self.lanes), second)

    def bits(self) -> Vector:
        return self.convert("bitcast", I32)

    def floats(self) -> Vector:
        return self.convert("bitcast", F32)

    def magnitude_bits(self) -> Vector:
        """The bits of |x|. They order like the floats, with inf and then NaN on top."""
        return self.bits() & 0x7FFFFFFF

    def is_zero(self) -> Vector:
        return self._new(self.builder.fcmp_ordered("==", self.value, self.like(0.0).value))

    def equals(self, other: Any) -> Vector:
        """Which integer lanes equal the operand's."""
        return self._new(self.builder.icmp_unsigned("==", self.value, self.like(other).value))

    def ones(self) -> Vector:
        """How many bits of a one-lane vector are set."""
        return self._new(self.builder.ctpop(self.builder.extract_element(self.value, I32(0))))

    def where(self, if_true: Vector, if_false: Any) -> Vector:
        choices = if_true.value, if_true.like(if_false).value
        return self._new(self.builder.select(if_true.like(self).value, *choices))

    def largest(self) -> Vector:
        """The largest of the int32 lanes, as a one-lane vector."""
        return self.call(f"llvm.vector.reduce.umax.v{self.lanes}i32", I32, self)

    def has_zero(self) -> Vector:
        """Whether any lane is zero, as a one-lane vector."""
        # In this order, x86 chains its compares through one mask.
        none = self.pick(range(16)).like(0.0).is_zero()
        for start in range(0, self.lanes, 16):
            run = self.pick(range(start, start + 16))
            none = none & self._new(
                self.builder.fcmp_unordered("!=", run.value, run.like(0.0).value)
            )
        return none.regroup(I16) < 0xFFFF

    def count(self) -> Vector:
        """How many lanes of a comparison are true, as a one-lane vector."""
        return self.call(f"llvm.vector.reduce.add.v{self.lanes}i32", I32, self.convert("zext", I32))

    def mean(self) -> Vector:
        """The mean as a one-lane vector. The additions have a fixed order, and none overflows."""
        total = self * (1 / self.lanes)
        while total.lanes > 1:
            first, second = total.halves()
            total = first + second
        return total

    def root(self) -> Vector:
        return self.call(f"llvm.sqrt.v{self.lanes}f32", self.value.type, self)

    def at_least(self, floor: Any) -> Vector:
        """Raises each lane to `floor`. NaN stays NaN."""
        return (self < floor).where(self.like(floor), self)

    def at_most(self, ceiling: Any) -> Vector:
        """Lowers each lane to `ceiling`. NaN stays NaN."""
        return (self.like(ceiling) < self).where(self.like(ceiling), self)

    def multiply_add(self, factor: Any, addend: Any) -> Vector:
        """`self * factor + addend`. Only some CPUs fuse it, so the product must be exact."""
        name = f"llvm.fmuladd.v{self.lanes}f32"
        return self.call(name, self.value.type, self, self.like(factor), self.like(addend))

    def __add__(self, other: Any) -> Vector:
        return self._apply("fadd" if self.element == F32 else "add", other)

    def __sub__(self, other: Any) -> Vector:
        return self._apply("fsub" if self.element == F32 else "sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self._apply("fmul" if self.element == F32 else "mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self._apply("fdiv", other)

    def __and__(self, other: Any) -> Vector:
        return self._apply("and_", other)

    def __or__(self, other: Any) -> Vector:
        return self._apply("or_", other)

    def __xor__(self, other: Any) -> Vector:
        return self._apply("xor", other)

    def __lshift__(self, other: Any) -> Vector:
        return self._apply("shl", other)

    def __rshift__(self, other: Any) -> Vector:
        return self._apply("lshr", other)

    def __lt__(self, other: Any) -> Vector:
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_unsigned
        return self._new(compare("<", self.value, self.like(other).value))

    def _new(self, value: ir.Value) -> Vector:
        return Vector(self.builder, value)

    def _apply(self, instruction: str, other: Any) -> Vector:
        return self._new(getattr(self.builder, instruction)(self.value, self.like(other).value))

    def call(self, name: str, returns: ir.Type, *arguments: Vector) -> Vector:
        """The result of an LLVM intrinsic."""
        values = [argument.value for argument in arguments]
        signature = ir.FunctionType(returns, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._new(self.builder.call(function, values))


class Memory:
    """Unaligned vector access to bytes whose address and size are known at run time."""

    def __init__(
        self, builder: ir.IRBuilder, address: ir.Value, size: ir.Value | None = None
    ) -> None:
        self.builder = builder
        self.address = address
        self._size = size

    @property
    def size(self) -> Vector:
        return Vector(self.builder, self._size).convert("trunc", I32)

    def skip(self, distance: Vector) -> Memory:
        step = self.builder.extract_element(distance.convert("zext", I64).value, I32(0))
        return Memory(self.builder, self.builder.add(self.address, step))

    def or_scratch(self, nbytes: int, writes: bool) -> Memory:
        """This memory, or if it is empty, `nbytes` that are safe to write, or zeros to read."""
        zeros = ir.Constant(ir.ArrayType(I8, nbytes), None)
        if writes:
            scratch = cgutils.alloca_once(self.builder, zeros.type)
        elif not (scratch := self.builder.module.globals.get(f"zeros{nbytes}")):
            scratch = cgutils.global_constant(self.builder.module, f"zeros{nbytes}", zeros)
        is_empty = self.builder.icmp_signed("==", self._size, I64(0))
        address = self.builder.select(is_empty, self.builder.ptrtoint(scratch, I64), self.address)
        return Memory(self.builder, address, self.builder.select(is_empty, I64(nbytes), self._size))

    def load(self, element: ir.Type, lanes: int, offset: int = 0) -> Vector:
        pointer = self._pointer(ir.VectorType(element, lanes), offset)
        return Vector(self.builder, self.builder.load(pointer, align=1))

    def store(self, vector: Vector, offset: int = 0) -> None:
        self.builder.store(vector.value, self._pointer(vector.value.type, offset), align=1)

    def prefetch(self, offset: int) -> None:
        """Ask for a cache line. The address need not be valid."""
        pointer = self._pointer(I8, offset)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, "llvm.prefetch.p0"
        )
        for_reading, all_levels, data_cache = I32(0), I32(3), I32(1)
        self.builder.call(function, [pointer, for_reading, all_levels, data_cache])

    def _pointer(self, pointee: ir.Type, offset: int) -> ir.Value:
        address = self.builder.add(self.address, I64(offset))
        return self.builder.inttoptr(address, pointee.as_pointer())
