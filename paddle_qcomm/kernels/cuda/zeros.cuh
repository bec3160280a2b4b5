// Tiles that hold exact zeros beside other values. See docs/formats.md.
//
// A format with MARKS has CODE_SHIFT, step_bits, set_step_bits and levels.

// Which of this thread's values are zero, and what that makes of the whole tile.
struct Zeros {
  u32 mask = 0;
  bool are_some, are_all;

  // After the first `count` values comes padding.
  INLINE Zeros(const Tile& tile, i64 count) {
    u32 padding = 0;
    EACH(i, HELD) mask |= u32(tile.at[i] == 0.0f) << i;
    if (count < TILE) EACH(i, HELD) padding |= u32(position(i) >= count) << i;
    are_all = !any_in_tile(mask != (1u << HELD) - 1);
    mask &= ~padding;
    are_some = any_in_tile(mask) && !are_all;
  }
  INLINE bool has(int held) const { return mask >> held & 1; }
};

// ZERO_THRESHOLDS of kernels/formats.py.
INLINE float zero_threshold(u32 code) { return float(code < 8 ? code + 1 : 8 + (1 << (code - 8))); }

template <class Format>
INLINE Format pack_with_zeros(const Tile& tile, const Zeros& zeros, int size) {
  Format packed;
  if constexpr (Format::BYTES) {
    packed.pack(Format::ROTATED ? rotate(tile) : tile, size);
  } else {
    packed.pack(rotate(tile), size, Format::CODE_SHIFT + 4);
  }
  if constexpr (Format::MARKS) {
    Tile errors = packed.levels();
    hadamard(errors);
    EACH(i, HELD) errors.at[i] = zeros.has(i) ? errors.at[i] : 0.0f;
    float worst = float_of(peak_of(errors.at, HELD));
    u32 code = 0, step = packed.step_bits();
    EACH(number, 15) code += zero_threshold(number) < worst;
    u32 marked = (step & ~(15u << Format::CODE_SHIFT)) | code << Format::CODE_SHIFT | 1u << 31;
    // A step of zero or NaN decides the whole tile.
    packed.set_step_bits(step - 1 < INFINITY_BITS - 1 ? marked : step);
  }
  return packed;
}

// A tile's values, rotated back, whether it is marked or not.
template <class Format>
INLINE Tile values_alone(const Format& packed, float factor) {
  if constexpr (Format::MARKS) {
    u32 header = packed.step_bits();
    bool is_marked = header >> 31;
    float threshold = is_marked ? zero_threshold(header >> Format::CODE_SHIFT & 15) + 0.5f : 0.0f;
    float step = float_of(is_marked ? header & (0x7fffffffu - (15u << Format::CODE_SHIFT)) : header);
    float largest = factor * BF16_LARGEST;
    Tile in_steps = rotate_back(packed.levels());
    return tile_of([&](int i) {
      float kept = fabsf(in_steps.at[i]) < threshold ? 0.0f : in_steps.at[i];
      return at_least(at_most(kept * (step * factor), largest), -largest);
    });
  } else {
    return Format::ROTATED ? rotate_back(packed.values(factor)) : packed.values(factor);
  }
}
