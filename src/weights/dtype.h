/* The types of single numbers in a file. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/floats.h"

enum dtype {
    DTYPE_OTHER, /* one that no weight of ours can have */
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_E4M3,
    DTYPE_E8M0,
    DTYPE_U8,
    DTYPE_U32,
    DTYPE_I32,
    DTYPE_I8,
    DTYPE_I64,
};

/* Names are those of safetensors. */
enum dtype dtype_named(const char *name);
enum dtype dtype_of_torch(const char *name); /* "float32", "float16", and else BF16 */
const char *dtype_name(enum dtype dtype);
size_t dtype_size(enum dtype dtype);

/* F32, F16 or BF16. */
static inline bool dtype_is_float(enum dtype dtype)
{
    return dtype >= DTYPE_F32 && dtype <= DTYPE_BF16;
}

/* Item `index` of a little-endian array at any alignment. The dtype is F32 to U8. */
float dtype_load(enum dtype dtype, const void *array, size_t index);

/* Stores the nearest value, ties to even. The dtype is F32 to E4M3, and E4M3 saturates. */
void dtype_store(enum dtype dtype, void *array, size_t index, float value);

/* The F16 that is an E4M3 value over 256. The code for NaN reads as 480, as it does in mlx. */
static inline uint16_t f16_from_e4m3(uint8_t code)
{
    return (code & 0x80) << 8 | (code & 0x7f) << 7;
}

/* The code of a magnitude in a small float type with `mantissa` bits, whose least normal is 2^`exponent`. */
static inline uint32_t small_float_code(float magnitude, int mantissa, int exponent)
{
    uint32_t bits = float_bits(magnitude), dropped = 23 - mantissa;
    uint32_t least_normal = (uint32_t)(127 + exponent) << 23;
    /* Adding a power of two whose last place is the subnormals' step rounds to that step. */
    uint32_t carrier = least_normal + (dropped << 23);
    uint32_t subnormal = float_bits(magnitude + float_from_bits(carrier)) - carrier;
    uint32_t rounded = bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    return bits < least_normal ? subnormal : (rounded - least_normal + (1u << 23)) >> dropped;
}
