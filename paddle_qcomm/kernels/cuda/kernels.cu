// Encode, merge, decode and collect, each one pass over memory, for many pieces of tensors at once.
// source.py puts the constants and the headers before this file, and the entry points after.

constexpr int TILES_PER_BLOCK = THREADS / LANES;
enum Element { FP32, FP16, BF16 };

// The fields of kernels/tasks.py, then the first block that works on the task.
struct Task {
  u8* address;
  i64 element, rows, width, row_step, column_step;
  u8* payload;
  const i64* layout;
  u8 *residual, *out;
  i64 guard, first_block;
};

// Passed by value, so that a launch copies nothing else to the device.
struct Launch {
  i64 count, sources, stride;
  double factor, ceiling;
  int gap_at, gap;
  int* alarms;
  double guard_factor;
  Task tasks[TASKS_PER_LAUNCH];

  INLINE i64 offset(i64 source) const { return source * stride + (source >= gap_at ? gap : 0); }
};
static_assert(sizeof(Launch) <= 4096, "a kernel's arguments may take 4 KiB");

template <class T>
struct alignas(4 * sizeof(T)) Run {
  T at[4];
};

INLINE Task task_of(const Launch& launch) {
  int found = 0;
  for (int step = 32; step; step /= 2) {
    int next = found + step;
    if (next < launch.count && launch.tasks[next].first_block <= i64(blockIdx.x)) found = next;
  }
  return launch.tasks[found];
}

// The tile that this thread works on. A spare thread repeats the last one, and stores nothing.
struct Work {
  Task task;
  i64 row, left, number;
  bool is_spare;

  INLINE Work(const Launch& launch) : task(task_of(launch)) {
    i64 per_row = (task.width + TILE - 1) / TILE, tiles = task.rows * per_row;
    i64 index = (i64(blockIdx.x) - task.first_block) * TILES_PER_BLOCK + threadIdx.x / LANES;
    is_spare = index >= tiles;
    index = is_spare ? tiles - 1 : index;
    if (task.rows == 1) {
      row = 0, left = index * TILE;
    } else if (task.row_step < task.column_step) {  // Transposed: neighbors share cache lines.
      row = index % task.rows, left = index / task.rows * TILE;
    } else {
      row = index / per_row, left = index % per_row * TILE;
    }
    number = row * per_row + left / TILE;
  }

  template <class Format>
  INLINE Place place(u8* payload) const {
    if (Format::BYTES) return {payload + number * Format::BYTES, Format::BYTES};
    const i64* starts = task.layout;
    return {payload + (starts[number] - starts[0]), int(starts[number + 1] - starts[number])};
  }

  template <class T>
  INLINE T* value(int held) const {
    i64 column = left + position(held);
    return reinterpret_cast<T*>(task.address + row * task.row_step + column * task.column_step);
  }
  template <class T>
  INLINE bool has_whole_runs() const {
    bool is_aligned = i64(task.address + row * task.row_step) % i64(sizeof(Run<T>)) == 0;
    return is_aligned && task.column_step == i64(sizeof(T)) && left + TILE <= task.width;
  }

  template <class T, class Convert>
  INLINE Tile read_as(Convert convert) const {
    Run<T> runs[4];
    if (has_whole_runs<T>()) {
      const Run<T>* first = reinterpret_cast<const Run<T>*>(value<T>(0));
      EACH(run, 4) runs[run] = first[run * LANES];
    } else {
      EACH(i, HELD) runs[i / 4].at[i % 4] = left + position(i) < task.width ? *value<T>(i) : T(0);
    }
    return tile_of([&](int i) { return convert(runs[i / 4].at[i % 4]); });
  }
  template <class T, class Convert>
  INLINE void write_as(const Tile& tile, Convert convert) const {
    Run<T> runs[4];
    EACH(i, HELD) runs[i / 4].at[i % 4] = convert(tile.at[i]);
    if (has_whole_runs<T>()) {
      Run<T>* first = reinterpret_cast<Run<T>*>(value<T>(0));
      EACH(run, 4) first[run * LANES] = runs[run];
    } else {
      EACH(i, HELD) if (left + position(i) < task.width) *value<T>(i) = runs[i / 4].at[i % 4];
    }
  }

