// Lets a host compiler build our CUDA source. The threads of a warp run as fibers, which take
// turns at each shuffle. A warp whose threads reach different numbers of shuffles aborts.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
using std::max;
using std::min;

static struct { unsigned x; } threadIdx, blockIdx;

template <class To, class From>
To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

inline unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned short to_fp16(float value) { return bit_cast<unsigned short>(_Float16(value)); }
inline float from_fp16(unsigned short half) { return bit_cast<_Float16>(half); }

namespace warp {

constexpr int SIZE = 32;
static jmp_buf scheduler, fibers[SIZE];
static char stacks[SIZE][1 << 16];
static unsigned offered[2][SIZE], shuffles[SIZE];
static bool finished[SIZE];
static void (*kernel)(const void*);
static const void* argument;

// By setjmp, since swapcontext makes a system call each time.
inline void switch_to(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void yield() { switch_to(fibers[threadIdx.x % SIZE], scheduler); }

inline void fiber() {
  while (true) {
    yield();
    kernel(argument);
    finished[threadIdx.x % SIZE] = true;
  }
}

inline bool start_fibers() {
  for (threadIdx.x = 0; threadIdx.x < SIZE; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

inline void run(unsigned first_thread) {
  static bool started = start_fibers();
  std::fill(finished, finished + SIZE, false);
  while (!finished[0]) {
    for (threadIdx.x = first_thread; threadIdx.x < first_thread + SIZE; threadIdx.x++) {
      switch_to(scheduler, fibers[threadIdx.x % SIZE]);
    }
    if (std::count(finished, finished + SIZE, true) % SIZE) {
      fputs("some threads of a warp missed a shuffle\n", stderr);
      abort();
    }
  }
}

}  // namespace warp

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  int lane = threadIdx.x % warp::SIZE;
  // Two rows, since a lane offers its next value before later lanes have read this one.
  unsigned* row = warp::offered[warp::shuffles[lane]++ % 2];
  row[lane] = bit_cast<unsigned>(value);
  warp::yield();
  return bit_cast<T>(row[lane ^ distance]);
}

inline unsigned __ballot_sync(unsigned, bool flag) {
  int lane = threadIdx.x % warp::SIZE;
  unsigned *row = warp::offered[warp::shuffles[lane]++ % 2], votes = 0;
  row[lane] = flag;
  warp::yield();
  for (int voter = 0; voter < warp::SIZE; voter++) votes |= row[voter] << voter;
  return votes;
}

inline void __syncwarp() { warp::yield(); }
inline void atomicAdd(unsigned* target, unsigned value) { *target += value; }
inline void atomicOr(unsigned* target, unsigned bits) { *target |= bits; }
