/* Products of small integer codes with activations in bytes. */
#pragma once

#include "device/cpu/body/unpack.h"

/* A block of some rows, in registers. */
struct unpacked {
    words quads[QUADS];
    floats scales, others; /* the second half's scales, or the offsets */
};

SPECIALISED floats add_block(enum code code, size_t bits, const struct unpacked *w, const struct block *x,
                             floats sum)
{
    floats halves[2];
    UNROLLED
    for (size_t half = 0; half < 2; half++)
        halves[half] = floats_from_signed(
            dot_quads((words){0}, w->quads + 4 * half, x->codes + HALF * half, code == CODE_E2M1 ? 5 : bits));
    floats first = floats_all(x->scales[0]), second = floats_all(x->scales[1]);
    if (code != CODE_E2M1)
        return floats_fma(floats_fma(halves[1], second, halves[0] * first), w->scales,
                          floats_fma(w->others, floats_all(x->sum), sum));
    sum = floats_fma(floats_fma(halves[0], first, floats_all(x->lifts[0])), w->scales, sum);
    return floats_fma(floats_fma(halves[1], second, floats_all(x->lifts[1])), w->others, sum);
}

/* Unpacks a block of some rows once, and runs every token past it. */
SPECIALISED void multiply_block(const struct layout *layout, const uint8_t *segment, const uint8_t *block,
                                size_t row, const void *const *x, size_t index, size_t tokens,
                                float *restrict sums)
{
    const struct format *format = &layout->format;
    struct unpacked w[BLOCK_VECTORS];
    UNROLLED
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        size_t first = row + v * LANES;
        w[v].scales = load_scales(format, segment, 0, first);
        w[v].others = format->code == CODE_E2M1 ? load_scales(format, segment, 1, first)
                                                : load_offsets(layout, segment, first, w[v].scales);
        UNROLLED
        for (size_t quad = 0; quad < QUADS; quad++)
            w[v].quads[quad] = load_quad(format->code, format->bits, block, quad, first);
    }
    for (size_t t = 0; t < tokens; t++, sums += STRIP) {
        const struct block *given = (const struct block *)x[t] + index;
        UNROLLED
        for (size_t v = 0; v < BLOCK_VECTORS; v++) {
            float *sum = sums + row + v * LANES;
            floats_store(sum, add_block(format->code, format->bits, &w[v], given, floats_load(sum)));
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
                multiply_block(&layout, segment, block, pass * BLOCK_VECTORS * LANES, x, index, tokens, sums);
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
