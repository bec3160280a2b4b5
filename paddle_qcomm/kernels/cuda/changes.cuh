// The lossless changes of weights. docs/formats.md has the format, and changes.py the CPU's kernels.
//
// A warp works on one tile, and each of its threads on one run of 64 weights. Sums over the warp
// tell a thread where its part of each section starts.

namespace changes {

constexpr int RUN = 64, WARP = 32, BYTE_ESCAPE = 14, WORD_ESCAPE = 15;
static_assert(RUN * WARP == CHANGES_TILE, "a thread takes one run");

INLINE int padded(int nbytes) { return (nbytes + 3) & ~3; }
INLINE int escape_bytes(u16 change) { return (u16(change + 8) > 16) + (u16(change + 128) > 255); }
INLINE u32 symbol_of(u16 change) { return u16(change + 1) > 2 ? 3 : (change & 1) + (change >> 15); }

// Of the threads before this one, and of all.
struct Sums {
  int before, total;
  INLINE Sums(int own) : before(0), total(own) {
    EACH(stage, 5) {
      int other = from_partner(total, 1 << stage);
      before += threadIdx.x >> stage & 1 ? other : 0;
      total += other;
    }
  }
};

// This warp's tile. Its size is 0 or less past the task's end.
struct Span {
  Task task;
  i64 number, tiles;
  int size, step, thread, raw;
  u16 *halves, *copy;

  INLINE Span(const Launch& launch) : task(task_of(launch)), thread(threadIdx.x % WARP) {
    number = (i64(blockIdx.x) - task.first_block) * (THREADS / WARP) + threadIdx.x / WARP;
    tiles = (task.width + CHANGES_TILE - 1) / CHANGES_TILE;
    size = int(min(i64(CHANGES_TILE), task.width - number * CHANGES_TILE));
    step = task.element == FP32 ? 2 : 1, raw = padded(2 * size);
    halves = reinterpret_cast<u16*>(task.address) + step * number * CHANGES_TILE;
    copy = reinterpret_cast<u16*>(task.residual) + number * CHANGES_TILE;
  }
  INLINE u16& upper(int at) const { return halves[step * at + step - 1]; }

