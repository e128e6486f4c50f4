/* Unpacks the K and IQ types. A block of a panel goes into the first cache by its type's own code, and the
 * tokens then pass it in code that types share. */
#pragma once

#include "device/cpu/kernels/unpack.h"

struct superblock_lanes {
    const uint8_t *half, *words;
};

SPECIALISED words lane_word(struct superblock_lanes lanes, size_t index)
{
    return words_load(lanes.words + index * SUPERBLOCK_ROWS * sizeof(uint32_t));
}

/* Of a segment's vector of rows. */
SPECIALISED struct superblock_lanes lanes_at(const struct weight_layout *layout, const uint8_t *segment,
                                             size_t vector)
{
    const size_t groups = PANEL / SUPERBLOCK_ROWS, row = vector * LANES % SUPERBLOCK_ROWS;
    const uint8_t *group = segment + vector * LANES / SUPERBLOCK_ROWS * (layout->segment_bytes / groups);
    return (struct superblock_lanes){group + 2 * row, group + layout->head_bytes / groups + 4 * row};
}

/* A known factor would become several shifts and sums. */
SPECIALISED uint32_t lane_constant(uint32_t number)
{
    __asm__("" : "+r"(number));
    return number;
}

#define LANE_WORD words
#define LANE_FLOAT floats
#define LANE_FUNCTION SPECIALISED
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
    for (size_t v = 0; with_units && v < ROW_VECTORS; v++)
        out->units[v] = superblock_units_of(type, lanes_at(layout, segment, v));
    for (size_t v = 0; v < ROW_VECTORS; v++) {
        const struct superblock_lanes lanes = lanes_at(layout, segment, v);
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

// clang-format off
/* Each type, the bits that its unpacked codes need but at least 5, whether it is fine, and the bytes of a block. */
#define EACH_SUPERBLOCK_TYPE(X)                                                                              \
    X(Q2_K, 5, 1, 11) X(Q3_K, 5, 1, 14) X(Q4_K, 5, 0, 18) X(Q5_K, 5, 0, 22) X(Q6_K, 6, 1, 27)                \
    X(IQ1_S, 5, 0, 7) X(IQ1_M, 5, 1, 7) X(IQ2_XXS, 7, 0, 9) X(IQ2_XS, 7, 1, 10) X(IQ2_S, 7, 1, 11)           \
    X(IQ3_XXS, 6, 0, 13) X(IQ3_S, 5, 0, 14) X(IQ4_NL, 8, 0, 18) X(IQ4_XS, 8, 0, 17)

#define DEFINE_UNPACKER(type, bits, fine, bytes)                                                             \
    static void unpack_##type(const struct weight_layout *layout, const uint8_t *segment, unsigned block,    \
                              bool with_units, struct unpacked_panel *out)                                   \
    {                                                                                                        \
        unpack_type(type, fine, layout, segment, block, with_units, out);                                    \
    }
#define LIST_UNPACKER(type, bits, fine, bytes) [type] = {unpack_##type, bits, fine},

EACH_SUPERBLOCK_TYPE(DEFINE_UNPACKER)

static const struct {
    void (*unpack)(const struct weight_layout *layout, const uint8_t *segment, unsigned block, bool with_units,
                   struct unpacked_panel *out);
    size_t bits;
    bool fine;
} UNPACKERS[SUPERBLOCK_TYPES] = {EACH_SUPERBLOCK_TYPE(LIST_UNPACKER)};
// clang-format on

typedef void block_multiplier(const struct unpacked_panel *codes, const void *const *x, size_t index,
                              size_t tokens, float *sums);

static inline void walk_superblocks(const struct panel *panel, const void *const *x, size_t tokens,
                                    float *sums, block_multiplier *multiply)
{
    const struct weight_layout *layout = panel->layout;
    const size_t blocks = layout->span / BLOCK, share = round_up(layout->segment_bytes / blocks, LINE);
    struct unpacked_panel codes;
    const uint8_t *segment = panel->data;
    for (size_t index = 0; index < panel->columns / BLOCK; segment += layout->segment_bytes)
        for (unsigned block = 0; block < blocks; block++, index++) {
            for (size_t line = 0; line < share; line += LINE)
                __builtin_prefetch(segment + layout->segment_bytes + panel->ahead / 2 + block * share + line);
            UNPACKERS[layout->format.superblocks].unpack(layout, segment, block, block == 0, &codes);
            multiply(&codes, x, index, tokens, sums);
        }
}

/* As the kernel `expand`. */
static inline void expand_superblock(const struct weight_layout *layout, const uint8_t *segment,
                                     size_t column, float *values)
{
    const enum superblock_type type = layout->format.superblocks;
    struct unpacked_panel codes;
    UNPACKERS[type].unpack(layout, segment, column % layout->span / BLOCK, true, &codes);
    for (size_t i = 0; i < BLOCK; i++)
        for (size_t v = 0; v < ROW_VECTORS; v++) {
            const struct unpacked_columns *scaled = &codes.halves[v][UNPACKERS[type].fine && i >= HALF];
            words code = codes.halves[v][i / HALF].quads[i % HALF / 4] >> i % 4 * 8 & 255;
            floats_store(values + i * PANEL + v * LANES,
                         floats_fma(floats_from_signed(code), scaled->scale, scaled->offset));
        }
}
