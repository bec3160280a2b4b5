// A tile of 128 values, held in the registers of 8 neighboring threads.
//
// Each thread has 16 values, in 4 runs of 4. A run is one vector load, and the 8 threads' runs
// together fill a cache line. The arithmetic follows the CPU kernels step by step, so that both
// give the same bits. Every thread of a warp must reach every shuffle.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define EACH(name, count) _Pragma("unroll") for (int name = 0; name < (count); name++)

constexpr int TILE = 128, LANES = 8, HELD = TILE / LANES;
constexpr u32 WHOLE_WARP = 0xffffffffu, INFINITY_BITS = 0x7f800000u, NAN_BITS = 0x7fc00000u;
constexpr float SMALLEST_STEP = 1.17549435e-38f;
// Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the low bits.
constexpr float ROUNDER = 12582912.0f;

struct Tile {
  float at[HELD];
};

#ifdef __CUDA_ARCH__
// NVRTC has no cuda_fp16.h without an include path.
INLINE u16 to_fp16(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

INLINE float from_fp16(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
#endif

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
// These order like the magnitudes, with inf and then NaN on top.
INLINE u32 magnitude_bits(float value) { return bits_of(value) & 0x7fffffffu; }
// Unlike fmaxf and fminf, these keep a NaN.
INLINE float at_least(float value, float floor) { return value < floor ? floor : value; }
INLINE float at_most(float value, float ceiling) { return ceiling < value ? ceiling : value; }
INLINE u32 rounded(float value) { return bits_of(value + ROUNDER); }

INLINE u16 to_bf16(float value) {
  u32 bits = bits_of(value);
  return magnitude_bits(value) > INFINITY_BITS ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE float from_bf16(u16 half) { return float_of(u32(half) << 16); }

INLINE int lane() { return threadIdx.x % LANES; }
// Where this thread's value number `held` lies in the tile.
INLINE int position(int held) { return held / 4 * 32 + lane() * 4 + held % 4; }

template <class T>
INLINE T from_partner(T value, int distance) {
  return __shfl_xor_sync(WHOLE_WARP, value, distance);
}

INLINE bool any_in_warp(bool flag) { return __ballot_sync(WHOLE_WARP, flag); }

INLINE bool any_in_tile(bool flag) {
  return __ballot_sync(WHOLE_WARP, flag) >> (threadIdx.x % 32 - lane()) & 0xffu;
}

// The bits of the largest magnitude among `count` of each thread's values.
INLINE u32 peak_of(const float* values, int count) {
  u32 peak = 0;
  EACH(i, count) peak = max(peak, magnitude_bits(values[i]));
  EACH(stage, 3) peak = max(peak, from_partner(peak, 1 << stage));
  return peak;
}

INLINE float mean_of(Tile tile) {
  EACH(i, HELD) tile.at[i] *= 1.0f / TILE;
  float sums[4];
  EACH(i, 4) {
    sums[i] = (tile.at[i] + tile.at[i + 8]) + (tile.at[i + 4] + tile.at[i + 12]);
    EACH(stage, 3) sums[i] += from_partner(sums[i], 4 >> stage);
  }
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// The step that maps the peak to `top`, or NaN if the peak is not finite.
INLINE float step_for(u32 peak, float top) {
  return peak < INFINITY_BITS ? at_least(float_of(peak) / top, SMALLEST_STEP) : float_of(NAN_BITS);
}

INLINE Tile operator+(Tile left, const Tile& right) {
  EACH(i, HELD) left.at[i] += right.at[i];
  return left;
}

INLINE Tile operator*(Tile tile, float factor) {
  EACH(i, HELD) tile.at[i] *= factor;
  return tile;
}

template <int distance>
INLINE void butterflies(Tile& tile) {
  EACH(i, HELD) if (!(i & distance)) {
    float low = tile.at[i], high = tile.at[i + distance];
    tile.at[i] = low + high;
    tile.at[i + distance] = low - high;
  }
}

INLINE void hadamard(Tile& tile) {
  butterflies<1>(tile);
  butterflies<2>(tile);
  EACH(stage, 3) {
    float sign = lane() >> stage & 1 ? -1.0f : 1.0f;
    EACH(i, HELD) tile.at[i] = fmaf(tile.at[i], sign, from_partner(tile.at[i], 1 << stage));
  }
  butterflies<4>(tile);
  butterflies<8>(tile);
}

INLINE float rudin_shapiro(int held, float size) {
  u32 index = position(held);
  return float_of(bits_of(size) | u32(__popc(index & index >> 1)) << 31);
}

INLINE Tile rotate(Tile tile) {
  // Dividing first keeps every partial sum within the range of the values.
  EACH(i, HELD) tile.at[i] *= rudin_shapiro(i, 1.0f / TILE);
  hadamard(tile);
  return tile;
}

INLINE Tile rotate_back(Tile tile) {
  hadamard(tile);
  // Adding 0 turns -0 into 0.
  EACH(i, HELD) tile.at[i] = fmaf(tile.at[i], rudin_shapiro(i, 1.0f), 0.0f);
  return tile;
}
