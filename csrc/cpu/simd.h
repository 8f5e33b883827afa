// The vector type that every CPU kernel is written over, and all that differs between instruction
// sets. Arithmetic, comparisons and `?:` come from the compiler's vector extension.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(FASTMB_AVX512) || defined(FASTMB_AVX2)
// GCC 12 reports the deliberately undefined operands of its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define FASTMB_INLINE inline __attribute__((always_inline))
#define FASTMB_LAMBDA __attribute__((always_inline))
#define FASTMB_UNROLL _Pragma("GCC unroll 16")

namespace fastmb {

#if defined(FASTMB_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(FASTMB_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(4 * kLanes)));  // sums wrap around

template <class V = Vec, class T>
FASTMB_INLINE V load(const T* src) {
  V v;
  std::memcpy(&v, src, sizeof v);
  return v;
}

// Stores go through a typed pointer: memcpy may alias anything, which would force the compiler to
// reload every pointer and size after each one.
FASTMB_INLINE void store(float* dst, Vec v) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(dst) = v;
}

FASTMB_INLINE void store(int32_t* dst, IntVec v) {
  typedef int32_t Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(dst) = v;
}

FASTMB_INLINE Vec splat(float x) { return x - Vec{}; }

// A float is a vector of one lane.
FASTMB_INLINE void store(float* dst, float x) { *dst = x; }
FASTMB_INLINE float mul_add(float a, float b, float c) { return a * b + c; }

// Each instruction set supplies:
//   mul_add(a, b, c)          a b + c
//   max(a, b), min(a, b)      b where either is NaN
//   compare_gt_mask(a, b)     bit i set where a[i] > b[i]
//   mask_to_indices(bits)     the positions of the set bits, packed into the first lanes
//   multiply_add_bytes(a, b)  a[2i] b[2i] + a[2i + 1] b[2i + 1] over bytes, a unsigned and b
//                             signed; only if kHasByteProducts
#if defined(FASTMB_AVX512)

FASTMB_INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FASTMB_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FASTMB_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
FASTMB_INLINE unsigned compare_gt_mask(Vec a, Vec b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}
FASTMB_INLINE IntVec mask_to_indices(unsigned bits) {
  const IntVec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return IntVec(_mm512_maskz_compress_epi32(bits, __m512i(lanes)));
}
constexpr bool kHasByteProducts = true;
FASTMB_INLINE ShortVec multiply_add_bytes(IntVec a, IntVec b) {
  return ShortVec(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

#else

#if defined(FASTMB_AVX2)
FASTMB_INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FASTMB_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FASTMB_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
FASTMB_INLINE unsigned to_bitmask(IntVec comparison) { return _mm256_movemask_ps(Vec(comparison)); }
constexpr bool kHasByteProducts = true;
FASTMB_INLINE ShortVec multiply_add_bytes(IntVec a, IntVec b) {
  return ShortVec(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
#else
constexpr bool kHasByteProducts = false;
inline ShortVec multiply_add_bytes(IntVec, IntVec) { __builtin_trap(); }
FASTMB_INLINE Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
FASTMB_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FASTMB_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
FASTMB_INLINE unsigned to_bitmask(IntVec comparison) {
#if defined(__SSE2__)
  return _mm_movemask_ps(Vec(comparison));
#else
  return (comparison[0] & 1) | (comparison[1] & 2) | (comparison[2] & 4) | (comparison[3] & 8);
#endif
}
#endif

FASTMB_INLINE unsigned compare_gt_mask(Vec a, Vec b) { return to_bitmask(a > b); }

struct LaneTable {
  alignas(64) int32_t lanes[1 << kLanes][kLanes] = {};
  constexpr LaneTable() {
    for (int bits = 0; bits < 1 << kLanes; ++bits)
      for (int lane = 0, n = 0; lane < kLanes; ++lane)
        if (bits >> lane & 1) lanes[bits][n++] = lane;
  }
};
inline constexpr LaneTable kLaneTable;

FASTMB_INLINE IntVec mask_to_indices(unsigned bits) { return load<IntVec>(kLaneTable.lanes[bits]); }

#endif

FASTMB_INLINE Vec abs(Vec x) { return Vec(IntVec(x) & 0x7fffffff); }

// -1 in the lanes that hold NaN or infinity.
FASTMB_INLINE IntVec find_non_finite(Vec x) { return ~(abs(x) < kInfinity); }

FASTMB_INLINE unsigned get_sign_mask(IntVec x) {
  return compare_gt_mask(Vec{}, __builtin_convertvector(x, Vec));
}

FASTMB_INLINE Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// Stops the compiler from regrouping integer sums, which spills the accumulators.
FASTMB_INLINE void keep_in_register([[maybe_unused]] ShortVec& v) {
#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(FASTMB_AVX512))
  asm("" : "+v"(v));
#endif
}

FASTMB_INLINE void accumulate_product(float* dst, Vec a, Vec b) {
  store(dst, mul_add(a, b, load(dst)));
}

// Lane i of the result is lane Selector::lane(i) of a followed by b.
template <class Selector, int... I>
FASTMB_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Selector::lane(I)...);
#else
  return __builtin_shuffle(a, b, IntVec{Selector::lane(I)...});
#endif
}

// Interleaves the even (or odd) groups of GroupSize lanes of a and b.
template <int GroupSize, int Odd>
struct Interleave {
  static constexpr int lane(int i) {
    return (i & ~GroupSize) + Odd * GroupSize + (i & GroupSize ? kLanes : 0);
  }
};

template <int GroupSize, class Combine>
FASTMB_INLINE Vec fold(Vec a, Vec b, Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  return combine(shuffle<Interleave<GroupSize, 0>>(a, b, lanes),
                 shuffle<Interleave<GroupSize, 1>>(a, b, lanes));
}

struct Add {
  FASTMB_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};
struct Max {
  FASTMB_INLINE Vec operator()(Vec a, Vec b) const { return max(a, b); }
};

// Lane i of the result combines all lanes of vector(i), in an order that is the same for every i.
// That takes about three instructions a vector, where reducing each alone takes 2 log2(kLanes).
template <class Combine = Add, int Count = kLanes, class Vector>
FASTMB_INLINE Vec reduce_transposed(Vector vector, int first = 0) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    const Vec low = reduce_transposed<Combine, Count / 2>(vector, first);
    const Vec high = reduce_transposed<Combine, Count / 2>(vector, first + Count / 2);
    return fold<Count / 2>(low, high, Combine{});
  }
}

