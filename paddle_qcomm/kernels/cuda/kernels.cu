// Encode, merge, decode and collect, each one pass over memory, for many pieces of tensors at once.
// source.py puts the constants and the two headers before this file, and the entry points after.

constexpr int TILES_PER_BLOCK = THREADS / LANES;
enum Element { FP32, FP16, BF16 };

// The fields of kernels/tasks.py, then the first block that works on the task.
struct Task {
  u8* address;
  i64 element, rows, width, row_step, column_step;
  u8* payload;
  const i64* layout;
  u8 *residual, *out;
  i64 first_block;
};

// Passed by value, so that a launch copies nothing else to the device.
struct Launch {
  i64 count, sources, stride;
  double weight;
  Task tasks[TASKS_PER_LAUNCH];
};
static_assert(sizeof(Launch) <= 4096, "a kernel's arguments may take 4 KiB");

template <class T>
struct alignas(4 * sizeof(T)) Run {
  T at[4];
};

// The tile that this thread works on. A spare thread repeats the last one, and stores nothing.
struct Work {
  Task task;
  i64 row, left, number;
  bool is_spare;

  INLINE Work(const Launch& launch) {
    int found = 0;
    for (int step = 32; step; step /= 2) {
      int next = found + step;
      if (next < launch.count && launch.tasks[next].first_block <= i64(blockIdx.x)) found = next;
    }
    task = launch.tasks[found];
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
  INLINE void write(const Tile& tile) const {
    if (is_spare) return;
    if (task.element == FP32) return write_as<float>(tile, [](float value) { return value; });
    if (task.element == FP16) return write_as<u16>(tile, [](float one) { return to_fp16(one); });
    write_as<u16>(tile, [](float value) { return to_bf16(value); });
  }

  template <class Format>
  INLINE Tile unpack(u8* payload, float weight) const {
    Format packed;
    packed.load(place<Format>(payload));
    return packed.values(weight);
  }
  template <class Format>
  INLINE Format pack(const Tile& tile, u8* payload) const {
    Place target = place<Format>(payload);
    Format packed;
    packed.pack(tile, target.size);
    if (!is_spare) packed.store(target);
    return packed;
  }
  template <class Format>
  INLINE Tile weighted_sum(const Launch& launch) const {
    Tile total = unpack<Format>(task.payload, float(launch.weight));
    for (i64 source = 1; source < launch.sources; source++) {
      total = total + unpack<Format>(task.payload + source * launch.stride, float(launch.weight));
    }
    return total;
  }
};

// Error feedback is kept as rotated int8, whatever the format.
template <class Format>
INLINE Tile as_residual(const Tile& tile) {
  return Format::ROTATED ? tile : rotate(tile);
}

template <class Format, bool FEEDBACK>
INLINE void encode(const Launch& launch) {
  Work work(launch);
  Tile tile = Format::ROTATED ? rotate(work.read()) : work.read();
  if (FEEDBACK) {
    Tile kept = work.unpack<Int8>(work.task.residual, 1.0f);
    tile = tile + (Format::ROTATED ? kept : rotate_back(kept));
  }
  Format packed = work.pack<Format>(tile, work.task.payload);
  if constexpr (FEEDBACK && Format::BYTES != Level::BYTES) {
    work.pack<Int8>(as_residual<Format>(tile + packed.values(-1.0f)), work.task.residual);
  }
}

template <class Format, bool FEEDBACK>
INLINE void merge(const Launch& launch) {
  Work work(launch);
  Tile total = work.weighted_sum<Format>(launch);
  Format packed = work.pack<Format>(total, work.task.out);
  if (FEEDBACK) {
    // It will be weighted again, as a part of this rank's next gradient.
    Tile lost = (total + packed.values(-1.0f)) * (1.0f / float(launch.weight));
    Tile kept = work.unpack<Int8>(work.task.residual, 1.0f);
    work.pack<Int8>(as_residual<Format>(lost) + kept, work.task.residual);
  }
}

template <class Format, bool>
INLINE void decode(const Launch& launch) {
  Work work(launch);
  Tile total = work.weighted_sum<Format>(launch);
  work.write(Format::ROTATED ? rotate_back(total) : total);
}

template <class Format, bool>
INLINE void collect(const Launch& launch) {
  Work work(launch);
  Tile own = work.read() * float(launch.weight), total = work.weighted_sum<Format>(launch);
  work.write(own + (Format::ROTATED ? rotate_back(total) : total));
}
