/* The operations of generic/plain.c in AVX2 with FMA and F16C, but for dot_quads and words_gather. */
#pragma once

#include <immintrin.h>

#include "device/cpu/kernels/prelude.h"

typedef __m256 floats;
typedef uint32_t words __attribute__((vector_size(32)));

enum {
    LANES = 8,
    BLOCK_VECTORS = 1,
    LONE_VECTORS = 8,
    TILE_VECTORS = 2,
    TILE_TOKENS = 6,
    SIGNED_DOTS = false
};

SPECIALISED floats floats_all(float value)
{
    return _mm256_set1_ps(value);
}

SPECIALISED floats floats_from_pair(const float *pair, size_t i)
{
    return floats_all(pair[i]);
}

SPECIALISED floats floats_fma(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

/* A tile of 6 tokens needs all 16 registers. Given the choice of FMA's three forms, GCC spills some sums. */
#define HAS_FEW_REGISTERS true

SPECIALISED floats floats_accumulate(floats a, floats b, floats sum)
{
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

SPECIALISED floats floats_greater(floats a, floats b)
{
    return _mm256_max_ps(a, b);
}

SPECIALISED floats floats_lesser(floats a, floats b)
{
    return _mm256_min_ps(a, b);
}

SPECIALISED words words_greater(words a, words b)
{
    return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

SPECIALISED int32_t words_largest(words integers)
{
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128((__m256i)integers),
                                 _mm256_extracti128_si256((__m256i)integers, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

SPECIALISED int32_t words_total(words integers)
{
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128((__m256i)integers),
                                 _mm256_extracti128_si256((__m256i)integers, 1));
    half = _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

SPECIALISED void words_store_bytes(int8_t *to, words integers)
{
    __m256i low = _mm256_shuffle_epi8((__m256i)integers, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((void *)to,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

SPECIALISED floats floats_from_signed(words integers)
{
    return _mm256_cvtepi32_ps((__m256i)integers);
}

SPECIALISED words words_from_bytes(const uint8_t *bytes)
{
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes));
}

SPECIALISED words words_from_halves(const uint8_t *bytes)
{
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bytes));
}

SPECIALISED floats floats_from_f16(const uint8_t *bytes)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)bytes));
}

SPECIALISED floats floats_from_e4m3(const uint8_t *bytes)
{
    __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)bytes)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(~0x4000))); /* the sign came twice */
}

/* One product does the work of two shifts, on other units than the conversion needs. */
SPECIALISED floats floats_from_e4m3_pairs(const uint8_t *bytes, bool low)
{
    __m128i pairs = _mm_loadu_si128((const void *)bytes);
    __m128i shifted = low ? _mm_maddubs_epi16(_mm_set1_epi16(128), pairs) : _mm_srai_epi16(pairs, 1);
    return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(~0x407f)));
}

SPECIALISED words bytes_field(words bytes, size_t shift, size_t width)
{
    return bytes >> shift & ((1u << width) - 1) * 0x01010101;
}

SPECIALISED words bytes_from_e2m1(words codes)
{
    return (words)_mm256_shuffle_epi8(_mm256_setr_epi8(LIFTED_E2M1, LIFTED_E2M1), (__m256i)codes);
}

SPECIALISED words bytes_look_up(words codes, const uint32_t table[4])
{
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                      (__m256i)codes);
}