// e^x - 1 for x >= 0, to about one ulp, near 0 too: with x = n ln 2 + r it is
// 2^n (e^r - 1) + (2^n - 1), and e^r - 1 is a Taylor series on |r| <= ln(2) / 2.
FASTMB_INLINE Vec expm1(Vec x) {
  x = min(x, splat(89.f));  // overflows to infinity from here on
  const IntVec n = __builtin_convertvector(mul_add(x, splat(1.44269504f), splat(.5f)), IntVec);
  const Vec exponent = __builtin_convertvector(n, Vec);
  const Vec r = mul_add(exponent, splat(2.12194440e-4f), mul_add(exponent, splat(-.693359375f), x));
  Vec series = splat(1.f / 5040);
  const float coefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f};
  for (float c : coefficients) series = mul_add(series, r, splat(c));
  const Vec half_power = Vec((n + 126) << 23);  // 2^(n - 1), since 2^128 overflows float
  return 2.f * mul_add(half_power, mul_add(series * r, r, r), half_power - .5f);
}

// 2^x for x <= 0, to about two ulp; exactly 1 at 0, and 0 from -126.5 down. NaN stays NaN. With
// x = n + r it is 2^n times a minimax polynomial on |r| <= 1 / 2.
FASTMB_INLINE Vec exp2(Vec x) {
  constexpr float rounding_bias = 0x1.8p23f + 127;  // leaves n + 127 in the low bits of the sum
  x = max(splat(-127.f), x);
  const Vec biased = x + rounding_bias, r = x - (biased - rounding_bias);
  Vec series = splat(1.32647274e-3f);
  const float coefficients[] = {9.67151297e-3f, 5.55073375e-2f, 2.40222421e-1f, 6.93146978e-1f, 1};
  for (float c : coefficients) series = mul_add(series, r, splat(c));
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  return series * Vec(Bits(biased) << 23);
}

// Within its scope, this thread rounds subnormal results to 0: on many x86 processors each costs a
// microcode assist.
#if defined(__SSE2__)
class FlushToZeroScope {
 public:
  FlushToZeroScope() { __builtin_ia32_ldmxcsr(saved_mxcsr_ | 0x8000); }
  ~FlushToZeroScope() { __builtin_ia32_ldmxcsr(saved_mxcsr_); }

 private:
  const unsigned saved_mxcsr_ = __builtin_ia32_stmxcsr();
};
#else
struct [[maybe_unused]] FlushToZeroScope {};
#endif

}  // namespace fastmb
