/* Products of small integer codes with activations in bytes. */
#pragma once

#include "device/cpu/body/unpack.h"

SPECIALISED floats dot_half(const words quads[4], const struct block *x, size_t half, size_t bits)
{
    return floats_from_signed(dot_quads((words){0}, quads, x->codes + HALF * half, bits));
}

/* These two unpack some of a block into registers once, and run every token past it. Each half of E2M1 has
 * its own scales, so a pass takes one half of twice as many rows, and loads each activation half as often. */
SPECIALISED void pass_e2m1(const struct layout *layout, const uint8_t *segment, const uint8_t *block,
                           size_t pass, const void *const *x, size_t index, size_t tokens,
                           float *restrict sums)
{
    enum { VECTORS = 2 * BLOCK_VECTORS };
    const size_t half = pass % 2, row = pass / 2 * VECTORS * LANES;
    words quads[VECTORS][4];
    floats scales[VECTORS];
    UNROLLED
    for (size_t v = 0; v < VECTORS; v++) {
        scales[v] = load_scales(&layout->format, segment, half, row + v * LANES);
        UNROLLED
        for (size_t quad = 0; quad < 4; quad++)
            quads[v][quad] = load_quad(CODE_E2M1, 4, block + half * HALF * STRIP / 2, quad, row + v * LANES);
    }
    for (size_t t = 0; t < tokens; t++, sums += STRIP) {
        const struct block *given = (const struct block *)x[t] + index;
        floats products[VECTORS];
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++)
            products[v] = floats_fma(dot_half(quads[v], given, half, 5), floats_all(given->scales[half]),
                                     floats_all(given->lifts[half]));
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++) {
            float *sum = sums + row + v * LANES;
            floats_store(sum, floats_fma(products[v], scales[v], floats_load(sum)));
        }
    }
}

SPECIALISED void pass_unsigned(const struct layout *layout, const uint8_t *segment, const uint8_t *block,
                               size_t pass, const void *const *x, size_t index, size_t tokens,
                               float *restrict sums)
{
    const size_t bits = layout->format.bits, row = pass * BLOCK_VECTORS * LANES;
    words quads[BLOCK_VECTORS][QUADS];
    floats scales[BLOCK_VECTORS], offsets[BLOCK_VECTORS];
    UNROLLED
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        scales[v] = load_scales(&layout->format, segment, 0, row + v * LANES);
        offsets[v] = load_offsets(layout, segment, row + v * LANES, scales[v]);
        UNROLLED
        for (size_t quad = 0; quad < QUADS; quad++)
            quads[v][quad] = load_quad(CODE_UNSIGNED, bits, block, quad, row + v * LANES);
    }
    for (size_t t = 0; t < tokens; t++, sums += STRIP) {
        const struct block *given = (const struct block *)x[t] + index;
        floats products[BLOCK_VECTORS], total = floats_all(given->sum);
        UNROLLED
        for (size_t v = 0; v < BLOCK_VECTORS; v++)
            products[v] = floats_fma(dot_half(quads[v] + 4, given, 1, bits), floats_all(given->scales[1]),
                                     dot_half(quads[v], given, 0, bits) * floats_all(given->scales[0]));
        UNROLLED
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            float *sum = sums + row + v * LANES;
            floats_store(sum,
                         floats_fma(products[v], scales[v], floats_fma(offsets[v], total, floats_load(sum))));
        }
    }
}

/* What is constant in `layout` shapes the code. */
SPECIALISED void multiply_codes(struct layout layout, const struct strip *strip, const void *const *x,
                                size_t tokens, float *restrict sums)
{
    const size_t passes = STRIP / (BLOCK_VECTORS * LANES),
                 block_bytes = BLOCK * STRIP * layout.format.bits / 8;
    const size_t blocks = divide_up(strip->columns, BLOCK);
    const ptrdiff_t ahead = strip->ahead;
    const uint8_t *segment = strip->data;
    for (size_t index = 0; index < blocks; segment += layout.segment_bytes) {
        const uint8_t *block = segment + layout.head_bytes;
        for (size_t line = 0; line < layout.head_bytes; line += LINE)
            prefetch(segment + ahead + line, LINE);
        for (size_t end = smaller(index + layout.span / BLOCK, blocks); index < end; index++) {
            for (size_t pass = 0; pass < passes; pass++) {
                prefetch(block + ahead + pass * block_bytes / passes, block_bytes / passes);
                if (layout.format.code == CODE_E2M1)
                    pass_e2m1(&layout, segment, block, pass, x, index, tokens, sums);
                else
                    pass_unsigned(&layout, segment, block, pass, x, index, tokens, sums);
            }
            block += block_bytes;
        }
    }
}

SPECIALISED struct layout with_codes(struct layout layout, enum code code, size_t bits)
{
    layout.format.code = code;
    layout.format.bits = bits;
    return layout;
}

static void multiply_blocks(const struct strip *strip, const void *const *x, size_t tokens, float *sums)
{
    const struct layout layout = *strip->layout,
                        nvfp4 = layout_of(&(struct format){CODE_E2M1, 4, 16, .scale = DTYPE_E4M3});
    size_t bits = layout.format.bits;
    bool is_nvfp4 =
        layout.format.code == CODE_E2M1 && layout.format.group == 16 && layout.format.scale == DTYPE_E4M3;
    if (is_nvfp4 && tokens == 1)
        multiply_codes(nvfp4, strip, x, 1, sums);
    else if (is_nvfp4)
        multiply_codes(nvfp4, strip, x, tokens, sums);
    else if (layout.format.code == CODE_E2M1)
        multiply_codes(with_codes(layout, CODE_E2M1, 4), strip, x, tokens, sums);
    else if (bits == 2)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 2), strip, x, tokens, sums);
    else if (bits == 3)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 3), strip, x, tokens, sums);
    else if (bits == 4)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 4), strip, x, tokens, sums);
    else if (bits == 5)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 5), strip, x, tokens, sums);
    else if (bits == 6)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 6), strip, x, tokens, sums);
    else
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 8), strip, x, tokens, sums);
}

static size_t multiply_only_blocks(size_t rounds, float *scratch)
{
    words quads[2][4], sums[CHAINS] = {0};
    memcpy(quads, scratch, sizeof quads);
    for (size_t round = 0; round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < CHAINS; i++)
            sums[i] =
                dot_quads(sums[i], quads[i % 2], (const int8_t *)(scratch + round % 16 * 32 + i / 2 * 4), 4);
    }
    memcpy(scratch, sums, sizeof sums);
    return rounds * CHAINS * LANES * HALF;
}

static void install_blocks(struct kernels *kernels)
{
    kernels->multiply[FORM_BLOCKS] = multiply_blocks;
    kernels->multiply_only[FORM_BLOCKS] = multiply_only_blocks;
}
