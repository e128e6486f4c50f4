#include "device/ggml/types.h"

#include <math.h>

const struct type_info TYPE_INFO[TYPES] = {
    [TYPE_F32] = {"f32", 0, 1, 4, TYPE_F32},         [TYPE_F16] = {"f16", 1, 1, 2, TYPE_F32},
    [TYPE_BF16] = {"bf16", 30, 1, 2, TYPE_F16},      [TYPE_Q4_0] = {"q4_0", 2, 32, 18, TYPE_Q8_0},
    [TYPE_Q4_1] = {"q4_1", 3, 32, 20, TYPE_Q8_0},    [TYPE_Q5_0] = {"q5_0", 6, 32, 22, TYPE_Q8_0},
    [TYPE_Q5_1] = {"q5_1", 7, 32, 24, TYPE_Q8_0},    [TYPE_Q8_0] = {"q8_0", 8, 32, 34, TYPE_F16},
    [TYPE_Q6_K] = {"q6_K", 14, 256, 210, TYPE_Q8_0}, [TYPE_MXFP4] = {"mxfp4", 39, 32, 17, TYPE_Q8_0},
    [TYPE_NVFP4] = {"nvfp4", 40, 64, 36, TYPE_Q6_K},
};

enum { BLOCK = 32, HALF = 2, FP4_GROUP = 16, SIGN = 8, LARGEST_E4M3 = 0x7e };

/* Q6_K is the codes' low four bits, their high two, a signed byte to scale each 16, and an F16 for all. */
enum { Q6_ITEMS = 256, Q6_HIGH = 128, Q6_SCALES = 192, Q6_UNIT = 208, Q6_ZERO = 32 };

enum storage_type type_or_wider(enum storage_type type, unsigned refused)
{
    while (type != TYPE_F32 && refused >> type & 1)
        type = TYPE_INFO[type].wider;
    return type;
}

static enum storage_type nearest_type(const struct format *format)
{
    static const enum storage_type floats[] = {[CODE_F32] = TYPE_F32, TYPE_F16, TYPE_BF16};
    bool centred = format->offset == OFFSET_MIDDLE;
    if (format->code <= CODE_BF16)
        return floats[format->code];
    if (format->code == CODE_E2M1 && format->group == FP4_GROUP && format->scale == DTYPE_E4M3)
        return TYPE_NVFP4;
    if (format->code == CODE_E2M1 && format->group == BLOCK && format->scale == DTYPE_E8M0)
        return TYPE_MXFP4;
    if (format->code != CODE_UNSIGNED || format->bits > 5 || !format->group)
        return TYPE_Q8_0;
    return format->bits == 5 ? (centred ? TYPE_Q5_0 : TYPE_Q5_1) : centred ? TYPE_Q4_0 : TYPE_Q4_1;
}

enum storage_type type_for(const struct format *format, unsigned refused)
{
    return type_or_wider(nearest_type(format), refused);
}

size_t type_columns(enum storage_type type, size_t columns)
{
    return round_up(columns, TYPE_INFO[type].items);
}

size_t type_row_bytes(enum storage_type type, size_t columns)
{
    return divide_up(columns, TYPE_INFO[type].items) * TYPE_INFO[type].bytes;
}

bool type_leaves_factor(enum storage_type type, const struct format *format)
{
    return format->factored && type >= TYPE_Q6_K;
}

static enum dtype dtype_of(enum storage_type type)
{
    return type == TYPE_F32 ? DTYPE_F32 : type == TYPE_F16 ? DTYPE_F16 : DTYPE_BF16;
}

static bool has_offset(enum storage_type type)
{
    return type == TYPE_Q4_1 || type == TYPE_Q5_1;
}

static size_t code_bits(enum storage_type type)
{
    return type == TYPE_Q8_0 ? 8 : type == TYPE_Q5_0 || type == TYPE_Q5_1 ? 5 : 4;
}

