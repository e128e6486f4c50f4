/* The operations of generic/plain.c in AVX-512 with VNNI. */
#pragma once

#include <immintrin.h>

#include "device/cpu/kernels/prelude.h"

typedef __m512 floats;
typedef uint32_t words __attribute__((vector_size(64)));

enum {
    LANES = 16,
    BLOCK_VECTORS = 2,
    LONE_VECTORS = 4,
    TILE_VECTORS = 4,
    TILE_TOKENS = 6,
    SIGNED_DOTS = false
};

SPECIALISED floats floats_all(float value)
{
    return _mm512_set1_ps(value);
}

SPECIALISED floats floats_from_pair(const float *pair, size_t i)
{
    return floats_all(pair[i]);
}

SPECIALISED floats floats_fma(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

SPECIALISED floats floats_greater(floats a, floats b)
{
    return _mm512_max_ps(a, b);
}

SPECIALISED floats floats_lesser(floats a, floats b)
{
    return _mm512_min_ps(a, b);
}

SPECIALISED words words_greater(words a, words b)
{
    return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

SPECIALISED int32_t words_largest(words integers)
{
    return _mm512_reduce_max_epi32((__m512i)integers);
}

/* GCC's own reduction ends in a signed sum, which must not overflow. */
SPECIALISED int32_t words_total(words integers)
{
    __m256i half = _mm256_add_epi32(_mm512_castsi512_si256((__m512i)integers),
                                    _mm512_extracti64x4_epi64((__m512i)integers, 1));
    __m128i quarter = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    quarter = _mm_add_epi32(quarter, _mm_shuffle_epi32(quarter, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(quarter, _mm_shuffle_epi32(quarter, 0xb1)));
}

SPECIALISED void words_store_bytes(int8_t *to, words integers)
{
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)integers));
}

SPECIALISED floats floats_from_signed(words integers)
{
    return _mm512_cvtepi32_ps((__m512i)integers);
}

SPECIALISED words words_from_bytes(const uint8_t *bytes)
{
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes));
}

SPECIALISED words words_from_halves(const uint8_t *bytes)
{
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)bytes));
}

SPECIALISED floats floats_from_f16(const uint8_t *bytes)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)bytes));
}

SPECIALISED floats floats_from_e4m3(const uint8_t *bytes)
{
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes)), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000))); /* the sign came twice */
}

SPECIALISED floats floats_from_e4m3_pairs(const uint8_t *bytes, bool low)
{
    __m256i pairs = _mm256_loadu_si256((const void *)bytes);
    __m256i shifted = _mm256_srai_epi16(low ? _mm256_slli_epi16(pairs, 8) : pairs, 1);
    return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x407f)));
}

SPECIALISED words bytes_field(words bytes, size_t shift, size_t width)
{
    return bytes >> shift & ((1u << width) - 1) * 0x01010101;
}

SPECIALISED words bytes_from_e2m1(words codes)
{
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_setr_epi8(LIFTED_E2M1)), (__m512i)codes);
}

SPECIALISED words bytes_look_up(words codes, const uint32_t table[4])
{
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                      (__m512i)codes);
}

SPECIALISED words words_gather(const uint32_t *table, words places)
{
    return (words)_mm512_i32gather_epi32((__m512i)places, table, sizeof *table);
}

SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    (void)bits;
    UNROLLED
    for (size_t i = 0; i < 4; i++)
        sum = (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)quads[i],
                                         _mm512_set1_epi32((int)word_at(x + 4 * i)));
    return sum;
}
