/* Products of the K and IQ types, by dot products that take one token at a time. */
#pragma once

#include "device/cpu/kernels/superblock_panel.h"

SPECIALISED floats add_block(size_t bits, bool fine, const struct unpacked_columns *w,
                             const struct activation_block *x, floats sum)
{
    floats first =
        floats_from_signed(dot_quads((words){0}, w[0].quads, x->codes, bits)) * floats_all(x->scales[0]);
    floats second = floats_from_signed(dot_quads((words){0}, w[1].quads, x->codes + HALF, bits));
    if (!fine)
        return floats_fma(floats_fma(second, floats_all(x->scales[1]), first), w->scale,
                          floats_fma(w->offset, floats_all(x->sum), sum));
    floats own = floats_fma(w[0].offset - w[1].offset, floats_all(x->first_sum), first * w[0].scale);
    return floats_fma(second * floats_all(x->scales[1]), w[1].scale,
                      floats_fma(w[1].offset, floats_all(x->sum), sum)) +
           own;
}

SPECIALISED void pass_unpacked(size_t bits, bool fine, const struct unpacked_panel *restrict codes,
                               const void *const *x, size_t index, size_t tokens, float *restrict sums)
{
    for (size_t t = 0; t < tokens; t++, sums += PANEL) {
        const struct activation_block given = ((const struct activation_block *)x[t])[index];
        __builtin_prefetch((const struct activation_block *)x[t] + index + 1);
        for (size_t v = 0; v < ROW_VECTORS; v++)
            floats_store(sums + v * LANES,
                         add_block(bits, fine, codes->halves[v], &given, floats_load(sums + v * LANES)));
    }
}

/* One token would spend as long on storing codes as on its products. So a vector of rows goes through a
 * superblock in registers. The K types' shifts depend on the block, so their loop is unrolled, and IQ1_M's in
 * pairs. */
SPECIALISED floats add_lone_block(enum superblock_type type, size_t bits, bool fine,
                                  struct superblock_lanes lanes, struct superblock_units units,
                                  unsigned block, const struct activation_block *x, floats sum)
{
    const struct unpacked_columns halves[] = {superblock_unpack(type, lanes, units, block, 0),
                                              superblock_unpack(type, lanes, units, block, 1)};
    return add_block(bits, fine, halves, x + block, sum);
}

SPECIALISED void pass_lone_token(enum superblock_type type, size_t bits, bool fine, size_t share,
                                 const struct panel *panel, const struct activation_block *x,
                                 float *restrict sums)
{
    const unsigned blocks = type == IQ4_NL ? 1 : 8, together = type == IQ1_M ? 2 : 1;
    const struct weight_layout layout = *panel->layout;
    const size_t size = layout.segment_bytes;
    const uint8_t *segment = panel->data;
    for (size_t left = panel->columns / BLOCK / blocks; left > 0; left--, segment += size, x += blocks)
        for (size_t v = 0; v < ROW_VECTORS; v++) {
            const struct superblock_lanes lanes = lanes_at(&layout, segment, v);
            const struct superblock_units units = superblock_units_of(type, lanes);
            const uint8_t *fetched = segment + panel->ahead + v * blocks * share;
            floats sum = floats_load(sums + v * LANES);
            UNROLLED
            for (unsigned block = 0; type <= Q6_K && block < blocks; block++) {
                __asm__ volatile("" ::: "memory"); /* or GCC puts all prefetches first, which stalls */
                prefetch(fetched + block * share, share);
                sum = add_lone_block(type, bits, fine, lanes, units, block, x, sum);
            }
#pragma GCC unroll 1
            for (unsigned block = 0; type > Q6_K && block < blocks; block += together) {
                prefetch(fetched + block * share, together * share);
                UNROLLED
                for (unsigned i = 0; i < together; i++)
                    sum = add_lone_block(type, bits, fine, lanes, units, (block & -together) + i, x, sum);
            }
            floats_store(sums + v * LANES, sum);
        }
}

// clang-format off
#define DEFINE_MULTIPLIER(bits, fine)                                                                        \
    static void multiply_##bits##_##fine(const struct unpacked_panel *codes, const void *const *x,           \
                                         size_t index, size_t tokens, float *sums)                           \
    {                                                                                                        \
        pass_unpacked(bits, fine, codes, x, index, tokens, sums);                                            \
    }
#define DEFINE_LONE(type, bits, fine, bytes)                                                                 \
    static void multiply_lone_##type(const struct panel *panel, const struct activation_block *x,            \
                                     float *sums)                                                            \
    {                                                                                                        \
        pass_lone_token(type, bits, fine, (size_t)LANES * (bytes), panel, x, sums);                          \
    }
#define LIST_KERNELS(type, bits, fine, bytes) [type] = {multiply_##bits##_##fine, multiply_lone_##type},

DEFINE_MULTIPLIER(5, 0) DEFINE_MULTIPLIER(5, 1) DEFINE_MULTIPLIER(6, 0) DEFINE_MULTIPLIER(6, 1)
DEFINE_MULTIPLIER(7, 0) DEFINE_MULTIPLIER(7, 1) DEFINE_MULTIPLIER(8, 0)
EACH_SUPERBLOCK_TYPE(DEFINE_LONE)

static const struct superblock_kernels {
    block_multiplier *multiply;
    void (*multiply_lone)(const struct panel *panel, const struct activation_block *x, float *sums);
} SUPERBLOCK_KERNELS[SUPERBLOCK_TYPES] = {EACH_SUPERBLOCK_TYPE(LIST_KERNELS)};
// clang-format on

static void multiply_superblocks(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const struct superblock_kernels *kernels = &SUPERBLOCK_KERNELS[panel->layout->format.superblocks];
    if (tokens == 1)
        kernels->multiply_lone(panel, x[0], sums);
    else
        walk_superblocks(panel, x, tokens, sums, kernels->multiply);
}
