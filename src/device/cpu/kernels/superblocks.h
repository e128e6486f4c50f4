/* Products of the K and IQ types. A block of a panel is unpacked into the first cache by its type's own code,
 * and the tokens then pass it in code that types share. */
#pragma once

#include "device/cpu/kernels/unpack.h"

struct superblock_lanes {
    const uint8_t *half, *words;
};

SPECIALISED words lane_word(struct superblock_lanes lanes, size_t index)
{
    return words_load(lanes.words + index * PANEL * sizeof(uint32_t));
}

#define LANE_WORD words
#define LANE_FLOAT floats
#define LANE_FUNCTION SPECIALISED
#define LANE_POINTER
#define LANE_UNROLL UNROLLED
#define LANE_ENTRY words_gather
#define TABLE static const
#define lane_half(lanes) words_from_halves((lanes).half)
#define lane_float floats_from_signed
#define lane_from_bits floats_from_bits
#define lane_bytes(codes, ...) bytes_look_up(codes, (const uint32_t[]){__VA_ARGS__})

#include "weights/iq_codebooks.h"
#include "weights/superblock_unpack.h"

enum { ROW_VECTORS = PANEL / LANES };

/* Of a segment, for each vector of rows. */
struct unpacked_panel {
    struct superblock_units units[ROW_VECTORS];
    struct unpacked_columns halves[ROW_VECTORS][2];
};

/* `fine` types have a scale for each half of a block. The units come with a segment's first block, or if
 * asked. */
SPECIALISED void unpack_type(enum superblock_type type, bool fine, const struct weight_layout *layout,
                             const uint8_t *segment, unsigned block, bool with_units,
                             struct unpacked_panel *restrict out)
{
    const uint8_t *start = segment + layout->head_bytes;
    for (size_t v = 0; with_units && v < ROW_VECTORS; v++)
        out->units[v] = superblock_units_of(
            type, (struct superblock_lanes){segment + 2 * v * LANES, start + 4 * v * LANES});
    for (size_t v = 0; v < ROW_VECTORS; v++) {
        const struct superblock_lanes lanes = {NULL, start + 4 * v * LANES};
        struct unpacked_columns first = superblock_unpack(type, lanes, out->units[v], block, 0),
                                second = superblock_unpack(type, lanes, out->units[v], block, 1);
        UNROLLED
        for (size_t quad = 0; quad < 4; quad++) {
            out->halves[v][0].quads[quad] = first.quads[quad];
            out->halves[v][1].quads[quad] = second.quads[quad];
        }
        out->halves[v][0].scale = first.scale;
        out->halves[v][0].offset = first.offset;
        if (fine) {
            out->halves[v][1].scale = second.scale;
            out->halves[v][1].offset = second.offset;
        }
    }
}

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

typedef void block_unpacker(const struct weight_layout *layout, const uint8_t *segment, unsigned block,
                            bool with_units, struct unpacked_panel *out);
typedef void block_multiplier(const struct unpacked_panel *codes, const void *const *x, size_t index,
                              size_t tokens, float *sums);

/* Each type, the bits that its unpacked codes need but at least 5, and whether it is fine. */
#define EACH_SUPERBLOCK_TYPE(X)                                                                              \
    X(Q2_K, 5, 1)                                                                                            \
    X(Q3_K, 5, 1)                                                                                            \
    X(Q4_K, 5, 0)                                                                                            \
    X(Q5_K, 5, 0)                                                                                            \
    X(Q6_K, 6, 1)                                                                                            \
    X(IQ1_S, 5, 0)                                                                                           \
    X(IQ1_M, 5, 1) X(IQ2_XXS, 7, 0) X(IQ2_XS, 7, 1) X(IQ2_S, 7, 1) X(IQ3_XXS, 6, 0) X(IQ3_S, 5, 0)           \
        X(IQ4_NL, 8, 0) X(IQ4_XS, 8, 0)

#define DEFINE_UNPACKER(type, bits, fine)                                                                    \
    static void unpack_##type(const struct weight_layout *layout, const uint8_t *segment, unsigned block,    \
                              bool with_units, struct unpacked_panel *out)                                   \
    {                                                                                                        \
        unpack_type(type, fine, layout, segment, block, with_units, out);                                    \
    }
#define DEFINE_MULTIPLIER(bits, fine)                                                                        \
    static void multiply_##bits##_##fine(const struct unpacked_panel *codes, const void *const *x,           \
                                         size_t index, size_t tokens, float *sums)                           \
    {                                                                                                        \
        pass_unpacked(bits, fine, codes, x, index, tokens, sums);                                            \
    }
