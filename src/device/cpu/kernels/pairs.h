/* Products of E4M3 or BF16 codes as pairs of BF16. The file that includes this supplies the first two
 * functions. */
#pragma once

#include "device/cpu/kernels/tiles.h"

/* Of a pair of codes for each lane, a 256th of each value. */
SPECIALISED words bf16_from_e4m3(const uint8_t *bytes);

/* Adds the product of the high halves and then that of the low, rounding after each. */
SPECIALISED floats dot_pairs(floats sum, words weights, uint32_t x);

/* Past an odd count of columns, both the panel and x hold zeros. */
SPECIALISED void add_pair(struct tile *tile, enum code code, const uint8_t *codes, const void *const *x,
                          size_t column, size_t count)
{
    (void)count;
    UNROLLED
    for (size_t v = 0; v < tile->vectors; v++) {
        size_t row = v * LANES;
        words weights = code == CODE_BF16 ? words_load(codes + 4 * row) : bf16_from_e4m3(codes + 2 * row);
        UNROLLED
        for (size_t t = 0; t < tile->tokens; t++)
            tile->totals[t][v] =
                dot_pairs(tile->totals[t][v], weights, word_at((const uint16_t *)x[t] + column));
    }
}

SPECIALISED void widen(const struct tile_range *range, words *to)
{
    const uint8_t *end = range->codes + round_up(range->count, 2) * PANEL;
    for (const uint8_t *line = range->codes; line < end; line += LINE) {
        prefetch(line + range->ahead, LINE);
        UNROLLED
        for (size_t i = 0; i < LINE; i += 2 * (size_t)LANES)
            *to++ = bf16_from_e4m3(line + i);
    }
}

static void multiply_rounded(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    alignas(LINE) float scales[PANEL];
    words widened[RANGE / 2 * PANEL / LANES];
    const void *pairs[MOST_KERNEL_TOKENS];
    for (size_t t = 0; t < tokens; t++)
        pairs[t] = (const float *)x[t] + round_up(panel->columns, 2);
    struct tile_range range;
    for (size_t first = 0; first < panel->columns; first += range.count) {
        range = range_at(panel, first, scales);
        if (panel->layout->format.code == CODE_E4M3) {
            if (tokens <= TILE_TOKENS || range.count > RANGE) {
                multiply_tiles(CODE_E4M3, &range, pairs, tokens, sums);
                continue;
            }
            widen(&range, widened);
            range.codes = (const uint8_t *)widened;
            range.ahead = 0;
        }
        multiply_tiles(CODE_BF16, &range, pairs, tokens, sums);
    }
}

static size_t multiply_only_rounded(size_t rounds, float *scratch)
{
    floats sums[2 * CHAINS] = {0};
    for (size_t round = 0; round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < COUNT_OF(sums); i++)
            sums[i] = dot_pairs(sums[i], words_load(scratch + i % 4 * LANES),
                                word_at(scratch + round % 16 * 32 + i / 4));
    }
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        floats_store(scratch + i * LANES, sums[i]);
    return rounds * COUNT_OF(sums) * LANES * 2;
}

static void install_pairs(struct kernels *kernels)
{
    kernels->multiply[FORM_ROUNDED] = multiply_rounded;
    kernels->multiply_only[FORM_ROUNDED] = multiply_only_rounded;
}
