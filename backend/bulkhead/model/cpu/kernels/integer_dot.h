// Dot products of four bytes or two 16-bit integers in each lane, in each instruction set. All give the same exact integers.
#pragma once

#include "simd.h"

using Bytes = uint8_t __attribute__((vector_size(LANES * 4)));

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool DOT_ADDS_NARROW_PAIRS = true;  // in 16 bits, so two neighbours in `quad` must add up to at most 128
#else
constexpr bool DOT_ADDS_NARROW_PAIRS = false;
#endif

// Unsigned `codes` times signed `quad`. With the intrinsics for VNNI, GCC copies each sum from register to register.
INLINE Ints add_offset_dot(Ints sums, Bytes codes, Ints quad) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(quad));
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)codes, (__m512i)quad), _mm512_set1_epi16(1));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(quad));
#elif defined(__AVX2__)
  sums += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)codes, (__m256i)quad), _mm256_set1_epi16(1));
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (Ints)((Words)codes >> shift & 255) * ((Ints)((Words)quad << (24 - shift)) >> 24);
  }
#endif
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
  asm("" : "+v"(sums));  // or GCC reorders the additions, and spills
#endif
  return sums;
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool DOT_KEEPS_OFFSET = true;  // a code's offset of 128 is multiplied too, and must be taken off the sum

// Four codes in each lane, ready to be multiplied by many rows of any bytes.
struct Quads {
  Bytes codes;

  INLINE Ints add_dot(Ints sums, Ints quad) const { return add_offset_dot(sums, codes, quad); }
};

INLINE Quads quads_of(Bytes codes) { return {codes}; }
#else
constexpr bool DOT_KEEPS_OFFSET = false;

// x86 multiplies unsigned by signed bytes, and adds pairs in 16 bits. A weight's sign moves to the other side, so that
// no pair overflows.
struct Quads {
  Bytes weights;

  INLINE Ints add_dot(Ints sums, Ints quad) const {
#if defined(__AVX512F__)
    const __m512i own = (__m512i)weights, other = (__m512i)quad;
    const __m512i moved = _mm512_mask_sub_epi8(other, _mm512_movepi8_mask(own), __m512i{}, other);
    return sums + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(own), moved), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    const __m256i own = (__m256i)weights, moved = _mm256_sign_epi8((__m256i)quad, own);
    sums += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(own), moved), _mm256_set1_epi16(1));
    asm("" : "+x"(sums));  // or GCC reorders the additions, and spills
    return sums;
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
      sums += ((Ints)((Words)weights << (24 - shift)) >> 24) * ((Ints)((Words)quad << (24 - shift)) >> 24);
    }
    return sums;
#endif
  }
};

INLINE Quads quads_of(Bytes codes) { return {codes ^ 128}; }
#endif

INLINE Ints add_pairs(Ints sums, Ints left, Ints right) {
#if defined(__AVX512VNNI__)  // with the intrinsic, GCC copies each sum from register to register
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
#elif defined(__AVX512F__)
  return sums + (Ints)_mm512_madd_epi16((__m512i)left, (__m512i)right);
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)left, (__m256i)right);
#elif defined(__AVX2__)
  return sums + (Ints)_mm256_madd_epi16((__m256i)left, (__m256i)right);
#else
  const Words low = (Words)(((Ints)((Words)left << 16) >> 16) * ((Ints)((Words)right << 16) >> 16));
  return (Ints)((Words)sums + low + (Words)((left >> 16) * (right >> 16)));
#endif
}

// The low byte of each lane, whose value must fit it.
INLINE void store_bytes(void* to, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC takes the portable form apart
  const __m128i pairs = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(pairs, pairs));
#else
  using Narrow = int8_t __attribute__((vector_size(LANES)));
  const Narrow narrow = __builtin_convertvector(values, Narrow);
  std::memcpy(to, &narrow, LANES);
#endif
}

// With one scale for all. `correction` takes the codes' offset off a dot product.
template <bool LimitsPairs>
INLINE void round_to_bytes(const float* values, int count, int32_t* quads, float& scale, int32_t& correction) {
  Ints magnitudes = {}, total = {};  // as integers, among which a NaN is the largest, and so reaches the scale
  for (int at = 0; at < count; at += LANES) {
    const Floats some = load(values + at);
    magnitudes = larger(magnitudes, (Ints)some & INT32_MAX);
    if (LimitsPairs) magnitudes = larger(magnitudes, (Ints)(some + exchanged(some, 1)) & INT32_MAX);
  }
  const int32_t bits = maximum(magnitudes);
  const float largest = load_as<float>(&bits), inverse = largest > 1e-30f ? 127 / largest : 0;
  for (int at = 0; at < count; at += LANES) {
    const Ints rounded = (Ints)(load(values + at) * inverse + ROUNDER) - (Ints)splat(ROUNDER);
    store_bytes(quads + at / 4, rounded);
    total += rounded;
  }
  scale = largest * (1.f / 127);
  correction = -128 * uint32_t(sum(total));
}

// Each 16 bytes of `table` hold the same entries.
INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
  Bytes found;
  for (int at = 0; at < 16; at++) found[at] = table[indices[at]];
  return found;
#endif
}

INLINE Floats load_float16(const char* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#else
  const Words bits = __builtin_convertvector(load_as<Halves>(from), Words);
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}
