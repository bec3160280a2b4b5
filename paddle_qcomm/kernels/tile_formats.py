"""How one tile of 128 values becomes bytes and back, as vector code. See docs/formats.md."""

from __future__ import annotations

from collections.abc import Sequence

from .formats import (
    BF16_LARGEST,
    COARSE_STEPS,
    FOUR_BIT_LEVELS,
    FP8_LARGEST,
    HUGE_STEP_BITS,
    LEVEL_OFFSET,
    LEVEL_SHIFT,
    PLANE_BYTES,
    SIGNS,
    SMALLEST_STEP,
    TILE,
    TOP_LEVEL,
    ZERO_THRESHOLDS,
    borders_of,
)
from .simd import F16, F32, I1, I8, I16, I32, Memory, Vector

INFINITY_BITS = 0x7F800000
# Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the low bits.
ROUNDER = 12582912.0
NAN = float("nan")


class TileFormat:
    """A tile's format. Values pass `forward` and `pack`, and are summed before `inverse`."""

    def forward(self, values: Vector) -> Vector:
        return values

    def inverse(self, values: Vector) -> Vector:
        return values

    def to_rotated(self, values: Vector) -> Vector:
        """Turns what `forward` returns into the rotated form, in which error feedback is kept."""
        return _rotate(values)

    def from_rotated(self, values: Vector) -> Vector:
        return _rotate_back(values)

    def pack(self, values: Vector, payload: Memory) -> None:
        raise NotImplementedError

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        raise NotImplementedError

    def pack_with_zeros(self, values: Vector, is_zero: Vector, payload: Memory) -> None:
        """`forward` and `pack`, for a tile in which some values must come back as exact zeros."""
        self.pack(self.forward(values), payload)

    def unpack_alone(self, payload: Memory, factor: Vector) -> Vector:
        """`unpack` and `inverse`, for any tile."""
        return self.inverse(self.unpack(payload, factor))

    def must_unpack_alone(self, payload: Memory) -> Vector:
        return Vector(payload.builder, I1(0))


class Fp32(TileFormat):
    def pack(self, values: Vector, payload: Memory) -> None:
        payload.store(values)

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        return payload.load(F32, TILE) * factor


class Fp16(TileFormat):
    def pack(self, values: Vector, payload: Memory) -> None:
        payload.store(values.convert("fptrunc", F16))

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        return payload.load(F16, TILE).convert("fpext", F32) * factor


class Bf16(TileFormat):
    def pack(self, values: Vector, payload: Memory) -> None:
        bits = values.bits()
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        is_number = values.magnitude_bits() < INFINITY_BITS + 1
        payload.store(is_number.where(nearest_even, 0x7FC0).convert("trunc", I16))

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        return (payload.load(I16, TILE).convert("zext", I32) << 16).floats() * factor


class ScaledFp16(TileFormat):
    def pack(self, values: Vector, payload: Memory) -> None:
        size, finite = _step_for(values, 1.0)
        unit = values / size  # Squares of the values themselves could leave fp32's range.
        mean = unit.mean()
        centered = unit - mean
        deviation = (centered * centered).mean().root()
        codes = centered / deviation.at_least(SMALLEST_STEP)
        payload.store(finite.where(mean * size, NAN))
        payload.store(finite.where(deviation * size, 0.0), 4)
        payload.store(finite.where(codes, 0.0).convert("fptrunc", F16), 8)

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        # In halves, since a value's distance from the mean may pass fp32's range.
        mean, deviation = (payload.load(F32, 1, at) * (factor * 0.5) for at in (0, 4))
        return (payload.load(F16, TILE, 8).convert("fpext", F32) * deviation + mean) * 2.0


class Fp8(TileFormat):
    def pack(self, values: Vector, payload: Memory) -> None:
        step, finite = _step_for(values, FP8_LARGEST)
        size = values.magnitude_bits().floats() * (step.like(1.0) / step)
        bits = size.bits()
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size * 2.0**9 + ROUNDER).bits()
        codes = (size < 2.0**-6).where(subnormal, normal) | (values.bits() >> 24 & 0x80)
        payload.store(step)
        payload.store(finite.where(codes.convert("trunc", I8), 0), 4)

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        # Moved to its place in an fp16, a code stands for 2^-8 of its value.
        halves = payload.load(I8, TILE, 4).convert("sext", I16) << 7 & 0xBF80
        values = halves.convert("bitcast", F16).convert("fpext", F32)
        return values * (payload.load(F32, 1) * 2.0**8 * factor)


