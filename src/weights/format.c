#include "weights/format.h"

#include "weights/block_types.h"
#include "weights/encode.h"

const int8_t E2M1_DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static const struct {
    const char *name;
    struct format format;
} targets[] = {
    {"nvfp4", {.code = CODE_E2M1, .bits = 4, .group = 16, .scale = DTYPE_E4M3, .factored = true}},
    {"mxfp4", {.code = CODE_E2M1, .bits = 4, .group = 32, .scale = DTYPE_E8M0}},
    {"mxfp8", {.code = CODE_E4M3, .bits = 8, .group = 32, .scale = DTYPE_E8M0}},
    {"affine2", {.code = CODE_UNSIGNED, .bits = 2, .group = 64, .offset = OFFSET_BIAS}},
    {"affine3", {.code = CODE_UNSIGNED, .bits = 3, .group = 64, .offset = OFFSET_BIAS}},
    {"affine4", {.code = CODE_UNSIGNED, .bits = 4, .group = 64, .offset = OFFSET_BIAS}},
    {"affine5", {.code = CODE_UNSIGNED, .bits = 5, .group = 64, .offset = OFFSET_BIAS}},
    {"affine6", {.code = CODE_UNSIGNED, .bits = 6, .group = 64, .offset = OFFSET_BIAS}},
    {"affine8", {.code = CODE_UNSIGNED, .bits = 8, .group = 64, .offset = OFFSET_BIAS}},
};

struct format format_of_floats(enum dtype dtype)
{
    enum code code = dtype == DTYPE_F32 ? CODE_F32 : dtype == DTYPE_F16 ? CODE_F16 : CODE_BF16;
    return (struct format){.code = code, .bits = 8 * dtype_size(dtype)};
}

bool format_equal(const struct format *a, const struct format *b)
{
    return a->code == b->code && a->bits == b->bits && a->group == b->group && a->scale == b->scale &&
           a->offset == b->offset && a->factored == b->factored && a->shared_scales == b->shared_scales &&
           a->superblocks == b->superblocks;
}

enum dtype format_dtype(const struct format *format)
{
    static const enum dtype dtypes[] = {[CODE_F32] = DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    return format->code <= CODE_BF16 ? dtypes[format->code] : DTYPE_OTHER;
}

bool format_parse(const char *name, struct format *format)
{
    static const char *const groups[] = {"g32", "g64", "g128"};
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        size_t length = strlen(targets[i].name);
        if (strncmp(name, targets[i].name, length) != 0)
            continue;
        *format = targets[i].format;
        if (!name[length])
            return true;
        for (size_t group = 0; format->code == CODE_UNSIGNED && group < COUNT_OF(groups); group++)
            if (strcmp(name + length, groups[group]) == 0) {
                format->group = 32 << group;
                return true;
            }
    }
    return failure("unknown format '%s'; choose nvfp4, mxfp4, mxfp8, or affine with 2, 3, 4, 5, 6 or 8 bits, "
                   "such as affine4",
                   name);
}

const char *format_name(const struct format *format)
{
    if (format->superblocks)
        return superblock_info(format->superblocks)->name;
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        const struct format *target = &targets[i].format;
        if (format->code == target->code && format->bits == target->bits &&
            format->offset == target->offset &&
            (format->code == CODE_UNSIGNED || format->group == target->group))
            return targets[i].name;
    }
    static const char *const others[] = {[CODE_F32] = "f32", "f16", "bf16", "fp8", "fp4"};
    static const char *const integers[] = {[2] = "int2", "int3", "int4", "int5", "int6", [8] = "int8"};
    return format->code == CODE_UNSIGNED ? integers[format->bits] : others[format->code];
}

size_t format_column_unit(const struct format *format)
{
    return format->superblocks ? superblock_info(format->superblocks)->items : larger(format->group, 1);
}

size_t format_groups(const struct format *format, size_t columns)
{
    return format->group ? divide_up(columns, format->group) : 0;
}

size_t format_code_bytes(const struct format *format, size_t columns)
{
    if (format->superblocks)
        return divide_up(columns, format_column_unit(format)) * superblock_info(format->superblocks)->bytes;
    return round_up(columns * format->bits, format->code == CODE_UNSIGNED ? 32 : 8) / 8;
}

