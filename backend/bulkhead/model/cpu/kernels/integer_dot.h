// Dot products of four bytes or two 16-bit integers in each lane, in each instruction set. All give the same exact integers.
#pragma once

#include "simd.h"

using Bytes = uint8_t __attribute__((vector_size(LANES * 4)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool DOT_KEEPS_OFFSET = true;  // a code's offset of 128 is multiplied too, and must be taken off the sum

// Four codes in each lane, ready to be multiplied by many rows.
struct Quads {
  Bytes codes;

  INLINE Ints add_dot(Ints sums, int32_t quad) const {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(quad));
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, _mm256_set1_epi32(quad));
#endif
  }
};

INLINE Quads quads_of(Bytes codes) { return {codes}; }
#else
constexpr bool DOT_KEEPS_OFFSET = false;

// x86 multiplies unsigned by signed bytes, and adds pairs in 16 bits. A weight's sign moves to the other side, so that
// no pair overflows.
struct Quads {
  Bytes weights;

  INLINE Ints add_dot(Ints sums, int32_t quad) const {
#if defined(__AVX512F__)
    const __m512i own = (__m512i)weights, other = _mm512_set1_epi32(quad);
    const __m512i moved = _mm512_mask_sub_epi8(other, _mm512_movepi8_mask(own), __m512i{}, other);
    return sums + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(own), moved), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    const __m256i own = (__m256i)weights, moved = _mm256_sign_epi8(_mm256_set1_epi32(quad), own);
    return sums + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(own), moved), _mm256_set1_epi16(1));
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
      sums += ((Ints)((Words)weights << (24 - shift)) >> 24) * int8_t(quad >> shift);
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