class FourBitCodebook(TileFormat):
    """Four-bit codes into a table of levels, with a scale for each half of the tile."""

    def __init__(self, levels: Sequence[float]) -> None:
        self.levels = levels

    def pack(self, values: Vector, payload: Memory) -> None:
        codes = []
        for number, half in enumerate(values.halves()):
            scale, _ = _step_for(half, 1.0)
            payload.store(scale, 4 * number)
            unit, code = half / scale, half.bits().like(0)
            for level, border in enumerate(borders_of(self.levels), 1):
                code = (unit.like(border) < unit).where(code.like(level), code)
            codes.append(code)
        _store_nibbles(codes[0].followed_by(codes[1]), payload, 8)

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        codes = _load_nibbles(payload, 8)
        scales = (payload.load(F32, 2) * factor).pick([lane * 2 // TILE for lane in range(TILE)])
        return codes.look_up([*self.levels, self.levels[-1]][:16]) * scales


class Rotated(TileFormat):
    def forward(self, values: Vector) -> Vector:
        return _rotate(values)

    def inverse(self, values: Vector) -> Vector:
        return _rotate_back(values)

    def to_rotated(self, values: Vector) -> Vector:
        return values

    from_rotated = to_rotated


class Marking(Rotated):
    """A format that marks zeros, as in `MARKING_FORMATS`. `unpack` is for unmarked tiles."""

    code_shift = 0
    """Where a mark's code starts, in the step's bits as an fp32."""

    def levels(self, payload: Memory) -> Vector:
        raise NotImplementedError

    def header(self, payload: Memory) -> Vector:
        """The step's bits as an fp32, with any mark."""
        return payload.load(I32, 1)

    def unpack(self, payload: Memory, factor: Vector) -> Vector:
        return self.levels(payload) * (self.header(payload).floats() * factor)

    def pack_with_zeros(self, values: Vector, is_zero: Vector, payload: Memory) -> None:
        self.pack(_rotate(values), payload)
        payload.store(self._marked_header(is_zero, payload))

    def unpack_alone(self, payload: Memory, factor: Vector) -> Vector:
        header = self.header(payload)
        is_marked, code = header.like(0x7FFFFFFF) < header, header >> self.code_shift & 15
        threshold = header.floats().like(0.0)
        for number, steps in enumerate(ZERO_THRESHOLDS):
            threshold = (code < number).where(threshold, steps)
        threshold = is_marked.where(threshold + 0.5, 0.0)
        step = is_marked.where(header & 0x7FFFFFFF - (15 << self.code_shift), header).floats()
        in_steps = _rotate_back(self.levels(payload))  # Whole numbers, so they are exact.
        is_zero = in_steps.magnitude_bits().floats() < threshold
        in_steps = is_zero.where(in_steps.like(0.0), in_steps)
        largest = factor * BF16_LARGEST
        return (in_steps * (step * factor)).at_most(largest).at_least(largest * -1.0)

    def must_unpack_alone(self, payload: Memory) -> Vector:
        header = self.header(payload)
        return header.like(HUGE_STEP_BITS - 1) < header  # As an integer, a marked one is larger.

    def _marked_header(self, is_zero: Vector, payload: Memory) -> Vector:
        errors = is_zero.where(_hadamard(self.levels(payload)).magnitude_bits(), 0)
        worst, header = errors.largest().floats(), self.header(payload)
        code = header.like(0)
        for number, steps in enumerate(ZERO_THRESHOLDS[:-1], 1):
            code = (worst.like(steps) < worst).where(code.like(number), code)
        marked = header & 0x7FFFFFFF - (15 << self.code_shift) | code << self.code_shift | 1 << 31
        # A step of zero or NaN decides the whole tile.
        return (header - 1 < INFINITY_BITS - 1).where(marked, header)


class Int8(Marking):
    def pack(self, values: Vector, payload: Memory) -> None:
        step, finite = _step_for(values, 127.0)
        codes = (values * (step.like(1.0) / step) + ROUNDER).bits().convert("trunc", I8)
        payload.store(step)
        payload.store(finite.where(codes, 0), 4)

    def levels(self, payload: Memory) -> Vector:
        return payload.load(I8, TILE, 4).convert("sitofp", F32)


class Int4(Marking):
    def pack(self, values: Vector, payload: Memory) -> None:
        step, finite = _step_for(values, 7.5)
        codes = (values * (step.like(1.0) / step) + 7.5 + ROUNDER).bits() & 15
        payload.store(_zero_if_smallest(step))
        _store_nibbles(finite.where(codes, 0), payload, 4)

    def levels(self, payload: Memory) -> Vector:
        return _load_nibbles(payload, 4).convert("sitofp", F32) - 7.5


class Adaptive(Marking):
    """A format with as many bits for a value as the payload has room for planes."""

    code_shift = 16

    def pack_with_zeros(self, values: Vector, is_zero: Vector, payload: Memory) -> None:
        self.pack(_rotate(values), payload, clear_bits=self.code_shift + 4)
        header = self._marked_header(is_zero, payload)
        self._open(payload, writes=True)[0].store((header >> 16).convert("trunc", I16))

    def pack(self, values: Vector, payload: Memory, clear_bits: int = 16) -> None:
        """Packs with a step that is rounded up until its last `clear_bits` are zero."""
        payload, bits, top = self._open(payload, writes=True)
        step, finite = _step_for(values, top.at_least(1.0))
        mean = values.magnitude_bits().floats().mean()
        for few, factor in reversed(COARSE_STEPS.items()):
            coarse = mean * factor if few == 1 else (mean * factor).at_most(step)
            step = (bits - few < 1).where(coarse, step)
        # If the peak could lose more than a step, error feedback would pile up in it.
        step = step.at_least(_step_for(values, top + 1.0)[0])
        upper = (step.bits() + (1 << clear_bits) - 1).at_most(INFINITY_BITS - 1) >> clear_bits
        step = finite.where((upper << clear_bits).floats(), NAN)
        levels = (values * (step.like(1.0) / step) + top).at_least(0.0).at_most(top * 2.0)
        codes = finite.where((levels + ROUNDER).bits().convert("trunc", I8), 0)
        payload.store((_zero_if_smallest(step).bits() >> 16).convert("trunc", I16))
        for plane in reversed(range(8)):  # Planes that do not exist get overwritten.
            is_set = codes.like(0) < (codes & 1 << plane)
            self._plane(payload, bits, plane).store(is_set.regroup(I8), 2)

    def header(self, payload: Memory) -> Vector:
        return self._open(payload)[0].load(I16, 1).convert("zext", I32) << 16

    def levels(self, payload: Memory) -> Vector:
        payload, bits, top = self._open(payload)
        codes = payload.load(I8, 1).pick([0] * TILE).like(0)
        for plane in range(8):
            # By shuffles, since a bit cast is slow on CPUs without mask registers.
            octets = self._plane(payload, bits, plane).load(I8, PLANE_BYTES, 2)
            spread = octets.pick([lane // 8 for lane in range(TILE)])
            is_clear = (spread & [1 << lane % 8 for lane in range(TILE)]) < 1
            codes = is_clear.where(codes, codes | 1 << plane)
        codes = codes & ((bits.like(1) << bits) - 1).convert("trunc", I8)
        return codes.convert("zext", I32).convert("sitofp", F32) - top

    def _open(self, payload: Memory, writes: bool = False) -> tuple[Memory, Vector, Vector]:
        """Memory that is not empty, its bits for a value, and the top level in steps."""
        payload = payload.or_scratch(2 + PLANE_BYTES, writes)
        bits = payload.size >> PLANE_BYTES.bit_length() - 1
        return payload, bits, ((bits.like(1) << bits) - 1).convert("sitofp", F32) * 0.5

    def _plane(self, payload: Memory, bits: Vector, number: int) -> Memory:
        return payload.skip((bits - 1).at_most(number) * PLANE_BYTES)


class Level(Rotated):
    """Keeps only how large the tile is, which is what ranks agree on for `Adaptive`."""

    def pack(self, values: Vector, payload: Memory) -> None:
        peak = values.magnitude_bits().largest()
        level = (peak >> LEVEL_SHIFT).at_least(LEVEL_OFFSET + 1) - LEVEL_OFFSET
        payload.store((peak < 1).where(peak, level.at_most(TOP_LEVEL)).convert("trunc", I8))


def _step_for(values: Vector, top: float | Vector) -> tuple[Vector, Vector]:
    """The step that maps the largest magnitude to `top`, NaN unless finite; and whether it is."""
    peak = values.magnitude_bits().largest()
    finite = peak < INFINITY_BITS
    return finite.where((peak.floats() / top).at_least(SMALLEST_STEP), NAN), finite


def _zero_if_smallest(step: Vector) -> Vector:
    """Zero in place of the smallest step. Without a level at zero, only that keeps zero tiles."""
    return (step.bits() < step.like(SMALLEST_STEP).bits() + 1).where(step.like(0.0), step)


def _store_nibbles(codes: Vector, payload: Memory, offset: int) -> None:
    low, high = codes.halves()
    payload.store((low | high << 4).convert("trunc", I8), offset)


def _load_nibbles(payload: Memory, offset: int) -> Vector:
    pairs = payload.load(I8, TILE // 2, offset).convert("zext", I32)
    return (pairs & 15).followed_by(pairs >> 4)


def _rotate(values: Vector) -> Vector:
    # Dividing first keeps every partial sum within the range of the values.
    return _hadamard(values * [sign / TILE for sign in SIGNS])


def _rotate_back(values: Vector) -> Vector:
    # Adding 0 turns -0 into 0.
    return _hadamard(values).multiply_add(SIGNS, 0.0)


def _hadamard(values: Vector) -> Vector:
    for stage in range(TILE.bit_length() - 1):
        partners = values.pick([lane ^ 1 << stage for lane in range(TILE)])
        signs = [-1.0 if lane >> stage & 1 else 1.0 for lane in range(TILE)]
        values = values.multiply_add(signs, partners)
    return values


TILE_FORMATS: dict[str, TileFormat] = {
    "fp32": Fp32(),
    "fp16": Fp16(),
    "bf16": Bf16(),
    "scaled-fp16": ScaledFp16(),
    "fp8": Fp8(),
    "int8": Int8(),
    "residual": Int8(),
    "int4": Int4(),
    "adaptive": Adaptive(),
    "level": Level(),
    **{name: FourBitCodebook(levels) for name, levels in FOUR_BIT_LEVELS.items()},
}