  INLINE Tile read() const {
    if (task.element == FP32) return read_as<float>([](float value) { return value; });
    if (task.element == FP16) return read_as<u16>([](u16 half) { return from_fp16(half); });
    return read_as<u16>([](u16 half) { return from_bf16(half); });
  }
  INLINE void write(const Tile& tile, float ceiling) const {
    if (is_spare) return;
    if (task.element == FP32) return write_as<float>(tile, [](float value) { return value; });
    if (task.element == FP16) {
      return write_as<u16>(tile, [&](float value) {
        float clamped = at_least(at_most(value, FP16_LARGEST), -FP16_LARGEST);
        return to_fp16(fabsf(value) < ceiling ? clamped : value);
      });
    }
    write_as<u16>(tile, [](float value) { return to_bf16(value); });
  }

  template <class Format>
  INLINE Format load(u8* payload) const {
    Format packed;
    packed.load(place<Format>(payload));
    return packed;
  }
  template <class Format>
  INLINE Format pack(const Tile& tile, u8* payload, bool stores) const {
    Place target = place<Format>(payload);
    Format packed;
    packed.pack(tile, target.size);
    if (stores && !is_spare) packed.store(target);
    return packed;
  }
  // Stores only a tile that has some zeros.
  template <class Format>
  INLINE Format pack(const Tile& tile, const Zeros& zeros, u8* payload) const {
    Place target = place<Format>(payload);
    Format packed = pack_with_zeros<Format>(tile, zeros, target.size);
    if (zeros.are_some && !is_spare) packed.store(target);
    return packed;
  }
  INLINE Tile residual() const { return load<Residual>(task.residual).values(1.0f); }

  // Not rotated back. It is of no use if a source is marked or huge, which sets `needs_sum_alone`.
  template <class Format>
  INLINE Tile weighted_sum(const Launch& launch, bool& needs_sum_alone) const {
    auto term = [&](i64 source) {
      Format packed = load<Format>(task.payload + launch.offset(source));
      if constexpr (Format::MARKS) needs_sum_alone |= packed.step_bits() >= HUGE_STEP_BITS;
      return packed.values(float(launch.factor));
    };
    Tile total = term(0);
    for (i64 source = 1; source < launch.sources; source++) total = total + term(source);
    return total;
  }
  template <class Format>
  INLINE Tile sum_alone(const Launch& launch) const {
    Tile total = tile_of([](int) { return -0.0f; });
    _Pragma("unroll 1") for (i64 source = 0; source < launch.sources; source++) {
      Format packed = load<Format>(task.payload + launch.offset(source));
      total = total + values_alone(packed, float(launch.factor));
    }
    return total;
  }
};

// Error feedback is kept rotated, whatever the format.
template <class Format>
INLINE Tile as_residual(const Tile& tile) {
  return Format::ROTATED ? tile : rotate(tile);
}

