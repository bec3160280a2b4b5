// Shorter code for the usual tile of int8 and int4: whole, in fp32 or bf16, and without marks.
// Only the variants in source.py use it. It has not run on a GPU.
//
// Each function does all the work of its warp and returns true, or stores nothing and returns
// false. The general kernel then takes the warp, so both must give a thread the same tile.

namespace fast {

#if __CUDA_ARCH__ >= 800
INLINE u32 to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float larger_magnitude(float one, float other) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(one)), "f"(fabsf(other)));
  return larger;
}
#else
INLINE u32 to_bf16_pair(float low, float high) { return to_bf16(low) | u32(to_bf16(high)) << 16; }

INLINE float larger_magnitude(float one, float other) {
  return float_of(max(magnitude_bits(one), magnitude_bits(other)));
}
#endif

// rudin_shapiro, which counts adjacent set bits in the position. Only two pairs join a bit of the
// lane to one of `held`, which leaves each thread four signs to work out, and not sixteen.
INLINE float sign(int held, float size) {
  float factor = rudin_shapiro(0, size);
  if (held & 2) factor *= lane() & 1 ? -1.0f : 1.0f;
  if (held & 4) factor *= lane() & 4 ? -1.0f : 1.0f;
  return (held % 4 == 3) != (held / 4 == 3) ? -factor : factor;
}

// Int8 or Int4, with the four codes of a run moved at once.
template <class Format>
struct Packed : Format {
  static constexpr bool NIBBLES = Format::BITS == 4;

  INLINE Packed() {}
  INLINE Packed(const Tile& tile) {
    float largest = tile.at[0];
    EACH(i, HELD - 1) largest = larger_magnitude(largest, tile.at[i + 1]);
    u32 peak = peak_of(&largest, 1);
    float step = step_for(peak, NIBBLES ? 7.5f : 127.0f), inverse = 1.0f / step;
    this->header[0] = NIBBLES ? zero_if_smallest(step) : step;
    EACH(run, 4) {
      u32 codes[4];
      EACH(i, 4) codes[i] = rounded(tile.at[4 * run + i] * inverse + (NIBBLES ? 7.5f : -0.0f));
      u32 low = __byte_perm(codes[0], codes[1], 0x40), high = __byte_perm(codes[2], codes[3], 0x40);
      u32 bytes = __byte_perm(low, high, 0x5410) & Format::MASK * 0x01010101u;
      u32& word = this->words[Format::word_of(4 * run)];
      word = peak >= INFINITY_BITS ? 0 : NIBBLES && run >= 2 ? word | bytes << 4 : bytes;
    }
  }
  INLINE Tile values(float factor) const {
    // As the second byte of 2^15, a code counts in ones, and a half can be subtracted exactly.
    constexpr float BASE = 32768.0f;
    float step = this->header[0] * factor;
    return tile_of([&](int i) {
      u32 word = this->words[Format::word_of(i)];
      word = NIBBLES ? word >> i / 8 * 4 & 0x0f0f0f0fu : word ^ 0x80808080u;
      float raised = float_of(__byte_perm(word, bits_of(BASE), 0x7604 + 16 * (i % 4)));
      return (raised - (BASE + (NIBBLES ? 7.5f : 128.0f))) * step;
    });
  }
};

static_assert(TILE == 1 << 7);

// Work's tile for one of a block's slots, counted in 32 bits.
struct Slot {
  const Task& task;
  u32 number;
  u8* corner;
  bool is_whole;

  INLINE Slot(const Task& task, u32 slot) : task(task) {
    u32 rows = task.rows, per_row = (task.width + TILE - 1) >> 7, row = 0;
    u32 index = (blockIdx.x - u32(task.first_block)) * TILES_PER_BLOCK + slot, across = index;
    if (rows > 1) {
      bool is_transposed = task.row_step < task.column_step;
      u32 divisor = is_transposed ? rows : per_row, many = index / divisor, rest = index % divisor;
      row = is_transposed ? rest : many, across = is_transposed ? many : rest;
    }
    number = row * per_row + across;
    corner = task.address + row * task.row_step + across * (TILE * task.column_step);
    is_whole = (row < rows) & (across < u32(task.width >> 7));
  }
  template <class Format>
  INLINE Packed<Format> load(u8* payload) const {
    Packed<Format> packed;
    packed.load({payload + i64(number) * Format::BYTES});
    return packed;
  }
  template <class Format>
  INLINE Packed<Format> pack(const Tile& tile, u8* payload) const {
    Packed<Format> packed(tile);
    packed.store({payload + i64(number) * Format::BYTES});
    return packed;
  }
  INLINE Tile residual() const { return load<Residual>(task.residual).values(1.0f); }

