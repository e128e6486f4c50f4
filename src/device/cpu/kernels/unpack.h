/* Reads vectors out of a panel. `row` is the first of a vector's rows. */
#pragma once

/* Enough sums at once to keep any processor's multipliers busy. */
enum { CHAINS = 12 };

SPECIALISED void prefetch(const uint8_t *start, size_t size)
{
    UNROLLED
    for (size_t line = 0; line < size; line += LINE)
        __builtin_prefetch(start + line);
}

SPECIALISED floats floats_load(const void *from)
{
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

SPECIALISED void floats_store(float *to, floats vector)
{
    memcpy(to, &vector, sizeof vector);
}

SPECIALISED words words_load(const void *from)
{
    words vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

SPECIALISED words floats_bits(floats vector)
{
    return words_load(&vector);
}

SPECIALISED floats floats_from_bits(words bits)
{
    return floats_load(&bits);
}

SPECIALISED floats load_numbers(enum dtype dtype, const uint8_t *numbers, size_t index)
{
    switch (dtype) {
    case DTYPE_F32:
        return floats_load(numbers + 4 * index);
    case DTYPE_F16:
        return floats_from_f16(numbers + 2 * index);
    case DTYPE_BF16:
        return floats_from_bits(words_from_halves(numbers + 2 * index) << 16);
    case DTYPE_E4M3:
        return floats_from_e4m3(numbers + index);
    default:
        return floats_from_bits(words_from_bytes(numbers + index) << 23);
    }
}

/* A column of the float codes that start at `codes`, with an even column. */
SPECIALISED floats load_float_codes(enum code code, const uint8_t *codes, size_t column, size_t row)
{
    size_t pair = column / 2 * PANEL + row;
    switch (code) {
    case CODE_BF16:
        return floats_from_bits(column % 2 ? words_load(codes + 4 * pair) << 16
                                           : words_load(codes + 4 * pair) & 0xffff0000);
    case CODE_E4M3:
        return floats_from_e4m3_pairs(codes + 2 * pair, column % 2);
    default:
        return load_numbers(code == CODE_F32 ? DTYPE_F32 : DTYPE_F16, codes, column * PANEL + row);
    }
}

/* `half` is 1 for the second 16 columns of a block. */
SPECIALISED floats load_scales(const struct format *format, const uint8_t *segment, size_t half, size_t row)
{
    if (!format->group)
        return floats_all(1);
    return load_numbers(format->scale, segment, (format->group < BLOCK ? half * PANEL : 0) + row);
}

SPECIALISED floats float_code_scales(const struct format *format, const uint8_t *segment, size_t row)
{
    return format->shared_scales ? floats_all(dtype_load(format->scale, segment, 0))
                                 : load_scales(format, segment, 0, row);
}

SPECIALISED floats load_offsets(const struct weight_layout *layout, const uint8_t *segment, size_t row,
                                floats scales)
{
    const uint8_t *offsets = segment + layout->scale_bytes;
    switch (layout->format.offset) {
    case OFFSET_BIAS:
        return load_numbers(layout->format.scale, offsets, row);
    case OFFSET_POINT:
        return -scales * floats_from_signed(words_from_bytes(offsets + row));
    default:
        return -scales * floats_all((float)(1 << (layout->format.bits - 1)));
    }
}

/* The codes of a quad, one in each byte. E2M1 gives twice its value, lifted unless SIGNED_DOTS. */
SPECIALISED words load_quad(enum code code, size_t bits, const uint8_t *block, size_t quad, size_t row)
{
    words codes = {0};
    size_t done = 0;
    UNROLLED
    for (size_t plane = 0; plane < 4; plane++) {
        size_t width = 8 >> plane;
        if (!(bits & width))
            continue;
        words word = words_load(block + ((done + quad * width / 8) * PANEL + row) * sizeof(uint32_t));
        codes |= bytes_field(word, quad * width % 8, width) << done;
        done += width;
    }
    return code == CODE_E2M1 ? bytes_from_e2m1(codes) : codes;
}
