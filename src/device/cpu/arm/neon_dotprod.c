/* Dot products of bytes. Each takes its four activations from a register of 16. */
#include "device/cpu/arm/neon.h"

enum { BLOCK_VECTORS = 2 };

SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    int8x16_t given = vld1q_s8(x);
    int32x4_t total = (int32x4_t)sum + lost_to_signs(given, bits);
    total = vdotq_laneq_s32(total, signed_quad(quads[0], bits), given, 0);
    total = vdotq_laneq_s32(total, signed_quad(quads[1], bits), given, 1);
    total = vdotq_laneq_s32(total, signed_quad(quads[2], bits), given, 2);
    return (words)vdotq_laneq_s32(total, signed_quad(quads[3], bits), given, 3);
}

#include "device/cpu/kernels/blocks.h"

void install_neon_dotprod(struct kernels *kernels)
{
    install_blocks(kernels);
}
