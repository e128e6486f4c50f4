#include "weights/block_types.h"

#include <math.h>

enum { HALF_BYTES = 2 };

#define INTEGERS(bits, offset)                                                                               \
    {                                                                                                        \
        CODE_UNSIGNED, bits, 32, DTYPE_F16, offset, .factored = false                                        \
    }
#define SUPERBLOCKS(type, number, items, bytes, lone_half)                                                   \
    [type] = {                                                                                               \
        #type,    number, items, bytes, {CODE_SUPERBLOCKS, 8 * (bytes) / (items), .superblocks = (type)},    \
        lone_half}

static const struct block_type BLOCK_TYPES[] = {
    SUPERBLOCKS(Q2_K, 10, 256, 84, 0),
    SUPERBLOCKS(Q3_K, 11, 256, 110, 108),
    SUPERBLOCKS(Q4_K, 12, 256, 144, 0),
    SUPERBLOCKS(Q5_K, 13, 256, 176, 0),
    SUPERBLOCKS(Q6_K, 14, 256, 210, 208),
    SUPERBLOCKS(IQ1_S, 19, 256, 50, 0),
    SUPERBLOCKS(IQ1_M, 29, 256, 56, 0),
    SUPERBLOCKS(IQ2_XXS, 16, 256, 66, 0),
    SUPERBLOCKS(IQ2_XS, 17, 256, 74, 0),
    SUPERBLOCKS(IQ2_S, 22, 256, 82, 0),
    SUPERBLOCKS(IQ3_XXS, 18, 256, 98, 0),
    SUPERBLOCKS(IQ3_S, 21, 256, 110, 0),
    SUPERBLOCKS(IQ4_NL, 20, 32, 18, 0),
    SUPERBLOCKS(IQ4_XS, 23, 256, 136, 0),
    {"Q4_0", 2, 32, 18, .format = INTEGERS(4, OFFSET_MIDDLE)},
    {"Q4_1", 3, 32, 20, .format = INTEGERS(4, OFFSET_BIAS)},
    {"Q5_0", 6, 32, 22, .format = INTEGERS(5, OFFSET_MIDDLE)},
    {"Q5_1", 7, 32, 24, .format = INTEGERS(5, OFFSET_BIAS)},
    {"Q8_0", 8, 32, 34, .format = INTEGERS(8, OFFSET_MIDDLE)},
    {"MXFP4", 39, 32, 17, .format = {CODE_E2M1, 4, 32, .scale = DTYPE_E8M0}},
    {"NVFP4", 40, 64, 36, .format = {CODE_E2M1, 4, 16, .scale = DTYPE_E4M3}},
};

const struct block_type *block_type_numbered(uint32_t number)
{
    for (size_t i = NO_SUPERBLOCKS + 1; i < COUNT_OF(BLOCK_TYPES); i++)
        if (BLOCK_TYPES[i].number == number)
            return &BLOCK_TYPES[i];
    return NULL;
}

const struct block_type *block_type_named(const char *name)
{
    for (size_t i = NO_SUPERBLOCKS + 1; i < COUNT_OF(BLOCK_TYPES); i++)
        if (strcmp(BLOCK_TYPES[i].name, name) == 0)
            return &BLOCK_TYPES[i];
    return NULL;
}

const struct block_type *superblock_info(enum superblock_type type)
{
    return &BLOCK_TYPES[type];
}

/* A byte has one code from each half of a group. */
static inline void unfold_nibbles(const uint8_t *restrict bytes, size_t group, uint8_t *restrict codes)
{
    for (size_t i = 0; i < group / 4; i++) {
        codes[i] = (bytes[2 * i] & 15) | bytes[2 * i + 1] << 4;
        codes[group / 4 + i] = bytes[2 * i] >> 4 | (bytes[2 * i + 1] & 0xf0);
    }
}

