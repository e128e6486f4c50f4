/* Products of small integer codes, by dot products that take one token at a time. */
#pragma once

#include "device/cpu/kernels/codes.h"
#include "device/cpu/kernels/superblocks.h"

SPECIALISED floats dot_half(const words quads[4], const struct activation_block *x, size_t half, size_t bits)
{
    return floats_from_signed(dot_quads((words){0}, quads, x->codes + HALF * half, bits));
}

/* Both ways give the exact product, rounded once. */
SPECIALISED floats e2m1_products(const words quads[4], const struct activation_block *x, size_t half)
{
    if (SIGNED_DOTS)
        return dot_half(quads, x, half, 5) * floats_all(x->scales[half]);
    words carried = dot_quads((words){0} + x->starts[half], quads, x->codes + HALF * half, 5);
    return floats_fma(floats_from_bits(carried), floats_all(x->scales[half]), floats_all(x->biases[half]));
}

/* These two unpack some of a block into registers once, and run every token past it. Each half of E2M1 has
 * its own scales, so a pass takes one half of twice as many rows, and loads each activation half as often. */
SPECIALISED void pass_e2m1(const struct weight_layout *layout, const uint8_t *segment, const uint8_t *block,
                           size_t row, size_t half, const void *const *x, size_t index, size_t tokens,
                           float *restrict sums)
{
    enum { VECTORS = 2 * BLOCK_VECTORS };
    words quads[VECTORS][4];
    floats scales[VECTORS];
    UNROLLED
    for (size_t v = 0; v < VECTORS; v++) {
        scales[v] = load_scales(&layout->format, segment, half, row + v * LANES);
        UNROLLED
        for (size_t quad = 0; quad < 4; quad++)
            quads[v][quad] = load_quad(CODE_E2M1, 4, block + half * HALF * PANEL / 2, quad, row + v * LANES);
    }
    for (size_t t = 0; t < tokens; t++, sums += PANEL) {
        const struct activation_block *given = (const struct activation_block *)x[t] + index;
        floats products[VECTORS];
        if (half == 0)
            __builtin_prefetch(given + 1); /* tokens are more streams than a processor follows */
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++)
            products[v] = e2m1_products(quads[v], given, half);
        UNROLLED
        for (size_t v = 0; v < VECTORS; v++) {
            float *sum = sums + row + v * LANES;
            floats_store(sum, floats_fma(products[v], scales[v], floats_load(sum)));
        }
    }
}

SPECIALISED void pass_unsigned(const struct weight_layout *layout, const uint8_t *segment,
                               const uint8_t *block, size_t row, const void *const *x, size_t index,
                               size_t tokens, float *restrict sums)
{
    const size_t bits = layout->format.bits;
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
    for (size_t t = 0; t < tokens; t++, sums += PANEL) {
        const struct activation_block *given = (const struct activation_block *)x[t] + index;
        floats products[BLOCK_VECTORS], total = floats_all(given->sum);
        __builtin_prefetch(given + 1);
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

SPECIALISED void multiply_block(const struct weight_layout *layout, const uint8_t *segment,
                                const uint8_t *block, ptrdiff_t ahead, const void *const *x, size_t index,
                                size_t tokens, float *restrict sums)
{
    const size_t passes = PANEL / (BLOCK_VECTORS * LANES);
    for (size_t pass = 0; layout->format.code == CODE_E2M1 && pass < passes; pass += 2) {
        UNROLLED
        for (size_t half = 0; half < 2; half++) {
            prefetch_share(layout, block + ahead, pass + half, passes);
            pass_e2m1(layout, segment, block, pass * BLOCK_VECTORS * LANES, half, x, index, tokens, sums);
        }
    }
    for (size_t pass = 0; layout->format.code != CODE_E2M1 && pass < passes; pass++) {
        prefetch_share(layout, block + ahead, pass, passes);
        pass_unsigned(layout, segment, block, pass * BLOCK_VECTORS * LANES, x, index, tokens, sums);
    }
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

static void multiply_quantised(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    (panel->layout->format.superblocks ? multiply_superblocks : multiply_blocks)(panel, x, tokens, sums);
}

static void install_blocks(struct kernels *kernels)
{
    kernels->multiply[FORM_BLOCKS] = multiply_quantised;
    kernels->multiply_only[FORM_BLOCKS] = multiply_only_blocks;
}
