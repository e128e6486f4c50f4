#include "device/cpu/x86/avx2.h"

/* Sums in 16 bits, which hold eight products of 127 with codes below 32, and then widens with a weight. */
SPECIALISED words dot_small(const words *quads, size_t shift, uint32_t mask, const int8_t *x)
{
    __m256i sum = _mm256_setzero_si256();
    UNROLLED
    for (size_t i = 0; i < 4; i++) {
        __m256i codes = (__m256i)(quads[i] >> shift & mask);
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, _mm256_set1_epi32((int)word_at(x + 4 * i))));
    }
    return (words)_mm256_madd_epi16(sum, _mm256_set1_epi16((short)(1 << shift)));
}

SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    if (bits <= 5)
        return sum + dot_small(quads, 0, UINT32_MAX, x);
    return sum + dot_small(quads, 0, 0x0f0f0f0f, x) + dot_small(quads, 4, 0x0f0f0f0f, x);
}

#include "device/cpu/body/install.h"

void install_avx2(struct kernels *kernels)
{
    install_all(kernels);
}