size_t format_scale_bytes(const struct format *format, size_t columns)
{
    return format_groups(format, columns) * dtype_size(format->scale);
}

size_t format_offset_bytes(const struct format *format, size_t columns)
{
    if (format->offset == OFFSET_BIAS)
        return format_scale_bytes(format, columns);
    return format->offset == OFFSET_POINT ? format_groups(format, columns) : 0;
}

bool rows_allocate(struct rows *rows, struct arena *arena, const struct format *format, size_t columns)
{
    *rows = (struct rows){
        .format = *format,
        .columns = columns,
        .codes = arena_allocate(arena, BATCH_ROWS, format_code_bytes(format, columns)),
        .scales = arena_allocate(arena, BATCH_ROWS, format_scale_bytes(format, columns)),
        .offsets = arena_allocate(arena, BATCH_ROWS, format_offset_bytes(format, columns)),
    };
    for (size_t row = 0; row < BATCH_ROWS; row++)
        rows->factors[row] = 1;
    return rows->codes && rows->scales && rows->offsets;
}

static void decode_codes(const struct format *format, const uint8_t *codes, size_t columns, float *values)
{
    switch (format->code) {
    case CODE_BF16: /* apart, because quantising while loading waits for it */
        for (size_t i = 0; i < columns; i++)
            values[i] = float_from_bits((uint32_t)(codes[2 * i] | codes[2 * i + 1] << 8) << 16);
        break;
    case CODE_E2M1:
        for (size_t i = 0; i < columns; i++)
            values[i] = 0.5f * E2M1_DOUBLED[code_at(codes, i, 4)];
        break;
    case CODE_SUPERBLOCKS:
        superblocks_decode(format->superblocks, codes, columns, values);
        break;
    case CODE_UNSIGNED:
        for (size_t i = 0; i < columns; i++)
            values[i] = (float)code_at(codes, i, format->bits);
        break;
    default:
        for (size_t i = 0; i < columns; i++)
            values[i] = dtype_load(format->code == CODE_E4M3 ? DTYPE_E4M3 : format_dtype(format), codes, i);
    }
}

float rows_scale(const struct rows *rows, size_t row, size_t group, float *offset)
{
    const struct format *format = &rows->format;
    size_t index = row * format_groups(format, rows->columns) + group;
    float scale = dtype_load(format->scale, rows->scales, index);
    *offset = format->offset == OFFSET_BIAS     ? dtype_load(format->scale, rows->offsets, index)
              : format->offset == OFFSET_MIDDLE ? -scale * (float)(1 << (format->bits - 1))
              : format->offset == OFFSET_POINT  ? -scale * rows->offsets[index]
                                                : 0;
    return scale;
}

void rows_decode(const struct rows *rows, size_t row, float *values)
{
    const struct format *format = &rows->format;
    size_t columns = rows->columns, groups = format_groups(format, columns);
    decode_codes(format, rows->codes + row * format_code_bytes(format, columns), columns, values);
    for (size_t group = 0; group < groups; group++) {
        float offset, scale = rows_scale(rows, row, group, &offset);
        for (size_t i = group * format->group; i < smaller((group + 1) * format->group, columns); i++)
            values[i] = values[i] * scale + offset;
    }
    for (size_t i = 0; format->factored && i < columns; i++)
        values[i] *= rows->factors[row];
}

void rows_encode(struct rows *rows, size_t row, const float *values)
{
    const struct format *format = &rows->format;
    size_t columns = rows->columns, groups = format_groups(format, columns);
    uint8_t *codes = rows->codes + row * format_code_bytes(format, columns);
    for (size_t i = 0; groups == 0 && i < columns; i++)
        dtype_store(format_dtype(format), codes, i, values[i]);
    for (size_t group = 0; group < groups; group++) {
        size_t place = (row * groups + group) * dtype_size(format->scale);
        struct encoded encoded = {codes + group * format->group * format->bits / 8, rows->scales + place,
                                  format->offset ? rows->offsets + place : NULL};
        if (format->code == CODE_UNSIGNED)
            encode_affine(format, values + group * format->group, &encoded);
        else
            encode_mx(format, values + group * format->group, rows->factors[row], &encoded);
    }
}