/* Past the row's end they are zeros. */
static void read_codes(const struct rows *rows, size_t row, size_t first, size_t count, uint8_t *codes)
{
    const uint8_t *stream = rows->codes + row * format_code_bytes(&rows->format, rows->columns);
    if (rows->format.bits == 4 && first + count <= rows->columns) { /* the usual case, which vectorises */
        for (size_t i = 0; i < count / 2; i++) {
            codes[2 * i] = stream[first / 2 + i] & 15;
            codes[2 * i + 1] = stream[first / 2 + i] >> 4;
        }
        return;
    }
    for (size_t i = 0; i < count; i++)
        codes[i] = first + i < rows->columns ? code_at(stream, first + i, rows->format.bits) : 0;
}

/* The first half of the codes goes into the bytes' low bits, and the second into their high ones. */
static void fold(const uint8_t *codes, size_t count, uint8_t *bytes)
{
    for (size_t i = 0; i < count / 2; i++)
        bytes[i] = (codes[i] & 15) | codes[count / 2 + i] << 4;
}

static unsigned folded(const uint8_t *bytes, size_t count, size_t i)
{
    return i < count / 2 ? bytes[i] & 15 : bytes[i - count / 2] >> 4;
}

/* A scale, maybe an offset, maybe the codes' fifth bits, and then their low four. */
static void pack_integers(enum storage_type type, const struct rows *rows, size_t row, size_t column,
                          uint8_t *block)
{
    const struct format *format = &rows->format;
    float offset, scale = rows_scale(rows, row, column / format->group, &offset);
    float factor = format->factored ? rows->factors[row] : 1;
    uint8_t codes[BLOCK],
        lift = has_offset(type) ? 0 : (1 << (code_bits(type) - 1)) - (1 << (format->bits - 1));
    read_codes(rows, row, column, BLOCK, codes);
    for (size_t i = 0; i < BLOCK; i++)
        codes[i] += lift;
    dtype_store(DTYPE_F16, block, 0, scale * factor);
    if (has_offset(type))
        dtype_store(DTYPE_F16, block, 1, offset * factor);
    uint8_t *low = block + TYPE_INFO[type].bytes - BLOCK / 2;
    fold(codes, BLOCK, low);
    if (code_bits(type) == 5) {
        uint32_t fifths = 0;
        for (size_t i = 0; i < BLOCK; i++)
            fifths |= (uint32_t)(codes[i] >> 4) << i;
        memcpy(low - sizeof fifths, &fifths, sizeof fifths);
    }
}

static void unpack_integers(enum storage_type type, const uint8_t *block, float *values)
{
    const uint8_t *low = block + TYPE_INFO[type].bytes - BLOCK / 2;
    float scale = dtype_load(DTYPE_F16, block, 0);
    float offset =
        has_offset(type) ? dtype_load(DTYPE_F16, block, 1) : -scale * (float)(1 << (code_bits(type) - 1));
    uint32_t fifths = 0;
    if (code_bits(type) == 5)
        memcpy(&fifths, low - sizeof fifths, sizeof fifths);
    for (size_t i = 0; i < BLOCK; i++)
        values[i] = type == TYPE_Q8_0
                        ? scale * (float)(int8_t)block[HALF + i]
                        : scale * (float)(folded(low, BLOCK, i) | (fifths >> i & 1) << 4) + offset;
}

/* Gives a group's scale as a code without a sign, which ggml's lack. It goes into the group's codes instead.
 */
static uint8_t read_fp4_group(const struct rows *rows, size_t row, size_t column, uint8_t codes[FP4_GROUP])
{
    size_t place = row * format_groups(&rows->format, rows->columns) + column / FP4_GROUP;
    uint8_t scale = column < rows->columns ? rows->scales[place] : 0;
    read_codes(rows, row, column, FP4_GROUP, codes);
    for (size_t i = 0; scale >> 7 && i < FP4_GROUP; i++)
        codes[i] ^= SIGN;
    return smaller(scale & 0x7f, LARGEST_E4M3);
}

