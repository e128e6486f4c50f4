/* F32, F16 and BF16 as bits. Narrowing rounds to the nearest, ties to even. Loops of these vectorise. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bf16(uint16_t half)
{
    return float_from_bits((uint32_t)half << 16);
}

/* The caller rules out a NaN whose low bits could carry. One that comes from two halves has none. */
static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_bits(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float float_from_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    uint32_t normal = (rest << 13) + ((rest >= 0x7c00 ? 224u : 112u) << 23);
    return float_from_bits(sign | (rest < 0x400 ? float_bits((float)(int32_t)rest * 0x1p-24f) : normal));
}

static inline uint16_t f16_from_float(float value)
{
    uint32_t sign = float_bits(value) >> 16 & 0x8000, rest = float_bits(value) & 0x7fffffff;
    /* The last place of 0.5 is the step of the subnormals, so adding it rounds to that step. */
    uint32_t subnormal = float_bits(float_from_bits(rest) + 0.5f) - float_bits(0.5f);
    uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    uint32_t code = rest < 113u << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : code));
}

static inline bool all_finite(const float *items, size_t count)
{
    int others = 0;
    for (size_t i = 0; i < count; i++)
        others |= !(fabsf(items[i]) <= FLT_MAX);
    return !others;
}