/* A word of fifth bits precedes the nibbles. */
static void unfold_fives(const uint8_t *bytes, uint8_t *codes)
{
    for (size_t eight = 0; eight < 4; eight++) {
        uint64_t stream = 0;
        for (size_t i = 0; i < 8; i++)
            stream |= (uint64_t)((bytes[4 + eight % 2 * 8 + i] >> eight / 2 * 4 & 15) |
                                 (bytes[eight] >> i & 1) << 4)
                      << 5 * i;
        memcpy(codes + 5 * eight, &stream, 5);
    }
}

void blocks_to_row(const struct block_type *type, const uint8_t *blocks, size_t count, struct rows *rows,
                   size_t row, size_t column)
{
    const struct format *format = &type->format;
    uint8_t *codes =
        rows->codes + row * format_code_bytes(format, rows->columns) + format_code_bytes(format, column);
    if (format->superblocks) {
        memcpy(codes, blocks, count * type->bytes);
        return;
    }
    size_t place = row * format_scale_bytes(format, rows->columns) + format_scale_bytes(format, column);
    size_t scales = format_scale_bytes(format, type->items),
           offsets = format_offset_bytes(format, type->items);
    for (; count-- > 0; blocks += type->bytes, place += scales, codes += type->items * format->bits / 8) {
        const uint8_t *stored = blocks + scales + offsets;
        memcpy(rows->scales + place, blocks, scales);
        if (offsets)
            memcpy(rows->offsets + place, blocks + scales, offsets);
        for (size_t i = 0; format->bits == 8 && i < 32; i++)
            codes[i] = stored[i] ^ 0x80;
        for (size_t i = 0; format->group == 16 && i < 32; i += 8)
            unfold_nibbles(stored + i, 16, codes + i);
        if (format->bits == 5)
            unfold_fives(stored, codes);
        else if (format->bits == 4 && format->group == 32)
            unfold_nibbles(stored, 32, codes);
    }
}

/* One superblock, repacked. */
struct superblock_lanes {
    const uint32_t *words;
    uint32_t half;
};

enum { MOST_WORDS = 52 };

/* A block's 32 signs go to where eight_signs finds them with one shift. */
static uint32_t repack_signs(uint32_t stored)
{
    uint32_t signs = 0;
    for (unsigned eight = 0; eight < 4; eight++, stored >>= 8)
        signs |= (((stored & 127) * 0x01020408 & 0x88888888) | (stored << 24 & 0x80000000)) >> eight;
    return signs;
}

/* A block's word gets three whole indices of 10 bits, and its byte the fourth's high bits. */
static void repack_iq2_s(uint32_t *words)
{
    uint8_t *high = (uint8_t *)(words + 16);
    for (size_t block = 0; block < 8; block++) {
        uint64_t indices = 0;
        for (unsigned eight = 0; eight < 4; eight++)
            indices |= (uint64_t)((words[block] >> 8 * eight & 255) | (high[block] >> 2 * eight & 3u) << 8)
                       << 10 * eight;
        words[block] = (uint32_t)indices;
        high[block] = (uint8_t)(indices >> 32);
        words[8 + block] = repack_signs(words[8 + block]);
    }
}

/* Indices have 11 bits. A block's word gets the first, ten bits of the fourth, and the second. Its half gets
 * the third, the fourth's last bit, and the signs. */
static void repack_iq1_m(uint32_t *words)
{
    for (size_t block = 0; block < 8; block++) {
        uint32_t *halves = &words[8 + block / 2], shift = block % 2 * 16, index[4], signs = 0;
        for (unsigned eight = 0; eight < 4; eight++) {
            uint32_t high = *halves >> (shift + 4 * eight);
            index[eight] = (words[block] >> 8 * eight & 255) | (high & 7) << 8;
            signs |= (high & 8) >> eight;
        }
        words[block] = index[0] | (index[3] & 1023) << 11 | index[1] << 21;
        *halves = (*halves & ~(0xffffu << shift)) | (index[2] | (index[3] & 1024) << 1 | signs << 12)
                                                        << shift;
    }
}

