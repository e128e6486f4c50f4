/* Dot products of BF16, for twice the arithmetic of F32. One adds the product of the high halves and then
 * that of the low, rounding after each, so it gives the bits of two multiply-adds unless a sum is subnormal.
 */
#include "device/cpu/x86/avx512.h"

#include "device/cpu/body/tiles.h"

/* Of 32 codes, a 256th of each value. */
SPECIALISED __m512i bf16_from_e4m3(const uint8_t *bytes)
{
    /* The eight subnormal magnitudes, m / 2^17 */
    const __m512i small =
        _mm512_broadcast_i32x4(_mm_setr_epi16(0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860));
    __m512i codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes));
    __m512i normal = _mm512_add_epi16(_mm512_and_si512(_mm512_slli_epi16(codes, 4), _mm512_set1_epi16(0x7f0)),
                                      _mm512_set1_epi16(112 << 7));
    __m512i magnitudes = _mm512_mask_permutexvar_epi16(
        normal, _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78)), codes, small);
    return _mm512_or_si512(magnitudes, _mm512_and_si512(codes, _mm512_set1_epi16(INT16_MIN)));
}

SPECIALISED floats dot_pairs(floats sum, __m512i weights, uint32_t x)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32((int)x));
}

/* Past an odd count of columns, both the strip and x hold zeros. */
SPECIALISED void add_pair(struct tile *tile, enum code code, const uint8_t *codes, const void *const *x,
                          size_t column, size_t count)
{
    (void)count;
    UNROLLED
    for (size_t v = 0; v < tile->vectors; v++) {
        size_t row = tile->row + v * LANES;
        __m512i weights =
            code == CODE_BF16 ? (__m512i)words_load(codes + 4 * row) : bf16_from_e4m3(codes + 2 * row);
        UNROLLED
        for (size_t t = 0; t < tile->tokens; t++)
            tile->totals[t][v] =
                dot_pairs(tile->totals[t][v], weights, word_at((const uint16_t *)x[t] + column));
    }
}

static void multiply_rounded(const struct strip *strip, const void *const *x, size_t tokens, float *sums)
{
    alignas(LINE) float scales[STRIP];
    __m512i widened[STRETCH * STRIP / 32];
    const void *pairs[MOST_KERNEL_TOKENS];
    for (size_t t = 0; t < tokens; t++)
        pairs[t] = (const float *)x[t] + round_up(strip->columns, 2);
    struct stretch stretch;
    for (size_t first = 0; first < strip->columns; first += stretch.count) {
        stretch = stretch_at(strip, first, scales);
        if (tokens <= TILE_TOKENS || stretch.count > STRETCH) {
            multiply_tiles(CODE_E4M3, &stretch, pairs, tokens, sums);
            continue;
        }
        for (size_t i = 0; i < round_up(stretch.count, 2) * STRIP / 32; i++) {
            prefetch(stretch.codes + stretch.ahead + 32 * i, 32);
            widened[i] = bf16_from_e4m3(stretch.codes + 32 * i);
        }
        stretch.codes = (const uint8_t *)widened;
        stretch.ahead = 0;
        multiply_tiles(CODE_BF16, &stretch, pairs, tokens, sums);
    }
}

static size_t multiply_only_rounded(size_t rounds, float *scratch)
{
    floats sums[2 * CHAINS] = {0};
    for (size_t round = 0; round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < COUNT_OF(sums); i++)
            sums[i] = dot_pairs(sums[i], (__m512i)words_load(scratch + i % 4 * LANES),
                                word_at(scratch + round % 16 * 32 + i / 4));
    }
    memcpy(scratch, sums, sizeof sums);
    return rounds * COUNT_OF(sums) * LANES * 2;
}

void install_avx512_bf16(struct kernels *kernels)
{
    kernels->multiply[FORM_ROUNDED] = multiply_rounded;
    kernels->multiply_only[FORM_ROUNDED] = multiply_only_rounded;
}
