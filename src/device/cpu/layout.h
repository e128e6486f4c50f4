/* How the CPU holds a matrix.
 *
 * A panel is 64 rows, and a vector's lanes are neighbouring rows. So no sum ever crosses lanes, every
 * instruction set adds in the same order, and a panel is read as one stream. It is a sequence of segments:
 *
 *     scales   [groups in the segment][64], or one line for the panel if its rows share them
 *     offsets  the same
 *     blocks   of 32 columns each
 *
 * A block of F32 or F16 is [32][64]. One of BF16 or E4M3 is [16][64] pairs of neighbouring columns, with the
 * first in the high half, as dot products of BF16 want. A block of other codes is `bits` words of [64] 32
 * bits. The four bytes of a word belong to four neighbouring columns, a quad, as integer dot products want.
 * Codes are cut into planes of 8, 4, 2 and 1 bits, low bits first, and a plane of w bits packs 8 / w quads
 * into each word.
 *
 * A segment of the K and IQ types is one superblock of each row, as superblocks_transpose leaves each 16
 * rows. */
#pragma once

#include "weights/format.h"

enum { PANEL = BATCH_ROWS, BLOCK = 32, HALF = BLOCK / 2, QUADS = BLOCK / 4, LINE = 64, SUPERBLOCK_ROWS = 16 };

struct weight_layout {
    struct format format;
    size_t span; /* columns in a segment */
    size_t scale_bytes, head_bytes, block_bytes, segment_bytes;
};

static inline struct weight_layout layout_of(const struct format *format)
{
    struct weight_layout layout = {.format = *format, .span = larger(format->group, BLOCK)};
    if (format->superblocks) {
        layout.span = format_column_unit(format);
        layout.segment_bytes = format_code_bytes(format, layout.span) * PANEL;
        layout.head_bytes = format_code_bytes(format, layout.span) % 4 * PANEL;
        return layout;
    }
    size_t scales = format_scale_bytes(format, layout.span) * PANEL;
    layout.scale_bytes = format->shared_scales ? LINE : scales;
    layout.head_bytes = layout.scale_bytes + format_offset_bytes(format, layout.span) * PANEL;
    layout.block_bytes = BLOCK * PANEL * format->bits / 8;
    layout.segment_bytes = layout.head_bytes + layout.span / BLOCK * layout.block_bytes;
    return layout;
}

static inline size_t panel_bytes(const struct weight_layout *layout, size_t columns)
{
    return divide_up(columns, layout->span) * layout->segment_bytes;
}

static inline bool has_float_codes(const struct format *format)
{
    return format->code <= CODE_E4M3;
}

/* Kernels read E4M3 as 1/256 of its value and E2M1 as twice its value. This undoes both. */
static inline float layout_unit(const struct format *format)
{
    float code = format->code == CODE_E4M3 ? 256 : format->code == CODE_E2M1 ? 0.5f : 1;
    return format->scale == DTYPE_E4M3 ? code * 256 : code;
}

static inline void move_bytes(void *held, void *outside, size_t size, bool inwards)
{
    memcpy(inwards ? held : outside, inwards ? outside : held, size);
}

typedef uint32_t four_words __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (four_words){__VA_ARGS__})
#endif

/* Four floats by four, whose lines lie a pitch apart. */
static inline void transpose_square(const float *from, size_t from_pitch, float *to, size_t to_pitch)
{
    four_words in[4];
    for (size_t i = 0; i < 4; i++)
        memcpy(&in[i], from + i * from_pitch, sizeof *in);
    four_words low01 = SHUFFLE(in[0], in[1], 0, 4, 1, 5), high01 = SHUFFLE(in[0], in[1], 2, 6, 3, 7);
    four_words low23 = SHUFFLE(in[2], in[3], 0, 4, 1, 5), high23 = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
    four_words out[] = {SHUFFLE(low01, low23, 0, 1, 4, 5), SHUFFLE(low01, low23, 2, 3, 6, 7),
                        SHUFFLE(high01, high23, 0, 1, 4, 5), SHUFFLE(high01, high23, 2, 3, 6, 7)};
    for (size_t i = 0; i < 4; i++)
        memcpy(to + i * to_pitch, &out[i], sizeof *out);
}

/* How a matmul takes a line of activations. */
enum form {
    FORM_FLOATS,
    FORM_ROUNDED, /* to BF16: as floats, padded to an even count, and then again in pairs */
    FORM_BLOCKS,
    FORMS,
};

/* Floats near this are whole numbers, and adding an integer to its bits adds to its value. So a sum of
 * integers that starts from those bits is a float with no conversion, and adding it to a float rounds that.
 */
#define CARRIER 0x1.8p23f

/* 32 activations of one token, as bytes. Each half has its own scale, since trained models have a few
 * activations far larger than the rest, and each of those coarsens the codes that share its scale. */
struct activation_block {
    int8_t codes[BLOCK];
    float scales[2];    /* what a code of 1 stands for, in 22 bits so that the biases are exact */
    float biases[2];    /* -CARRIER times those */
    uint32_t starts[2]; /* CARRIER's bits, less E2M1_LIFT times the sum of the half's codes */
    float sum;          /* of what all the codes stand for */
    float first_sum;    /* the same for the first half */
};

static inline bool has_paired_codes(const struct format *format)
{
    return format->code == CODE_BF16 || format->code == CODE_E4M3;
}

/* The fastest form that is still far finer than these codes. So only E4M3 meets dot products of BF16: against
 * weights in BF16, rounded activations would add as much error again. */
static inline enum form form_for(const struct format *format)
{
    return !has_float_codes(format) ? FORM_BLOCKS : format->code == CODE_E4M3 ? FORM_ROUNDED : FORM_FLOATS;
}

/* An odd number of lines, so that tokens fall into different sets of a cache. Floats are used where they lie.
 */
static inline size_t form_bytes(enum form form, size_t count)
{
    size_t size = form == FORM_BLOCKS ? divide_up(count, BLOCK) * sizeof(struct activation_block)
                                      : 6 * round_up(count, 2);
    return form == FORM_FLOATS ? 0 : round_up(size, LINE) | LINE;
}

/* Added to doubled E2M1 values, since dot-product instructions want one side unsigned. */
enum { E2M1_LIFT = 12 };