static void pack_nvfp4(const struct rows *rows, size_t row, size_t column, uint8_t *block)
{
    for (size_t group = 0; group < 4; group++) {
        uint8_t codes[FP4_GROUP];
        block[group] = read_fp4_group(rows, row, column + group * FP4_GROUP, codes);
        fold(codes, FP4_GROUP, block + 4 + group * FP4_GROUP / 2);
    }
}

static void pack_mxfp4(const struct rows *rows, size_t row, size_t column, uint8_t *block)
{
    uint8_t codes[BLOCK];
    block[0] = rows->scales[row * format_groups(&rows->format, rows->columns) + column / BLOCK];
    read_codes(rows, row, column, BLOCK, codes);
    fold(codes, BLOCK, block + 1);
}

/* Twice an E2M1 value is a whole number up to 12, so six bits hold it, and twice that too. An E4M3 scale has
 * four significant bits. With a unit that is a power of two, the five octaves from the largest scale down are
 * therefore exact. Smaller ones round, where that matters least. */
static void pack_q6(const struct rows *rows, size_t row, size_t column, uint8_t *block)
{
    enum { GROUPS = Q6_ITEMS / FP4_GROUP, LEAST_EXPONENT = -14 }; /* some GPUs flush smaller F16 to zero */
    uint8_t codes[Q6_ITEMS], scales[GROUPS], largest = 1;
    for (size_t group = 0; group < GROUPS; group++) {
        scales[group] = read_fp4_group(rows, row, column + group * FP4_GROUP, codes + group * FP4_GROUP);
        largest = larger(largest, scales[group]);
    }
    int exponent = ilogbf(dtype_load(DTYPE_E4M3, &largest, 0)) - 8;
    float unit = ldexpf(1, exponent < LEAST_EXPONENT ? LEAST_EXPONENT : exponent);
    dtype_store(DTYPE_F16, block + Q6_UNIT, 0, unit);
    for (size_t group = 0; group < GROUPS; group++) {
        float units = dtype_load(DTYPE_E4M3, scales, group) / 2 / unit;
        int times = units > INT8_MAX ? 2 : 1;
        block[Q6_SCALES + group] = (uint8_t)(units / (float)times + 0.5f);
        for (size_t i = group * FP4_GROUP; i < (group + 1) * FP4_GROUP; i++)
            codes[i] = Q6_ZERO + times * E2M1_DOUBLED[codes[i]];
    }
    for (size_t half = 0; half < 2; half++) {
        const uint8_t *some = codes + half * 128;
        fold(some, 128, block + half * 64);
        for (size_t i = 0; i < 32; i++)
            block[Q6_HIGH + half * 32 + i] =
                some[i] >> 4 | some[32 + i] >> 4 << 2 | some[64 + i] >> 4 << 4 | some[96 + i] >> 4 << 6;
    }
}