/* Bits only change places, so that fewer instructions unpack them. */
static struct superblock_lanes repack(enum superblock_type type, const uint8_t *block,
                                      uint32_t words[MOST_WORDS])
{
    const struct block_type *info = superblock_info(type);
    memcpy(words, block + (info->lone_half ? 0 : info->bytes % 4), (size_t)info->bytes / 4 * 4);
    if (type == IQ1_M)
        repack_iq1_m(words);
    if (type == IQ2_S)
        repack_iq2_s(words);
    for (size_t i = 18; type == IQ3_S && i < 26; i++)
        words[i] = repack_signs(words[i]);
    return (struct superblock_lanes){words, block[info->lone_half] | block[info->lone_half + 1] << 8};
}

static inline uint32_t lane_word(struct superblock_lanes lanes, size_t index)
{
    return lanes.words[index];
}

static inline uint32_t lane_half(struct superblock_lanes lanes)
{
    return lanes.half;
}
static inline uint32_t lane_bytes(uint32_t codes, uint32_t a, uint32_t b, uint32_t c, uint32_t d)
{
    return look_up_bytes(codes, (const uint32_t[]){a, b, c, d});
}

#define lane_constant(number) (number)
#define LANE_WORD uint32_t
#define LANE_FLOAT float
#define LANE_FUNCTION static inline
#define LANE_UNROLL
#define LANE_ENTRY(table, index) (table)[index]
#define TABLE static const
#define lane_float(word) ((float)(int32_t)(word))
#define lane_from_bits float_from_bits

#include "weights/iq_codebooks.h"
#include "weights/superblock_unpack.h"

void superblocks_decode(enum superblock_type type, const uint8_t *blocks, size_t columns, float *values)
{
    const struct block_type *info = superblock_info(type);
    for (; columns >= info->items; columns -= info->items, blocks += info->bytes) {
        uint32_t words[MOST_WORDS];
        struct superblock_lanes lanes = repack(type, blocks, words);
        struct superblock_units units = superblock_units_of(type, lanes);
        for (unsigned part = 0; part < info->items / 16; part++) {
            struct unpacked_columns some = superblock_unpack(type, lanes, units, part / 2, part % 2);
            for (size_t i = 0; i < 16; i++)
                *values++ = fmaf((float)(some.quads[i / 4] >> i % 4 * 8 & 255), some.scale, some.offset);
        }
    }
}

void superblocks_tame(enum superblock_type type, uint8_t *blocks, size_t count)
{
    const struct block_type *info = superblock_info(type);
    size_t first = type == Q2_K ? info->bytes - 2 * HALF_BYTES : info->lone_half;
    float unit = type == Q6_K || type == IQ4_XS  ? 0x1p-16f
                 : type <= Q3_K || type == IQ1_S ? 0x1p-10f
                                                 : 0x1p-13f;
    for (; count-- > 0; blocks += info->bytes) {
        for (size_t i = 0; type == IQ1_M && i < 4; i++) /* 2^-9, in the top halves of four bytes */
            blocks[49 + 2 * i] = (blocks[49 + 2 * i] & 15) | (0x1800 >> 4 * i & 15) << 4;
        if (type != IQ1_M)
            dtype_store(DTYPE_F16, blocks + first, 0, unit);
        if (type == Q2_K || type == Q4_K || type == Q5_K)
            dtype_store(DTYPE_F16, blocks + first, 1, unit * (float)((1 << info->format.bits) - 1) / 2);
    }
}

void superblocks_transpose(enum superblock_type type, const uint8_t *blocks, size_t stride, size_t count,
                           size_t lanes, uint8_t *to)
{
    const struct block_type *info = superblock_info(type);
    uint8_t *words = to + info->bytes % 4 * lanes;
    for (size_t row = 0; row < count; row++) {
        uint32_t repacked[MOST_WORDS];
        struct superblock_lanes stored = repack(type, blocks + row * stride, repacked);
        if (info->bytes % 4)
            memcpy(to + row * HALF_BYTES, &stored.half, HALF_BYTES);
        for (size_t i = 0; i < info->bytes / 4; i++)
            memcpy(words + (i * lanes + row) * 4, stored.words + i, 4);
    }
}
