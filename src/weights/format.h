/* Every number format is one case of
 *
 *     value = (code * scale + offset) * factor
 *
 * with a scale and an offset for each group of a row's columns, and a factor for each row. Superblocks pack
 * their scales among their codes, so only superblock_unpack.h sees those. */
#pragma once

#include "base/memory.h"
#include "weights/dtype.h"
#include "weights/superblock_types.h"

enum code { CODE_F32, CODE_F16, CODE_BF16, CODE_E4M3, CODE_E2M1, CODE_UNSIGNED, CODE_SUPERBLOCKS };

enum offset {
    OFFSET_NONE,
    OFFSET_BIAS,   /* stored, in the scales' type */
    OFFSET_MIDDLE, /* the middle code means zero */
    OFFSET_POINT,  /* a stored byte is the code that means zero */
};

/* Matrices are handed on in batches of rows that start at a multiple of this. */
enum { BATCH_ROWS = 64 };

struct format {
    enum code code;
    size_t bits;  /* of superblocks: what a weight takes, rounded down */
    size_t group; /* 0 if there are no scales; else a multiple of 32, or 16 for E2M1 */
    enum dtype scale;
    enum offset offset;
    bool factored;      /* else every factor is 1 */
    bool shared_scales; /* the rows of a batch have the same scales */
    enum superblock_type superblocks;
};

struct format format_of_floats(enum dtype dtype);

bool format_equal(const struct format *a, const struct format *b);

/* F32, F16 or BF16 if the format is just that, else DTYPE_OTHER. */
enum dtype format_dtype(const struct format *format);

/* Takes nvfp4, mxfp4, mxfp8, and affineN for N in 2, 3, 4, 5, 6 and 8. Affine formats have groups of
 * 64 unless "g32" or "g128" follows, and no scale type yet. */
bool format_parse(const char *name, struct format *format);

/* Such as "nvfp4", "affine4" or "bf16". */
const char *format_name(const struct format *format);

/* The columns that share scales, and so cannot be parted. */
size_t format_column_unit(const struct format *format);

/* What one row takes. Its codes are one little-endian stream of bits. */
size_t format_groups(const struct format *format, size_t columns);
size_t format_code_bytes(const struct format *format, size_t columns);
size_t format_scale_bytes(const struct format *format, size_t columns);
size_t format_offset_bytes(const struct format *format, size_t columns);

/* A batch of a matrix, laid out as files do. */
struct rows {
    struct format format;
    size_t count, columns;
    uint8_t *codes, *scales, *offsets; /* [count][bytes of a row] */
    float factors[BATCH_ROWS];
};

bool rows_allocate(struct rows *rows, struct arena *arena, const struct format *format, size_t columns);

/* The code in a column of a row whose codes have at most 8 bits. */
static inline unsigned code_at(const uint8_t *row, size_t column, size_t bits)
{
    size_t byte = column * bits / 8, shift = column * bits % 8;
    unsigned pair = row[byte] | (shift + bits > 8 ? row[byte + 1] << 8 : 0);
    return pair >> shift & ((1u << bits) - 1);
}

/* Replaces each byte of `codes`, which is below 16, with that byte of a table. */
static inline uint32_t look_up_bytes(uint32_t codes, const void *table)
{
    uint32_t found = 0;
    for (int shift = 0; shift < 32; shift += 8)
        found |= (uint32_t)((const uint8_t *)table)[codes >> shift & 15] << shift;
    return found;
}

/* Twice the value of each E2M1 code. */
extern const int8_t E2M1_DOUBLED[16];

/* The scale and the offset of one of a row's groups. */
float rows_scale(const struct rows *rows, size_t row, size_t group, float *offset);

/* `values` is [columns]. Encoding keeps the row's factor, which must be set. */
void rows_decode(const struct rows *rows, size_t row, float *values);
void rows_encode(struct rows *rows, size_t row, const float *values);

/* The factor with which NVFP4's largest code and scale give `largest`. */
static inline float nvfp4_factor(float largest)
{
    return largest / (6 * 448);
}
