// How a tile becomes bytes and back. See docs/formats.md.
//
// A format holds this thread's share of a packed tile, and has:
//   BYTES, ROTATED         its size (0 if it varies), and whether it takes rotated values
//   pack, values           from a tile and back, with shuffles
//   MARKS                  whether it marks tiles with zeros. zeros.cuh lists what that takes.
//   store, load            to memory and back. `store` has no shuffles, so a thread may skip it.
// Payloads are aligned to 4 bytes only, and adaptive tiles to 2.

struct Place {
  u8* address;
  int size;

  template <class T>
  INLINE T& at(int offset) const {
    return *reinterpret_cast<T*>(address + offset);
  }
};

// An fp32 header of HEADER numbers, then WORDS words for each thread, each from one of its runs.
template <int HEADER, int WORDS>
struct Words {
  static constexpr int BYTES = 4 * (HEADER + LANES * WORDS), PER_RUN = WORDS > 4 ? WORDS / 4 : 1;
  static constexpr bool MARKS = false;
  static constexpr int CODE_SHIFT = 0;
  float header[HEADER + 1];
  u32 words[WORDS];

  INLINE u32 step_bits() const { return bits_of(header[0]); }
  INLINE void set_step_bits(u32 bits) { header[0] = float_of(bits); }

  static INLINE int offset(int word) {
    return 4 * (HEADER + (word / PER_RUN * LANES + lane()) * PER_RUN + word % PER_RUN);
  }
  INLINE void store(Place place) const {
    EACH(i, HEADER) if (lane() == 0) place.at<float>(4 * i) = header[i];
    EACH(i, WORDS) place.at<u32>(offset(i)) = words[i];
  }
  INLINE void load(Place place) {
    EACH(i, HEADER) header[i] = place.at<float>(4 * i);
    EACH(i, WORDS) words[i] = place.at<u32>(offset(i));
  }

  static constexpr int BITS = 32 * WORDS / HELD;
  // Of two nibbles in a byte, the low one is from the first half of the tile.
  static INLINE int word_of(int held) { return BITS == 4 ? held / 4 % 2 : held * BITS / 32; }
  static INLINE int shift_of(int held) {
    return BITS == 4 ? held % 4 * 8 + held / 8 * 4 : held * BITS % 32;
  }
  INLINE u32 code(int held) const { return words[word_of(held)] >> shift_of(held) & MASK; }
  template <class Function>
  INLINE void set_codes(bool finite, Function code_of) {
    EACH(i, WORDS) words[i] = 0;
    EACH(i, HELD) words[word_of(i)] |= (u32(code_of(i)) & MASK) << shift_of(i);
    EACH(i, WORDS) words[i] = finite ? words[i] : 0;
  }
  static constexpr u32 MASK = 0xffffffffu >> (32 - BITS);
};

template <class Function>
INLINE Tile tile_of(Function value_of) {
  Tile tile;
  EACH(i, HELD) tile.at[i] = value_of(i);
  return tile;
}

INLINE Tile either(bool takes_first, const Tile& first, const Tile& second) {
  return tile_of([&](int i) { return takes_first ? first.at[i] : second.at[i]; });
}

// For formats with no level at zero, where only a step of zero keeps a tile of zeros.
INLINE float zero_if_smallest(float step) { return step <= SMALLEST_STEP ? 0.0f : step; }

struct Fp32 : Words<0, 16> {
  static constexpr bool ROTATED = false;
  INLINE void pack(const Tile& tile, int) {
    set_codes(true, [&](int i) { return bits_of(tile.at[i]); });
  }
  INLINE Tile values(float factor) const {
    return tile_of([&](int i) { return float_of(code(i)) * factor; });
  }
};

struct Fp16 : Words<0, 8> {
  static constexpr bool ROTATED = false;
  INLINE void pack(const Tile& tile, int) {
    set_codes(true, [&](int i) { return to_fp16(tile.at[i]); });
  }
  INLINE Tile values(float factor) const {
    return tile_of([&](int i) { return from_fp16(code(i)) * factor; });
  }
};

struct Bf16 : Words<0, 8> {
  static constexpr bool ROTATED = false;
  INLINE void pack(const Tile& tile, int) {
    set_codes(true, [&](int i) { return to_bf16(tile.at[i]); });
  }
  INLINE Tile values(float factor) const {
    return tile_of([&](int i) { return from_bf16(code(i)) * factor; });
  }
};

