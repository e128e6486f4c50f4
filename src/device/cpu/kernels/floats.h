/* Products with activations in F32. */
#pragma once

#include "device/cpu/kernels/superblocks.h"
#include "device/cpu/kernels/tiles.h"

enum { READ_STREAMS = 4 };

#ifndef HAS_FEW_REGISTERS
#define HAS_FEW_REGISTERS false
#define floats_accumulate floats_fma
#endif

SPECIALISED void add_pair(struct tile *tile, enum code code, const uint8_t *codes, const void *const *x,
                          size_t column, size_t count)
{
    /* A lone token's many rows would crowd its sums out of the registers. */
    const size_t held = tile->tokens > 1 ? tile->vectors : 0;
    UNROLLED
    for (size_t i = 0; i < count; i++) {
        floats weights[LONE_VECTORS];
        if (held &&
            HAS_FEW_REGISTERS) /* so that codes are loaded again, and not kept for the second column */
            __asm__ volatile("" : "+r"(codes));
        UNROLLED
        for (size_t v = 0; v < held; v++)
            weights[v] = load_float_codes(code, codes, i, v * LANES);
        UNROLLED
        for (size_t t = 0; t < tile->tokens; t++) {
            const float *pair = (const float *)x[t] + column;
            floats given = count == 2 ? floats_from_pair(pair, i) : floats_all(*pair);
            UNROLLED
            for (size_t v = 0; v < tile->vectors; v++)
                tile->totals[t][v] =
                    held ? floats_accumulate(weights[v], given, tile->totals[t][v])
                         : floats_fma(load_float_codes(code, codes, i, v * LANES), given, tile->totals[t][v]);
        }
    }
}

static void multiply_range(enum code code, const struct tile_range *range, const void *const *x,
                           size_t tokens, float *sums)
{
    if (code == CODE_F32)
        multiply_tiles(CODE_F32, range, x, tokens, sums);
    else if (code == CODE_F16)
        multiply_tiles(CODE_F16, range, x, tokens, sums);
    else if (code == CODE_BF16)
        multiply_tiles(CODE_BF16, range, x, tokens, sums);
    else
        multiply_tiles(CODE_E4M3, range, x, tokens, sums);
}

static void expand(const struct weight_layout *layout, const uint8_t *panel, size_t column, float *values)
{
    const struct format *format = &layout->format;
    const uint8_t *segment = panel + column / layout->span * layout->segment_bytes;
    if (format->superblocks) {
        expand_superblock(layout, segment, column, values);
        return;
    }
    const uint8_t *block = segment + layout->head_bytes + column % layout->span / BLOCK * layout->block_bytes;
    for (size_t row = 0; row < PANEL && has_float_codes(format); row += LANES) {
        floats scales = float_code_scales(format, segment, row);
        for (size_t i = 0; i < BLOCK; i++)
            floats_store(values + i * PANEL + row, load_float_codes(format->code, block, i, row) * scales);
    }
    uint32_t lift = format->code == CODE_E2M1 ? E2M1_LIFT : 0;
    for (size_t row = 0; row < PANEL && !has_float_codes(format); row += LANES)
        for (size_t quad = 0; quad < QUADS; quad++) {
            floats scales = load_scales(format, segment, quad / 4, row);
            floats offsets = format->offset ? load_offsets(layout, segment, row, scales) : floats_all(0);
            words codes = load_quad(format->code, format->bits, block, quad, row);
            for (size_t i = 0; i < 4; i++) {
                words lifted = ((codes >> 8 * i) + (SIGNED_DOTS ? lift : 0)) & 255;
                floats_store(values + (4 * quad + i) * PANEL + row,
                             floats_fma(floats_from_signed(lifted - lift), scales, offsets));
            }
        }
}

/* Converting E4M3 takes about as long as a tile's products, so for many tokens it is done once. */
SPECIALISED void widen_e4m3(struct tile_range *range, float *values)
{
    const uint8_t *codes = range->codes;
    for (size_t column = 0; column < range->count; column += 2, codes += 2 * PANEL) {
        prefetch(codes + range->ahead, 2 * PANEL);
        UNROLLED
        for (size_t row = 0; row < PANEL; row += LANES) {
            floats first = load_float_codes(CODE_E4M3, codes, 0, row),
                   second = load_float_codes(CODE_E4M3, codes, 1, row);
            floats_store(values + column * PANEL + row, first);
            floats_store(values + (column + 1) * PANEL + row, second);
        }
    }
    range->codes = (const uint8_t *)values;
    range->ahead = 0;
}

