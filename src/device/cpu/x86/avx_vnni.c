/* Dot products of bytes in 256 bits, which Intel's desktop and laptop processors have without AVX-512. */
#include "device/cpu/x86/avx2.h"

SPECIALISED words words_gather(const uint32_t *table, words places)
{
    return (words)_mm256_i32gather_epi32((const int *)table, (__m256i)places, sizeof *table);
}

SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    (void)bits;
    UNROLLED
    for (size_t i = 0; i < 4; i++)
        sum = (words)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)quads[i],
                                             _mm256_set1_epi32((int)word_at(x + 4 * i)));
    return sum;
}

#include "device/cpu/kernels/blocks.h"

void install_avx_vnni(struct kernels *kernels)
{
    install_blocks(kernels);
}
