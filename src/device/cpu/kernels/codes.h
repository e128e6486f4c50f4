/* Products of small integer codes with activations in bytes, block by block. The file that includes this says
 * how the tokens pass a block. */
#pragma once

#include "device/cpu/kernels/unpack.h"

/* Adds the products of a block with each token's block at `index`, and fetches the one that is `ahead`. */
SPECIALISED void multiply_block(const struct weight_layout *layout, const uint8_t *segment,
                                const uint8_t *block, ptrdiff_t ahead, const void *const *x, size_t index,
                                size_t tokens, float *restrict sums);

/* Unlike the layout's own figure, a constant where the bits are. */
SPECIALISED size_t bytes_of_block(const struct weight_layout *layout)
{
    return BLOCK * PANEL * layout->format.bits / 8;
}

SPECIALISED void prefetch_share(const struct weight_layout *layout, const uint8_t *block, size_t pass,
                                size_t passes)
{
    prefetch(block + pass * bytes_of_block(layout) / passes, bytes_of_block(layout) / passes);
}

/* What is constant in `layout` shapes the code. */
SPECIALISED void multiply_codes(struct weight_layout layout, const struct panel *panel, const void *const *x,
                                size_t tokens, float *restrict sums)
{
    const size_t blocks = divide_up(panel->columns, BLOCK);
    const ptrdiff_t ahead = panel->ahead;
    const uint8_t *segment = panel->data;
    for (size_t index = 0; index < blocks; segment += layout.segment_bytes) {
        const uint8_t *block = segment + layout.head_bytes;
        for (size_t line = 0; line < layout.head_bytes; line += LINE)
            prefetch(segment + ahead + line, LINE);
        for (size_t end = smaller(index + layout.span / BLOCK, blocks); index < end; index++) {
            multiply_block(&layout, segment, block, ahead, x, index, tokens, sums);
            block += bytes_of_block(&layout);
        }
    }
}

SPECIALISED struct weight_layout with_codes(struct weight_layout layout, enum code code, size_t bits)
{
    layout.format.code = code;
    layout.format.bits = bits;
    return layout;
}

SPECIALISED bool is_e2m1(const struct format *format, size_t group, enum dtype scale)
{
    return format->code == CODE_E2M1 && format->group == group && format->scale == scale;
}

/* A layout of such a format, in constants. Its scales are bytes. */
SPECIALISED struct weight_layout e2m1_layout(size_t group, enum dtype scale)
{
    size_t head = BLOCK / group * PANEL, block = BLOCK * PANEL / 2;
    return (struct weight_layout){
        {CODE_E2M1, 4, group, .scale = scale}, BLOCK, head, head, block, head + block};
}

static void multiply_blocks(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const struct weight_layout layout = *panel->layout;
    size_t bits = layout.format.bits;
    if (is_e2m1(&layout.format, 16, DTYPE_E4M3) && tokens == 1)
        multiply_codes(e2m1_layout(16, DTYPE_E4M3), panel, x, 1, sums);
    else if (is_e2m1(&layout.format, 16, DTYPE_E4M3))
        multiply_codes(e2m1_layout(16, DTYPE_E4M3), panel, x, tokens, sums);
    else if (layout.format.code == CODE_E2M1)
        multiply_codes(with_codes(layout, CODE_E2M1, 4), panel, x, tokens, sums);
    else if (bits == 2)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 2), panel, x, tokens, sums);
    else if (bits == 3)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 3), panel, x, tokens, sums);
    else if (bits == 4)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 4), panel, x, tokens, sums);
    else if (bits == 5)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 5), panel, x, tokens, sums);
    else if (bits == 6)
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 6), panel, x, tokens, sums);
    else
        multiply_codes(with_codes(layout, CODE_UNSIGNED, 8), panel, x, tokens, sums);
}