  // As Work's, but with four sources' loads in flight at once, since each is only a few words.
  template <class Format>
  INLINE Tile weighted_sum(const Launch& launch, bool& needs_sum_alone) const {
    Tile total;
    auto add_four = [&](int done, int left, bool are_first) {
      Packed<Format> packed[4];
      EACH(i, 4) if (!i || i < left) packed[i] = load<Format>(task.payload + launch.offset(done + i));
      EACH(i, 4) {
        if (i && i >= left) break;
        needs_sum_alone |= packed[i].step_bits() >= HUGE_STEP_BITS;
        Tile term = packed[i].values(float(launch.factor));
        total = are_first && !i ? term : total + term;
      }
    };
    int sources = launch.sources;
    if (sources == 1) return add_four(0, 1, true), total;  // Spares the addresses.
    add_four(0, sources, true);
    _Pragma("unroll 1") for (int done = 4; done < sources; done += 4) {
      add_four(done, sources - done, false);
    }
    return total;
  }
};

// A slot whose values lie side by side in the tensor.
struct Contiguous : Slot {
  struct alignas(8) Pairs {
    u32 at[2];
  };

  INLINE Contiguous(const Task& task) : Slot(task, threadIdx.x / LANES) {}
  static INLINE bool any(bool flag) { return any_in_warp(flag); }
  INLINE bool fits() const { return is_whole & !(u32(i64(corner)) & (task.element == FP32 ? 15 : 7)); }
  template <class T>
  INLINE T& run(int number) const {
    return reinterpret_cast<T*>(corner)[lane() + number * LANES];
  }
  INLINE Tile read() const {
    if (task.element == FP32) {
      Run<float> runs[4];
      EACH(i, 4) runs[i] = run<Run<float>>(i);
      return tile_of([&](int i) { return runs[i / 4].at[i % 4]; });
    }
    Pairs runs[4];
    EACH(i, 4) runs[i] = run<Pairs>(i);
    return tile_of([&](int i) {
      u32 pair = runs[i / 4].at[i / 2 % 2];
      return float_of(i % 2 ? pair & 0xffff0000u : pair << 16);
    });
  }
  INLINE void write(const Tile& tile) const {
    const float* at = tile.at;
    if (task.element == FP32) {
      EACH(i, 4) run<Run<float>>(i) = {at[4 * i], at[4 * i + 1], at[4 * i + 2], at[4 * i + 3]};
    } else {
      auto pair = [&](int i) { return to_bf16_pair(at[i], at[i + 1]); };
      EACH(i, 4) run<Pairs>(i) = {pair(4 * i), pair(4 * i + 2)};
    }
  }
};

// The added column keeps a warp's accesses on different banks, both ways.
__shared__ float staged[TILES_PER_BLOCK][TILE + 1];

// A slot of an output head, where neighbors in memory belong to neighboring tiles. The block's
// values pass through `staged`, so that a warp reads or writes 32 neighbors at once, and not 4.
struct Transposed : Slot {
  INLINE Transposed(const Task& task) : Slot(task, threadIdx.x / LANES) {}
  static INLINE bool any(bool flag) { return __syncthreads_or(flag); }
  INLINE bool fits() const { return is_whole; }
  template <class T, class Function>
  INLINE void each_value(Function visit) const {
    u32 slot = threadIdx.x % TILES_PER_BLOCK, first = threadIdx.x / TILES_PER_BLOCK * HELD;
    u8* address = Slot(task, slot).corner + first * task.column_step;
    EACH(i, HELD) {
      visit(staged[slot][first + i], *reinterpret_cast<T*>(address));
      address += task.column_step;
    }
  }
  INLINE Tile read() const {
    if (task.element == FP32) each_value<float>([](float& kept, float value) { kept = value; });
    else each_value<u16>([](float& kept, u16 half) { kept = from_bf16(half); });
    __syncthreads();
    return tile_of([](int i) { return staged[threadIdx.x / LANES][position(i)]; });
  }
  INLINE void write(const Tile& tile) const {
    EACH(i, HELD) staged[threadIdx.x / LANES][position(i)] = tile.at[i];
    __syncthreads();
    if (task.element == FP32) each_value<float>([](float kept, float& value) { value = kept; });
    else each_value<u16>([](float kept, u16& half) { half = to_bf16_pair(kept, 0.0f); });
  }
};