static float q6_value(const uint8_t *block, size_t i)
{
    unsigned high = block[Q6_HIGH + i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3;
    int code = (int)(folded(block + i / 128 * 64, 128, i % 128) | high << 4) - Q6_ZERO;
    return dtype_load(DTYPE_F16, block + Q6_UNIT, 0) *
           (float)((int8_t)block[Q6_SCALES + i / FP4_GROUP] * code);
}

static float fp4_value(enum storage_type type, const uint8_t *block, size_t i)
{
    if (type == TYPE_MXFP4)
        return dtype_load(DTYPE_E8M0, block, 0) / 2 * (float)E2M1_DOUBLED[folded(block + 1, BLOCK, i)];
    size_t group = i / FP4_GROUP, code = folded(block + 4 + group * FP4_GROUP / 2, FP4_GROUP, i % FP4_GROUP);
    return dtype_load(DTYPE_E4M3, block, group) / 2 * (float)E2M1_DOUBLED[code];
}

/* The number that is furthest from zero gets the lowest code. Kernels negate bytes, so -128 stays unused. */
static void quantize_block(enum storage_type type, const float *values, uint8_t *block)
{
    float extreme = 0, lowest = type == TYPE_Q8_0 ? -127 : -8, highest = type == TYPE_Q8_0 ? 127 : 7;
    for (size_t i = 0; i < BLOCK; i++)
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    dtype_store(DTYPE_F16, block, 0, extreme / lowest);
    float scale = dtype_load(DTYPE_F16, block, 0), inverse = scale ? 1 / scale : 0;
    uint8_t codes[BLOCK];
    for (size_t i = 0; i < BLOCK; i++) {
        float code = values[i] * inverse;
        codes[i] = (uint8_t)((code > highest ? highest : code > lowest ? code : lowest) - lowest + 0.5f);
    }
    for (size_t i = 0; type == TYPE_Q8_0 && i < BLOCK; i++)
        block[HALF + i] = codes[i] - 127;
    if (type == TYPE_Q4_0)
        fold(codes, BLOCK, block + HALF);
}

void type_pack(enum storage_type type, const float *values, size_t count, uint8_t *packed)
{
    for (size_t i = 0; i < count; i += TYPE_INFO[type].items, packed += TYPE_INFO[type].bytes) {
        if (type <= TYPE_BF16)
            dtype_store(dtype_of(type), packed, 0, values[i]);
        else
            quantize_block(type, values + i, packed);
    }
}

void type_unpack(enum storage_type type, const uint8_t *packed, size_t count, float *values)
{
    size_t items = TYPE_INFO[type].items;
    for (const float *end = values + count; values < end; values += items, packed += TYPE_INFO[type].bytes) {
        if (type <= TYPE_BF16)
            *values = dtype_load(dtype_of(type), packed, 0);
        else if (type <= TYPE_Q8_0)
            unpack_integers(type, packed, values);
        else
            for (size_t i = 0; i < items; i++)
                values[i] = type == TYPE_Q6_K ? q6_value(packed, i) : fp4_value(type, packed, i);
    }
}

void type_pack_row(enum storage_type type, const struct rows *rows, size_t row, float *values,
                   uint8_t *packed)
{
    const struct format *format = &rows->format;
    size_t columns = type_columns(type, rows->columns), bytes = type_row_bytes(type, columns);
    if (type <= TYPE_BF16 && format_dtype(format) == dtype_of(type) && !format->factored && !format->group) {
        memcpy(packed, rows->codes + row * bytes, bytes);
    } else if (type <= TYPE_BF16 || type == TYPE_Q8_0) {
        rows_decode(rows, row, values);
        memset(values + rows->columns, 0, (columns - rows->columns) * sizeof *values);
        type_pack(type, values, columns, packed);
    } else {
        for (size_t i = 0; i < columns; i += TYPE_INFO[type].items, packed += TYPE_INFO[type].bytes) {
            if (type < TYPE_Q8_0)
                pack_integers(type, rows, row, i, packed);
            else
                (type == TYPE_Q6_K    ? pack_q6
                 : type == TYPE_MXFP4 ? pack_mxfp4
                                      : pack_nvfp4)(rows, row, i, packed);
        }
    }
}

void loss_add(struct loss *loss, enum storage_type type, const struct rows *rows, size_t row,
              const uint8_t *packed, float *values)
{
    size_t columns = type_columns(type, rows->columns);
    float *held = values + columns, factor = type_leaves_factor(type, &rows->format) ? rows->factors[row] : 1;
    rows_decode(rows, row, values);
    type_unpack(type, packed, columns, held);
    for (size_t i = 0; i < rows->columns; i++) {
        double change = held[i] * factor - values[i];
        loss->error += change * change;
        loss->size += (double)values[i] * values[i];
    }
}

double loss_ratio(const struct loss *loss)
{
    return loss->size > 0 && isfinite(loss->error) ? sqrt(loss->error / loss->size) : 0;
}
