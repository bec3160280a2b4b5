// Lets a host compiler build our CUDA source. The threads of a warp run as fibers, which take
// turns at each shuffle. A warp runs alone until it ends or reaches the block's barrier. If threads
// reach different numbers of shuffles or barriers, the process aborts.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __shared__ static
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
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; i++) word |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}
inline unsigned short to_fp16(float value) { return bit_cast<unsigned short>(_Float16(value)); }
inline float from_fp16(unsigned short half) { return bit_cast<_Float16>(half); }

namespace warp {

constexpr int SIZE = 32, BLOCK = 256;
enum State { RUNNING, AT_BARRIER, FINISHED };
static jmp_buf scheduler, fibers[BLOCK];
static char stacks[BLOCK][1 << 16];
static unsigned offered[2][SIZE], shuffles[SIZE];
static State states[BLOCK];
static bool barrier_votes, barrier_result;
static void (*kernel)(const void*);
static const void* argument;

// By setjmp, since swapcontext makes a system call each time.
inline void switch_to(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void yield() { switch_to(fibers[threadIdx.x], scheduler); }

inline void fiber() {
  while (true) {
    yield();
    kernel(argument);
    states[threadIdx.x] = FINISHED;
  }
}

inline bool start_fibers() {
  for (threadIdx.x = 0; threadIdx.x < BLOCK; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

inline void expect_one_state(unsigned first, unsigned count, const char* problem) {
  if (std::count(states + first, states + first + count, states[first]) == count) return;
  fprintf(stderr, "some threads of a %s\n", problem);
  abort();
}

inline void run_block() {
  static bool started = start_fibers();
  do {
    std::fill(states, states + BLOCK, RUNNING);
    for (unsigned first = 0; first < BLOCK; first += SIZE) {
      while (states[first] == RUNNING) {
        for (threadIdx.x = first; threadIdx.x < first + SIZE; threadIdx.x++) {
          switch_to(scheduler, fibers[threadIdx.x]);
        }
        expect_one_state(first, SIZE, "warp missed a shuffle");
      }
    }
    expect_one_state(0, BLOCK, "block missed a barrier");
    barrier_result = barrier_votes, barrier_votes = false;
  } while (states[0] == AT_BARRIER);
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

inline int __syncthreads_or(bool flag) {
  warp::barrier_votes |= flag;
  warp::states[threadIdx.x] = warp::AT_BARRIER;
  warp::yield();
  return warp::barrier_result;
}

inline void __syncthreads() { __syncthreads_or(false); }
inline void __syncwarp() { warp::yield(); }
inline void atomicAdd(unsigned* target, unsigned value) { *target += value; }
inline void atomicOr(unsigned* target, unsigned bits) { *target |= bits; }

// Counts the threads that a fast path left to the general kernel. builds.py puts in the call.
extern "C" { long long threads_past_fast_paths; }
inline bool counted(bool is_done) { return threads_past_fast_paths += !is_done, is_done; }