struct ScaledFp16 : Words<2, 8> {
  static constexpr bool ROTATED = false;
  INLINE void pack(const Tile& tile, int) {
    u32 peak = peak_of(tile.at, HELD);
    bool finite = peak < INFINITY_BITS;
    float size = step_for(peak, 1.0f);
    // Squares of the values themselves could leave fp32's range.
    Tile unit = tile_of([&](int i) { return tile.at[i] / size; });
    float mean = mean_of(unit);
    EACH(i, HELD) unit.at[i] -= mean;
    float deviation = sqrtf(mean_of(tile_of([&](int i) { return unit.at[i] * unit.at[i]; })));
    header[0] = finite ? mean * size : float_of(NAN_BITS);
    header[1] = finite ? deviation * size : 0.0f;
    float divisor = at_least(deviation, SMALLEST_STEP);
    set_codes(finite, [&](int i) { return to_fp16(unit.at[i] / divisor); });
  }
  INLINE Tile values(float factor) const {
    // In halves, since a value's distance from the mean may pass fp32's range.
    float mean = header[0] * (factor * 0.5f), deviation = header[1] * (factor * 0.5f);
    return tile_of([&](int i) { return (from_fp16(code(i)) * deviation + mean) * 2.0f; });
  }
};

struct Fp8 : Words<1, 4> {
  static constexpr bool ROTATED = false;
  INLINE void pack(const Tile& tile, int) {
    u32 peak = peak_of(tile.at, HELD);
    header[0] = step_for(peak, 448.0f);
    float inverse = 1.0f / header[0];
    set_codes(peak < INFINITY_BITS, [&](int i) {
      float size = fabsf(tile.at[i]) * inverse;
      u32 bits = bits_of(size);
      u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
      u32 sign = bits_of(tile.at[i]) >> 24 & 0x80;
      return (size < 1.0f / 64 ? rounded(size * 512.0f) : normal) | sign;
    });
  }
  INLINE Tile values(float factor) const {
    // Moved to its place in an fp16, a code stands for 2^-8 of its value.
    float step = header[0] * 256.0f * factor;
    return tile_of([&](int i) {
      return from_fp16((code(i) & 0x7f) << 7 | (code(i) & 0x80) << 8) * step;
    });
  }
};

// `Levels` has COUNT, and `level` and `border` as functions of a number.
template <class Levels>
struct FourBitCodebook : Words<2, 2> {
  static constexpr bool ROTATED = false;
  INLINE void pack(const Tile& tile, int) {
    EACH(half, 2) header[half] = step_for(peak_of(tile.at + half * HELD / 2, HELD / 2), 1.0f);
    set_codes(true, [&](int i) {
      float unit = tile.at[i] / header[i * 2 / HELD];
      u32 below = 0;
      EACH(number, Levels::COUNT - 1) below += Levels::border(number) < unit;
      return below;
    });
  }
  INLINE Tile values(float factor) const {
    return tile_of([&](int i) {
      float level = Levels::level(0);
      EACH(number, Levels::COUNT) level = code(i) >= u32(number) ? Levels::level(number) : level;
      return level * (header[i * 2 / HELD] * factor);
    });
  }
};

struct Int8 : Words<1, 4> {
  static constexpr bool ROTATED = true, MARKS = true;
  INLINE void pack(const Tile& tile, int) {
    u32 peak = peak_of(tile.at, HELD);
    header[0] = step_for(peak, 127.0f);
    float inverse = 1.0f / header[0];
    set_codes(peak < INFINITY_BITS, [&](int i) { return rounded(tile.at[i] * inverse); });
  }
  INLINE Tile levels() const {
    // Through the bits, since GPUs convert integers to floats at a fraction of their usual rate.
    return tile_of([&](int i) {
      return float_of(bits_of(ROUNDER) | (code(i) ^ 0x80)) - (ROUNDER + 128.0f);
    });
  }
  INLINE Tile values(float factor) const { return levels() * (header[0] * factor); }
};

struct Residual : Int8 {
  static constexpr bool MARKS = false;
};

struct Int4 : Words<1, 2> {
  static constexpr bool ROTATED = true, MARKS = true;
  INLINE void pack(const Tile& tile, int) {
    u32 peak = peak_of(tile.at, HELD);
    float step = step_for(peak, 7.5f), inverse = 1.0f / step;
    header[0] = zero_if_smallest(step);
    set_codes(peak < INFINITY_BITS, [&](int i) { return rounded(tile.at[i] * inverse + 7.5f); });
  }
  INLINE Tile levels() const {
    return tile_of([&](int i) { return float_of(bits_of(ROUNDER) | code(i)) - ROUNDER - 7.5f; });
  }
  INLINE Tile values(float factor) const { return levels() * (header[0] * factor); }
};