static void multiply_floats(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const struct format *format = &panel->layout->format;
    alignas(LINE) float scales[PANEL], values[RANGE * PANEL];
    struct tile_range range;
    /* With scales for every block, these ranges are too short to pay for the choices below. */
    if (tokens == 1 && format->code == CODE_E4M3) {
        for (size_t first = 0; first < panel->columns; first += range.count) {
            range = range_at(panel, first, scales);
            multiply_tile(CODE_E4M3, 1, true, &range, x, sums);
        }
        return;
    }
    for (size_t first = 0; first < panel->columns; first += range.count) {
        enum code code = CODE_F32;
        if (!has_float_codes(format)) {
            expand(panel->layout, panel->data, first, values);
            range = (struct tile_range){(const uint8_t *)values, first,
                                        .count = smaller(BLOCK, panel->columns - first)};
        } else {
            range = range_at(panel, first, scales);
            if (format->code == CODE_E4M3 && tokens > 2 * TILE_TOKENS && range.count <= RANGE)
                widen_e4m3(&range, values);
            else
                code = format->code;
        }
        multiply_range(code, &range, x, tokens, sums);
    }
}

/* Writes [BLOCK][PANEL] as the first BLOCK columns of [PANEL][PANEL], four by four. */
static void transpose_block(const float *from, float *to)
{
    for (size_t column = 0; column < BLOCK; column += 4)
        for (size_t row = 0; row < PANEL; row += 4)
            transpose_square(from + column * PANEL + row, PANEL, to + row * PANEL + column, PANEL);
}

static void multiply_transposed(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    alignas(LINE) float values[BLOCK * PANEL], turned[PANEL * PANEL];
    for (size_t first = 0; first < panel->columns; first += PANEL, sums += tokens * PANEL) {
        for (size_t part = 0; part < PANEL; part += BLOCK) {
            if (first + part < panel->columns)
                expand(panel->layout, panel->data, first + part, values);
            else
                memset(values, 0, sizeof values);
            transpose_block(values, turned + part);
        }
        multiply_range(CODE_F32, &(struct tile_range){(const uint8_t *)turned, .count = PANEL}, x, tokens,
                       sums);
    }
}

static size_t multiply_only_floats(size_t rounds, float *scratch)
{
    floats weights[2], sums[CHAINS] = {0};
    memcpy(weights, scratch, sizeof weights);
    for (size_t round = 0; round < rounds; round++) {
        UNROLLED
        for (size_t i = 0; i < CHAINS; i++)
            sums[i] = floats_fma(weights[i % 2], floats_all(scratch[round % 16 * 32 + i / 2]), sums[i]);
    }
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        floats_store(scratch + i * LANES, sums[i]);
    return rounds * CHAINS * LANES;
}

static float read_memory(const uint8_t *memory, size_t size, size_t streams)
{
    floats sums[READ_STREAMS] = {0};
    size_t apart = size / streams, next = streams == 1 ? LINE : apart;
    for (size_t at = 0; at < apart; at += READ_STREAMS / streams * LINE) {
        UNROLLED
        for (size_t i = 0; i < READ_STREAMS; i++) {
            prefetch(memory + at + i * next + USUALLY_AHEAD, LINE);
            sums[i] += floats_load(memory + at + i * next);
        }
    }
    return float_from_bits(words_largest(floats_bits(sums[0] + sums[1] + sums[2] + sums[3])));
}

static void install_floats(struct kernels *kernels)
{
    kernels->multiply[FORM_FLOATS] = kernels->multiply[FORM_ROUNDED] = multiply_floats;
    kernels->multiply_only[FORM_FLOATS] = kernels->multiply_only[FORM_ROUNDED] = multiply_only_floats;
    kernels->multiply_transposed = multiply_transposed;
    kernels->expand = expand;
    kernels->read_memory = read_memory;
}