  INLINE Run<u16> changes_in(int group) const {
    int first = thread * RUN + 4 * group;
    Run<u16> found;
    if (step == 1 && first + 4 <= size && (i64(halves) | i64(copy)) % 8 == 0) {
      found = *reinterpret_cast<const Run<u16>*>(halves + first);
      Run<u16> old = *reinterpret_cast<const Run<u16>*>(copy + first);
      EACH(i, 4) found.at[i] -= old.at[i];
    } else {
      EACH(i, 4) found.at[i] = first + i < size ? upper(first + i) - copy[first + i] : 0;
    }
    return found;
  }
};

// What one run adds to each section.
struct Counts {
  u32 mask = 0;
  int wide = 0, escaped = 0;
  INLINE Counts(const Span& span) {
    for (int group = 0; group < RUN / 4; group++) {
      Run<u16> found = span.changes_in(group);
      EACH(i, 4) {
        mask |= u32(found.at[i] != 0) << group;
        wide += symbol_of(found.at[i]) == 3, escaped += escape_bytes(found.at[i]);
      }
    }
  }
};

INLINE void checksum(const Launch& launch) {
  Span span(launch);
  if (span.size <= 0) return;
  u32 total = 0;
  _Pragma("unroll 8") for (int at = span.thread; at < span.size; at += WARP) {
    u32 mixed = (span.upper(at) + u32(span.number * CHANGES_TILE + at) * HASH_0) * HASH_1;
    mixed = (mixed ^ mixed >> 15) * HASH_2;
    total += mixed ^ mixed >> 15;
  }
  EACH(stage, 5) total += from_partner(total, 1 << stage);
  if (!span.thread) atomicAdd(reinterpret_cast<u32*>(span.task.out), total);
}

INLINE void measure(const Launch& launch) {
  Span span(launch);
  if (span.size <= 0) return;
  Counts own(span);
  Sums head(2 * (own.mask != 0) + __popc(own.mask)), wide(own.wide), escaped(own.escaped);
  int coded = padded(4 + head.total) + padded((wide.total + 1) / 2) + padded(escaped.total);
  if (span.thread) return;
  u32 nbytes = min(coded, span.raw) + (span.step - 1) * span.raw;
  reinterpret_cast<u32*>(span.task.out)[span.number] = nbytes;
  if (span.task.payload) atomicAdd(reinterpret_cast<u32*>(span.task.payload), 4 + nbytes);
}

INLINE void write_sections(const Span& span, u8* tile) {
  Counts own(span);
  u32 run_bits = __ballot_sync(WHOLE_WARP, own.mask != 0);
  Sums groups(__popc(own.mask)), wide(own.wide), escaped(own.escaped);
  int head = 4 + 2 * __popc(run_bits), codes = padded(head + groups.total), code = wide.before;
  u8* next_group = tile + head + groups.before;
  u8* escape = tile + codes + padded((wide.total + 1) / 2) + escaped.before;
  if (!span.thread) *reinterpret_cast<u32*>(tile) = run_bits;
  int earlier_runs = __popc(run_bits & ((1u << span.thread) - 1));
  if (own.mask) reinterpret_cast<u16*>(tile + 4)[earlier_runs] = own.mask;
  for (int group = 0; group < RUN / 4; group++) {
    if (!(own.mask >> group & 1)) continue;
    Run<u16> found = span.changes_in(group);
    u32 symbols = 0;
    EACH(i, 4) {
      short change = found.at[i];
      symbols |= symbol_of(change) << 2 * i;
      if (symbol_of(change) < 3) continue;
      int nbytes = escape_bytes(change);
      u32 nibble = nbytes ? BYTE_ESCAPE - 1 + nbytes : change + 8 - 3 * (change > 0);
      // Threads share the words of this section, which start as zeros.
      atomicOr(reinterpret_cast<u32*>(tile + codes) + code / 8, nibble << 4 * (code % 8));
      code++;
      if (nbytes) *escape++ = u8(change);
      if (nbytes == 2) *escape++ = u8(change >> 8);
    }
    *next_group++ = symbols;
  }
}

INLINE void encode(const Launch& launch) {
  Span span(launch);
  if (span.size <= 0) return;
  const i64* starts = span.task.layout;
  i64 start = starts[span.number] - starts[0], end = starts[span.number + 1] - starts[0];
  u8* tile = span.task.payload + 4 * span.tiles + start;
  int coded = int(end - start) - (span.step - 1) * span.raw;
  if (!span.thread) reinterpret_cast<u32*>(span.task.payload)[span.number] = u32(end);
  if (coded < span.raw) write_sections(span, tile);
  __syncwarp();  // Each thread now overwrites parts of the copy that the others have read.
  for (int at = span.thread; at < span.size; at += WARP) {
    u16 upper = span.copy[at] = span.upper(at);
    if (coded == span.raw) reinterpret_cast<u16*>(tile)[at] = upper;
    if (span.step == 2) reinterpret_cast<u16*>(tile + coded)[at] = span.halves[2 * at];
  }
}

INLINE void apply_sections(const Span& span, const u8* tile) {
  u32 run_bits = *reinterpret_cast<const u32*>(tile), mask = 0;
  int earlier_runs = __popc(run_bits & ((1u << span.thread) - 1));
  if (run_bits >> span.thread & 1) mask = reinterpret_cast<const u16*>(tile + 4)[earlier_runs];
  int head = 4 + 2 * __popc(run_bits), own_wide = 0, own_escaped = 0;
  Sums groups(__popc(mask));
  const u8 *next_group = tile + head + groups.before, *codes = tile + padded(head + groups.total);
  for (int at = 0; at < __popc(mask); at++) {
    own_wide += __popc(next_group[at] & next_group[at] >> 1 & 0x55);
  }
  Sums wide(own_wide);
  auto nibble = [&](int number) { return codes[number / 2] >> 4 * (number % 2) & 15; };
  for (int at = 0; at < own_wide; at++) {
    own_escaped += max(nibble(wide.before + at) - BYTE_ESCAPE + 1, 0);
  }
  const u8* escape = codes + padded((wide.total + 1) / 2) + Sums(own_escaped).before;
  int number = wide.before;
  for (int group = 0; group < RUN / 4; group++) {
    if (!(mask >> group & 1)) continue;
    u32 symbols = *next_group++;
    EACH(i, 4) {
      int symbol = symbols >> 2 * i & 3, change = (symbol & 1) - (symbol >> 1);
      if (symbol == 3) {
        int code = nibble(number++);
        change = code - 8 + 3 * (code > 6);
        if (code == BYTE_ESCAPE) change = (signed char)*escape++;
        if (code == WORD_ESCAPE) change = escape[0] | escape[1] << 8, escape += 2;
      }
      if (symbol) span.upper(span.thread * RUN + 4 * group + i) += change;
    }
  }
}

INLINE void decode(const Launch& launch) {
  Span span(launch);
  if (span.size <= 0) return;
  const u32* ends = reinterpret_cast<const u32*>(span.task.payload);
  u32 start = span.number ? ends[span.number - 1] : 0;
  const u8* tile = span.task.payload + 4 * span.tiles + start;
  int coded = int(ends[span.number] - start) - (span.step - 1) * span.raw;
  if (coded < span.raw) apply_sections(span, tile);
  if (coded < span.raw && span.step == 1) return;
  for (int at = span.thread; at < span.size; at += WARP) {
    if (coded == span.raw) span.upper(at) = reinterpret_cast<const u16*>(tile)[at];
    if (span.step == 2) span.halves[2 * at] = reinterpret_cast<const u16*>(tile + coded)[at];
  }
}

}  // namespace changes