#define LIST_KERNELS(type, bits, fine) [type] = {unpack_##type, multiply_##bits##_##fine, fine},

// clang-format off
EACH_SUPERBLOCK_TYPE(DEFINE_UNPACKER)
DEFINE_MULTIPLIER(5, 0) DEFINE_MULTIPLIER(5, 1) DEFINE_MULTIPLIER(6, 0) DEFINE_MULTIPLIER(6, 1)
DEFINE_MULTIPLIER(7, 0) DEFINE_MULTIPLIER(7, 1) DEFINE_MULTIPLIER(8, 0)
    // clang-format on

    static const struct {
    block_unpacker *unpack;
    block_multiplier *multiply;
    bool fine;
} SUPERBLOCK_KERNELS[SUPERBLOCK_TYPES] = {EACH_SUPERBLOCK_TYPE(LIST_KERNELS)};

/* One token would spend as long on storing codes as on its products. So for the types of most files, a vector
 * of rows goes through a superblock in registers. */
SPECIALISED void multiply_lone_token(enum superblock_type type, size_t bits, bool fine,
                                     const struct panel *panel, const struct activation_block *x,
                                     float *restrict sums)
{
    enum { BLOCKS = 8 };
    const size_t size = panel->layout->segment_bytes, head = panel->layout->head_bytes;
    const size_t share = divide_up(size, ROW_VECTORS * BLOCKS);
    const uint8_t *segment = panel->data, *fetched = segment + size + panel->ahead / 2;
    for (size_t left = panel->columns / BLOCK / BLOCKS; left > 0; left--, segment += size, x += BLOCKS)
        for (size_t v = 0; v < ROW_VECTORS; v++) {
            const struct superblock_lanes lanes = {segment + 2 * v * LANES, segment + head + 4 * v * LANES};
            const struct superblock_units units = superblock_units_of(type, lanes);
            floats sum = floats_load(sums + v * LANES);
            UNROLLED
            for (unsigned block = 0; block < BLOCKS; block++, fetched += share) {
                prefetch(fetched, LANES * (fine ? 27 : 18));
                const struct unpacked_columns halves[] = {superblock_unpack(type, lanes, units, block, 0),
                                                          superblock_unpack(type, lanes, units, block, 1)};
                sum = add_block(bits, fine, halves, x + block, sum);
            }
            floats_store(sums + v * LANES, sum);
        }
}

static void multiply_superblocks(const struct panel *panel, const void *const *x, size_t tokens, float *sums)
{
    const struct weight_layout *layout = panel->layout;
    const size_t blocks = layout->span / BLOCK, share = round_up(layout->segment_bytes / blocks, LINE);
    const enum superblock_type type = layout->format.superblocks;
    if (tokens == 1 && type == Q4_K) {
        multiply_lone_token(Q4_K, 5, false, panel, x[0], sums);
        return;
    }
    if (tokens == 1 && type == Q6_K) {
        multiply_lone_token(Q6_K, 6, true, panel, x[0], sums);
        return;
    }
    struct unpacked_panel codes;
    const uint8_t *segment = panel->data;
    for (size_t index = 0; index < panel->columns / BLOCK; segment += layout->segment_bytes)
        for (unsigned block = 0; block < blocks; block++, index++) {
            for (size_t line = 0; line < share; line += LINE)
                __builtin_prefetch(segment + layout->segment_bytes + panel->ahead / 2 + block * share + line);
            SUPERBLOCK_KERNELS[type].unpack(layout, segment, block, block == 0, &codes);
            SUPERBLOCK_KERNELS[type].multiply(&codes, x, index, tokens, sums);
        }
}

/* As the kernel `expand`. */
static inline void expand_superblock(const struct weight_layout *layout, const uint8_t *segment,
                                     size_t column, float *values)
{
    const enum superblock_type type = layout->format.superblocks;
    struct unpacked_panel codes;
    SUPERBLOCK_KERNELS[type].unpack(layout, segment, column % layout->span / BLOCK, true, &codes);
    for (size_t i = 0; i < BLOCK; i++)
        for (size_t v = 0; v < ROW_VECTORS; v++) {
            const struct unpacked_columns *scaled =
                &codes.halves[v][SUPERBLOCK_KERNELS[type].fine && i >= HALF];
            words code = codes.halves[v][i / HALF].quads[i % HALF / 4] >> i % 4 * 8 & 255;
            floats_store(values + i * PANEL + v * LANES,
                         floats_fma(floats_from_signed(code), scaled->scale, scaled->offset));
        }
}
