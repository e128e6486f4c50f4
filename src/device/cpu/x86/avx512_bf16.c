/* Dot products of BF16, for twice the arithmetic of F32. One adds the product of the high halves and then
 * that of the low, rounding after each, so it gives the bits of two multiply-adds unless a sum is subnormal.
 */
#include "device/cpu/x86/avx512.h"

#include "device/cpu/kernels/pairs.h"

SPECIALISED words bf16_from_e4m3(const uint8_t *bytes)
{
    /* The eight subnormal magnitudes, m / 2^17 */
    const __m512i small =
        _mm512_broadcast_i32x4(_mm_setr_epi16(0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860));
    __m512i codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes));
    __m512i normal = _mm512_add_epi16(_mm512_and_si512(_mm512_slli_epi16(codes, 4), _mm512_set1_epi16(0x7f0)),
                                      _mm512_set1_epi16(112 << 7));
    __m512i magnitudes = _mm512_mask_permutexvar_epi16(
        normal, _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78)), codes, small);
    return (words)_mm512_or_si512(magnitudes, _mm512_and_si512(codes, _mm512_set1_epi16(INT16_MIN)));
}

SPECIALISED floats dot_pairs(floats sum, words weights, uint32_t x)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32((int)x));
}

void install_avx512_bf16(struct kernels *kernels)
{
    install_pairs(kernels);
}