INLINE const Task& task_of(const Launch& launch) {
  int found = 0, last = int(launch.count) - 1;
  EACH(halving, 6) {
    int next = min(found + (32 >> halving), last);
    if (u32(launch.tasks[next].first_block) <= blockIdx.x) found = next;
  }
  return launch.tasks[found];
}

INLINE bool is_contiguous(const Task& task) { return task.column_step == (task.element == FP32 ? 4 : 2); }

template <class Window>
INLINE bool is_unusual(const Window& window) {
  return Window::any(!window.fits() | (window.task.element == FP16));
}

template <class Format, bool FEEDBACK, class Window>
INLINE bool encode_in(const Window& window) {
  if (is_unusual(window)) return false;
  Packed<Residual> kept;
  if (FEEDBACK) kept = window.template load<Residual>(window.task.residual);
  Tile tile = window.read();
  bool has_zero = false;
  EACH(i, HELD) has_zero |= tile.at[i] == 0.0f;
  // Without feedback, a tile of nothing but zeros is like any other.
  if (any_in_warp(has_zero) && (FEEDBACK || any_in_warp(Zeros(tile, TILE).are_some))) return false;
  EACH(i, HELD) tile.at[i] *= sign(i, 1.0f / TILE);
  hadamard(tile);
  if (FEEDBACK) tile = tile + kept.values(1.0f);
  Packed<Format> packed = window.template pack<Format>(tile, window.task.payload);
  if (FEEDBACK) window.template pack<Residual>(tile + packed.values(-1.0f), window.task.residual);
  return true;
}

template <class Format, bool FEEDBACK>
INLINE bool encode(const Launch& launch) {
  const Task& task = fast::task_of(launch);
  if (is_contiguous(task)) return encode_in<Format, FEEDBACK>(Contiguous(task));
  return encode_in<Format, FEEDBACK>(Transposed(task));
}

template <class Format, bool FEEDBACK>
INLINE bool merge(const Launch& launch) {
  Slot slot(fast::task_of(launch), threadIdx.x / LANES);
  if (any_in_warp(!slot.is_whole)) return false;
  bool is_alone = false;
  Tile total = slot.weighted_sum<Format>(launch, is_alone);
  if (any_in_warp(is_alone)) return false;
  Packed<Format> packed = slot.pack<Format>(total, slot.task.out);
  if (!FEEDBACK) return true;
  Tile added = (total + packed.values(-1.0f)) * (1.0f / float(launch.factor));
  slot.pack<Residual>(added + slot.residual(), slot.task.residual);
  return true;
}

template <class Format, bool COLLECTS, class Window>
INLINE bool store_sum_in(const Window& window, const Launch& launch) {
  if (is_unusual(window)) return false;
  bool is_alone = false;
  Tile total = window.template weighted_sum<Format>(launch, is_alone);
  if (Window::any(is_alone)) return false;
  hadamard(total);
  EACH(i, HELD) total.at[i] = fmaf(total.at[i], sign(i, 1.0f), 0.0f);
  window.write(COLLECTS ? window.read() * float(launch.factor) + total : total);
  return true;
}

template <class Format, bool COLLECTS>
INLINE bool store_sum(const Launch& launch) {
  const Task& task = fast::task_of(launch);
  if (is_contiguous(task)) return store_sum_in<Format, COLLECTS>(Contiguous(task), launch);
  return store_sum_in<Format, COLLECTS>(Transposed(task), launch);
}

template <class Format, bool>
INLINE bool decode(const Launch& launch) {
  return fast::store_sum<Format, false>(launch);
}

template <class Format, bool>
INLINE bool collect(const Launch& launch) {
  return fast::store_sum<Format, true>(launch);
}

}  // namespace fast