// A warp has four tiles, and shuffles as one. So if any of them has zeros, the warp takes both
// paths, and each tile stores the result of its own.
template <class Format, bool FEEDBACK>
INLINE void encode(const Launch& launch) {
  constexpr bool UPDATES = FEEDBACK && Format::BYTES != Level::BYTES;
  Work work(launch);
  Tile tile = work.read();
  Zeros zeros(tile, work.task.width - work.left);
  bool has_zeros = (FEEDBACK || Format::MARKS) && zeros.are_some;
  if (Format::ROTATED) tile = rotate(tile);
  if (FEEDBACK) {
    // A tile of zeros keeps its residual for when it has a gradient again.
    Tile kept = Format::ROTATED ? work.residual() : rotate_back(work.residual());
    tile = either(zeros.are_all, tile, tile + kept);
  }
  Format packed = work.pack<Format>(tile, work.task.payload, !has_zeros);
  if constexpr (UPDATES) {
    Tile lost = as_residual<Format>(tile + packed.values(-1.0f));
    work.pack<Residual>(lost, work.task.residual, !has_zeros && !zeros.are_all);
  }
  if (!(FEEDBACK || Format::MARKS) || !any_in_warp(has_zeros)) return;
  tile = work.read();
  if (FEEDBACK) {
    Tile kept = rotate_back(work.residual());
    EACH(i, HELD) tile.at[i] = zeros.has(i) ? tile.at[i] : tile.at[i] + kept.at[i];
  }
  packed = work.pack<Format>(tile, zeros, work.task.payload);
  if constexpr (UPDATES) {
    Tile lost = rotate(tile + values_alone(packed, 1.0f) * -1.0f);
    work.pack<Residual>(lost, work.task.residual, has_zeros);
  }
}

template <class Format, bool FEEDBACK>
INLINE void merge(const Launch& launch) {
  Work work(launch);
  // What is lost will take the factor again, as a part of this rank's next gradient.
  auto keep = [&](const Tile& lost, bool stores) {
    Tile added = as_residual<Format>(lost * (1.0f / float(launch.factor)));
    work.pack<Residual>(added + work.residual(), work.task.residual, stores);
  };
  auto pack = [&](const Tile& total, bool stores) {
    Format packed = work.pack<Format>(total, work.task.out, stores);
    if (FEEDBACK) keep(total + packed.values(-1.0f), stores);
  };
  bool is_alone = false;
  Tile total = work.weighted_sum<Format>(launch, is_alone);
  pack(total, !is_alone);
  if (!Format::MARKS || !any_in_warp(is_alone)) return;
  total = work.sum_alone<Format>(launch);
  Zeros zeros(total, TILE);
  zeros.are_some = zeros.are_some && is_alone;
  Format marked = work.pack<Format>(total, zeros, work.task.out);
  if (FEEDBACK) keep(rotate(total + values_alone(marked, 1.0f) * -1.0f), zeros.are_some);
  pack(rotate(total), is_alone && !zeros.are_some);
}

// After encode or merge: marks the tiles whose step has outgrown the task's limit.
template <class Format, bool MERGED>
INLINE void guard(const Launch& launch) {
  if (!launch.alarms) return;
  __syncthreads();  // Another thread may have stored the step.
  Work work(launch);
  if (!work.task.guard || work.is_spare || lane()) return;
  u32* header = reinterpret_cast<u32*>((MERGED ? work.task.out : work.task.payload) + work.number * Format::BYTES);
  u32 bits = *header, step = bits & 0x7fffffffu;
  float limit = at_least(float_of(u32(work.task.guard)) * float(launch.guard_factor), 0x1p-126f);
  if (step <= bits_of(limit) || step >= 0x7f800000u) return;
  u32 code = bits >> 31 ? bits & 15u : 0u;
  *header = (step & ~15u) | 0x80000000u | (code > GUARD_CODE ? code : GUARD_CODE);
  launch.alarms[work.task.guard >> 32] = 1;
}

template <class Format, bool COLLECTS>
INLINE void store_sum(const Launch& launch) {
  Work work(launch);
  auto store = [&](const Tile& total) {
    work.write(COLLECTS ? work.read() * float(launch.factor) + total : total, float(launch.ceiling));
  };
  bool is_alone = false;
  Tile total = work.weighted_sum<Format>(launch, is_alone);
  if (Format::ROTATED) total = rotate_back(total);
  if (!is_alone) store(total);
  if (!Format::MARKS || !any_in_warp(is_alone)) return;
  total = work.sum_alone<Format>(launch);
  if (is_alone) store(total);
}

template <class Format, bool>
INLINE void decode(const Launch& launch) {
  store_sum<Format, false>(launch);
}

template <class Format, bool>
INLINE void collect(const Launch& launch) {
  store_sum<Format, true>(launch);
}
