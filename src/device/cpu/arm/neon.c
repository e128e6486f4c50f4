#include "device/cpu/arm/neon.h"

enum { BLOCK_VECTORS = 1 };

/* Sums in 16 bits, which hold four products of 127 with codes of 6 bits, or two with any signed bytes. Each
 * column of a quad has a sum of its own, and a row's four are added at the end. */
SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    const size_t run = bits <= 6 ? 4 : 2;
    int8x16_t given = vld1q_s8(x);
    int32x4_t total = (int32x4_t)sum + lost_to_signs(given, bits);
    UNROLLED
    for (size_t first = 0; first < 4; first += run) {
        int16x8_t low = {0}, high = {0};
        UNROLLED
        for (size_t i = first; i < first + run; i++) {
            int8x16_t codes = signed_quad(quads[i], bits),
                      four = (int8x16_t)vdupq_n_s32(((int32x4_t)given)[i]);
            low = i == first ? vmull_s8(vget_low_s8(codes), vget_low_s8(four))
                             : vmlal_s8(low, vget_low_s8(codes), vget_low_s8(four));
            high = i == first ? vmull_high_s8(codes, four) : vmlal_high_s8(high, codes, four);
        }
        total +=
            bits <= 5 ? vpaddlq_s16(vpaddq_s16(low, high)) : vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
    }
    return (words)total;
}

#include "device/cpu/kernels/install.h"

void install_neon(struct kernels *kernels)
{
    install_all(kernels);
}
