/* The operations of generic/plain.c in the NEON of every 64-bit Arm processor, but for dot_quads and
 * BLOCK_VECTORS. */
#pragma once

#include <arm_neon.h>

#include "device/cpu/kernels/prelude.h"

typedef float32x4_t floats;
typedef uint32x4_t words;

enum { LANES = 4, LONE_VECTORS = 8, TILE_VECTORS = 4, TILE_TOKENS = 8, SIGNED_DOTS = true };

/* Before a product this costs nothing, since that takes an element of a register. */
SPECIALISED floats floats_all(float value)
{
    return vdupq_n_f32(value);
}

SPECIALISED floats floats_from_pair(const float *pair, size_t i)
{
    float32x2_t both = vld1_f32(pair);
#ifndef __clang__
    __asm__("" : "+w"(both)); /* or GCC makes two loads of it */
#endif
    return i ? vdupq_lane_f32(both, 1) : vdupq_lane_f32(both, 0);
}

SPECIALISED floats floats_fma(floats a, floats b, floats c)
{
    return vfmaq_f32(c, a, b);
}

/* FMAX and FMIN treat NaN and the sign of zero otherwise. */
SPECIALISED floats floats_greater(floats a, floats b)
{
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

SPECIALISED floats floats_lesser(floats a, floats b)
{
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

SPECIALISED words words_greater(words a, words b)
{
    return (words)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

SPECIALISED int32_t words_largest(words integers)
{
    return vmaxvq_s32((int32x4_t)integers);
}

SPECIALISED int32_t words_total(words integers)
{
    return vaddvq_s32((int32x4_t)integers);
}

SPECIALISED void words_store_bytes(int8_t *to, words integers)
{
    uint8x8_t low = vqtbl1_u8((uint8x16_t)integers, vcreate_u8(0x0c080400));
    memcpy(to, &low, LANES);
}

SPECIALISED floats floats_from_signed(words integers)
{
    return vcvtq_f32_s32((int32x4_t)integers);
}

/* In the low half. */
SPECIALISED uint8x8_t four_bytes(const uint8_t *bytes)
{
    return vcreate_u8(word_at(bytes));
}

SPECIALISED words words_from_bytes(const uint8_t *bytes)
{
    return vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(bytes))));
}

SPECIALISED words words_from_halves(const uint8_t *bytes)
{
    return vmovl_u16((uint16x4_t)vld1_u8(bytes));
}

SPECIALISED floats floats_from_f16(const uint8_t *bytes)
{
    return vcvt_f32_f16((float16x4_t)vld1_u8(bytes));
}

SPECIALISED float16x8_t halves_from_e4m3(uint8x8_t codes)
{
    return (float16x8_t)(vshll_n_s8((int8x8_t)codes, 7) & ~0x4000); /* the sign came twice */
}

SPECIALISED floats floats_from_e4m3(const uint8_t *bytes)
{
    return vcvt_f32_f16(vget_low_f16(halves_from_e4m3(four_bytes(bytes))));
}

SPECIALISED floats floats_from_e4m3_pairs(const uint8_t *bytes, bool low)
{
    uint16x8_t pairs = (uint16x8_t)halves_from_e4m3(vld1_u8(bytes));
    return vcvt_f32_f16((float16x4_t)vget_low_u16(low ? vuzp1q_u16(pairs, pairs) : vuzp2q_u16(pairs, pairs)));
}

SPECIALISED words bytes_field(words bytes, size_t shift, size_t width)
{
    uint8x16_t shifted = (uint8x16_t)bytes >> shift;
    return (words)(shift + width == 8 ? shifted : shifted & vdupq_n_u8((1u << width) - 1));
}

SPECIALISED words bytes_from_e2m1(words codes)
{
    return (words)vqtbl1q_s8((int8x16_t){LIFTED_E2M1} - E2M1_LIFT, (uint8x16_t)codes);
}

SPECIALISED words bytes_look_up(words codes, const uint32_t table[4])
{
    return (words)vqtbl1q_u8((uint8x16_t)vld1q_u32(table), (uint8x16_t)codes);
}

SPECIALISED words words_gather(const uint32_t *table, words places)
{
    return (words){table[places[0]], table[places[1]], table[places[2]], table[places[3]]};
}

/* Before i8mm, both sides of a product are signed. So codes of 8 bits are lowered by 128, */
SPECIALISED int8x16_t signed_quad(words quad, size_t bits)
{
    return (int8x16_t)(bits == 8 ? quad ^ 0x80808080 : quad);
}

/* and this is what their products with 16 activations then lack. */
SPECIALISED int32x4_t lost_to_signs(int8x16_t x, size_t bits)
{
    return bits == 8 ? vdupq_n_s32(vaddlvq_s8(x)) << 7 : vdupq_n_s32(0);
}
