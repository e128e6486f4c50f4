/* Multiply-adds that take BF16 as it lies, and round as those of F32 do. BFDOT and BFMMLA do more at once,
 * but they round to odd, so they cannot give the bits of the other sets. */
#include "device/cpu/arm/neon.h"

#include "device/cpu/kernels/pairs.h"

/* Widening to F32 makes the subnormal codes normal, and the high half then holds every bit. */
SPECIALISED words bf16_from_e4m3(const uint8_t *bytes)
{
    float16x8_t halves = halves_from_e4m3(vld1_u8(bytes));
    return (words)vuzp2q_u16((uint16x8_t)vcvt_f32_f16(vget_low_f16(halves)),
                             (uint16x8_t)vcvt_high_f32_f16(halves));
}

/* The element must be in one of the first 16 registers, which GCC 12's intrinsics forget. */
SPECIALISED floats dot_pairs(floats sum, words weights, uint32_t x)
{
#ifdef __clang__
    floats pair = {float_from_bits(x)}; /* its constraint takes only whole vectors */
#else
    float pair = float_from_bits(x);
#endif
    __asm__("bfmlalt %0.4s, %1.8h, %2.h[1]" : "+w"(sum) : "w"(weights), "x"(pair));
    __asm__("bfmlalb %0.4s, %1.8h, %2.h[0]" : "+w"(sum) : "w"(weights), "x"(pair));
    return sum;
}

void install_neon_bf16(struct kernels *kernels)
{
    install_pairs(kernels);
}
