// Vectors as wide as the instruction set that this build targets, and the two float types of weights.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// TILE_ROWS rows of two accumulators each must fit the register file, with room for the operands.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif

// Scratch matrices are stored in chunks of 16 columns, so that a kernel reaches all its rows from one pointer.
constexpr int CHUNK = 16;

using bf16 = uint16_t;
using Floats = float __attribute__((vector_size(LANES * 4)));
using Ints = int32_t __attribute__((vector_size(LANES * 4)));
using Words = uint32_t __attribute__((vector_size(LANES * 4)));
using Halves = uint16_t __attribute__((vector_size(LANES * 2)));

template <class Vector>
INLINE Vector load_as(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats load(const float* from) { return load_as<Floats>(from); }
INLINE void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

INLINE Floats load(const bf16* from) {
#if defined(__AVX512F__)  // GCC splits the portable form in two
  return (Floats)((Words)_mm512_cvtepu16_epi32(load_as<__m256i>(from)) << 16);
#elif defined(__AVX2__)
  return (Floats)((Words)_mm256_cvtepu16_epi32(load_as<__m128i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(load_as<Halves>(from), Words) << 16);
#endif
}

INLINE void store(bf16* to, Floats value) {
  Words bits = (Words)value;
  Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  Halves halves = __builtin_convertvector(value == value ? nearest_even : Words{} + 0x7fc0, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// Matrices that are multiplied hold their depth in pairs of `2 * width` elements. A bf16 pair shares a 32-bit word,
// so that one shift or one mask widens it; a float pair is two rows.
template <class T>
constexpr int pair_offset(int width, int column, int odd) {
  return std::is_same_v<T, bf16> ? 2 * column + odd : odd * width + column;
}

template <int Odd, class T>
INLINE Floats load_pair(const T* pair, int width, int column) {
  if constexpr (std::is_same_v<T, bf16>) {
    Words both = load_as<Words>(pair + 2 * column);
    return (Floats)(Odd ? both & 0xffff0000 : both << 16);
  } else {
    return load(pair + Odd * width + column);
  }
}

template <class Vector>
INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// Each lane gets the value of the one whose number differs in the bit `step`.
template <class Vector>
INLINE Vector exchanged(Vector value, int step) {
  Vector others;
  UNROLL for (int lane = 0; lane < LANES; lane++) others[lane] = value[lane ^ step];
  return others;
}

// A butterfly over the lanes; every lane ends with the result.
template <class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
  UNROLL for (int step = LANES / 2; step; step /= 2) value = combine(value, exchanged(value, step));
  return +value[0];
}

template <class Vector>
INLINE auto sum(Vector value) {
  return reduce(value, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
INLINE auto maximum(Vector value) {
  return reduce(value, [](Vector a, Vector b) { return larger(a, b); });
}

// Of a comparison's result.
INLINE bool any(Ints flags) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)flags);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)flags);
#else
  return sum(flags);
#endif
}

constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
constexpr float UNDERFLOW = -87, LOG2_E = 1.44269504f;

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and a Taylor series for e^r. Exactly 0 below UNDERFLOW; NaN stays NaN.
INLINE Floats exponential_below_overflow(Floats x) {
  Floats shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = r * (1.f / 5040) + 1.f / 720;
  UNROLL for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < UNDERFLOW ? Floats{} : series * power;
}

// 2^x to 17 bits, for x from -126 to 0. NaN stays NaN.
INLINE Floats rough_power_of_two(Floats x) {
#if defined(__AVX512F__)
  const Floats r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  const Floats shifted = (x - 0.5f) + ROUNDER, r = x - (shifted - ROUNDER);
#endif
  Floats series = r * 1.3534167e-2f + 5.2011464e-2f;
  UNROLL for (float term : {2.4144275e-1f, 6.9300383e-1f, 1.0000026f}) series = series * r + term;
#if defined(__AVX512F__)
  return _mm512_scalef_ps(series, x);
#else
  return series * (Floats)(((Words)shifted + 127) << 23);
#endif
}

INLINE Floats exponential(Floats x) { return exponential_below_overflow(x > 88.f ? splat(88.f) : x); }

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Calls body(std::integral_constant<int, count>), so that a kernel's accumulators can live in registers.
template <int Most, class Body>
INLINE void with_constant(int count, Body&& body) {
  if (count == Most) {
    body(std::integral_constant<int, Most>{});
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(count, body);
  }
}

// Aligned memory that only grows, and keeps nothing when it does.
class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  template <class T>
  T* get(size_t count) {
    size_t bytes = (count * sizeof(T) + 63) / 64 * 64;
    if (bytes > bytes_) {
      void* grown = std::aligned_alloc(64, 2 * bytes);
      if (!grown) throw std::bad_alloc();
      std::free(memory_);
      memory_ = grown;
      bytes_ = 2 * bytes;
    }
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  size_t bytes_ = 0;
};
