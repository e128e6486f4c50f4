/* Goes before the x86 kernels and their chooser, to run every set on a processor with only AVX2. SIMDe
 * emulates most instructions, and this file those that its version 0.7.4 lacks. */
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* The processor is AMD's, and has everything. */
#define __builtin_cpu_is(maker) 1
#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = ~0u)

#define SIXTEEN(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(vector, from, to) __builtin_convertvector((SIXTEEN(from))(vector), SIXTEEN(to))

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi32_epi8(vector) (__m128i) CONVERT(vector, int32_t, int8_t)
#define _mm512_cvtepi32_ps(vector) CONVERT(vector, int32_t, float)
#define _mm512_cvtepu16_epi32(vector) CONVERT(vector, uint16_t, int32_t)
#define _mm512_cvtepu8_epi32(vector) CONVERT(vector, uint8_t, int32_t)
#define _mm512_testn_epi16_mask(a, b) (__mmask32) ~simde_mm512_test_epi16_mask(a, b)
#define _mm512_i32gather_epi32(places, table, size) emulated_gather(places, table)
#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_reduce_max_epi32 emulated_reduce_max

static inline __m512 emulated_cvtph(__m256i halves)
{
    simde__m512_private floats;
    floats.m256[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    floats.m256[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    return simde__m512_from_private(floats);
}

static inline __m512i emulated_gather(__m512i places, const uint32_t *table)
{
    SIXTEEN(uint32_t) lanes = (SIXTEEN(uint32_t))places;
    for (int i = 0; i < 16; i++)
        lanes[i] = table[lanes[i]];
    return (__m512i)lanes;
}

static inline int32_t emulated_reduce_max(__m512i vector)
{
    SIXTEEN(int32_t) lanes = (SIXTEEN(int32_t))vector;
    int32_t result = lanes[0];
    for (int i = 1; i < 16; i++)
        result = lanes[i] > result ? lanes[i] : result;
    return result;
}

/* SIMDe's adds the low halves first. Processors start with the high ones. */
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps emulated_dpbf16

static inline __m512 emulated_dpbf16(__m512 sum, __m512bh a, __m512bh b)
{
    SIXTEEN(uint32_t) left = (SIXTEEN(uint32_t))a, right = (SIXTEEN(uint32_t))b;
    sum = _mm512_fmadd_ps((__m512)(left & 0xffff0000), (__m512)(right & 0xffff0000), sum);
    return _mm512_fmadd_ps((__m512)(left << 16), (__m512)(right << 16), sum);
}