// Thread number k holds plane number k.
struct Adaptive {
  static constexpr int BYTES = 0, CODE_SHIFT = 16;
  static constexpr bool ROTATED = true, MARKS = true;
  int bits;
  u16 step;
  u32 plane[4];

  // Transposes the 8 x 8 nibbles that the threads hold: between runs of codes and planes.
  static INLINE u32 transposed(u32 word) {
    EACH(stage, 3) {
      u32 theirs = from_partner(word, 1 << stage), shift = 4 << stage;
      u32 low = stage == 0 ? 0x0f0f0f0fu : stage == 1 ? 0x00ff00ffu : 0x0000ffffu;
      word = lane() >> stage & 1 ? (word & ~low) | (theirs >> shift & low)
                                 : (word & low) | (theirs << shift & ~low);
    }
    return word;
  }
  // Between a byte and the lowest bit of each nibble.
  static INLINE u32 spread(u32 byte) {
    byte = (byte | byte << 12) & 0x000f000fu;
    byte = (byte | byte << 6) & 0x03030303u;
    return (byte | byte << 3) & 0x11111111u;
  }
  static INLINE u32 gathered(u32 word) {
    word &= 0x11111111u;
    word = (word | word >> 3) & 0x03030303u;
    word = (word | word >> 6) & 0x000f000fu;
    return (word | word >> 12) & 0xffu;
  }
  INLINE float top() const { return float((1 << max(bits, 1)) - 1) * 0.5f; }

  INLINE u32 step_bits() const { return u32(step) << 16; }
  INLINE void set_step_bits(u32 bits) { step = bits >> 16; }

  // The step is rounded up until its last `clear_bits` are zero.
  INLINE void pack(const Tile& tile, int size, int clear_bits = 16) {
    bits = size / 16;
    u32 peak = peak_of(tile.at, HELD);
    bool finite = peak < INFINITY_BITS;
    float exact = step_for(peak, at_least(top(), 1.0f));
    float mean = mean_of(tile_of([&](int i) { return fabsf(tile.at[i]); }));
    if (bits <= 1) exact = mean * COARSE_STEP_1;
    if (bits == 2) exact = at_most(mean * COARSE_STEP_2, exact);
    if (bits == 3) exact = at_most(mean * COARSE_STEP_3, exact);
    exact = at_least(exact, step_for(peak, top() + 1.0f));
    u32 last = (1u << clear_bits) - 1;
    float rounded_up = float_of(min(bits_of(exact) + last, INFINITY_BITS - 1) & ~last);
    step = (finite ? bits_of(zero_if_smallest(rounded_up)) : NAN_BITS) >> 16;
    step = bits ? step : 0;
    float inverse = 1.0f / rounded_up;
    EACH(run, 4) {
      u32 nibbles = 0;
      EACH(i, 4) {
        float level = at_least(tile.at[4 * run + i] * inverse + top(), 0.0f);
        u32 code = finite && bits ? rounded(at_most(level, top() * 2.0f)) : 0;
        nibbles |= spread(code & 0xff) << i;
      }
      plane[run] = transposed(nibbles);
    }
  }
  INLINE Tile values(float factor) const { return levels() * (from_bf16(step) * factor); }
  INLINE Tile levels() const {
    Tile tile;
    EACH(run, 4) {
      u32 nibbles = transposed(plane[run]);
      EACH(i, 4) tile.at[4 * run + i] = float(gathered(nibbles >> i)) - top();
    }
    return tile;
  }
  INLINE void store(Place place) const {
    if (lane() >= bits) return;
    if (lane() == 0) place.at<u16>(0) = step;
    EACH(i, 8) place.at<u16>(2 + 16 * lane() + 2 * i) = plane[i / 2] >> i % 2 * 16;
  }
  INLINE void load(Place place) {
    bits = place.size / 16;
    step = bits ? place.at<u16>(0) : 0;
    EACH(run, 4) plane[run] = 0;
    if (lane() >= bits) return;
    EACH(i, 8) plane[i / 2] |= u32(place.at<u16>(2 + 16 * lane() + 2 * i)) << i % 2 * 16;
  }
};

// Keeps only how large the tile is, which is what ranks agree on for Adaptive.
struct Level {
  static constexpr int BYTES = 1;
  static constexpr bool ROTATED = true, MARKS = false;
  u8 level;

  INLINE void pack(const Tile& tile, int) {
    u32 peak = peak_of(tile.at, HELD);
    level = peak ? min(max(peak >> LEVEL_SHIFT, LEVEL_OFFSET + 1) - LEVEL_OFFSET, TOP_LEVEL) : 0;
  }
  INLINE void store(Place place) const {
    if (lane() == 0) place.at<u8>(0) = level;
  }
};
