/* The kernels in plain C, where a vector has one lane. */
#include "device/cpu/kernels/prelude.h"

typedef float floats;
typedef uint32_t words;

/* LANES in a vector; and how many vectors of rows the kernels hold at once, which registers limit: for
 * integer codes, for floats with one token, and for floats with several. Those go TILE_TOKENS at a time:
 * 4 or 6, or 8 over half the rows. */
enum { LANES = 1, BLOCK_VECTORS = 1, LONE_VECTORS = 8, TILE_VECTORS = 4, TILE_TOKENS = 6 };

/* Whether dot_quads also takes negative bytes, when `bits` is below 8. */
enum { SIGNED_DOTS = false };

SPECIALISED floats floats_all(float value)
{
    return value;
}

/* floats_all(pair[i]), where both of the pair may be read. */
SPECIALISED floats floats_from_pair(const float *pair, size_t i)
{
    return floats_all(pair[i]);
}

/* a * b + c, rounded once. */
SPECIALISED floats floats_fma(floats a, floats b, floats c)
{
    return fmaf(a, b, c);
}

/* These two give `b` unless `a` wins the comparison. */
SPECIALISED floats floats_greater(floats a, floats b)
{
    return a > b ? a : b;
}

SPECIALISED floats floats_lesser(floats a, floats b)
{
    return a < b ? a : b;
}

/* These three take words as signed. The last two work across the lanes. */
SPECIALISED words words_greater(words a, words b)
{
    return (int32_t)a > (int32_t)b ? a : b;
}

SPECIALISED int32_t words_largest(words integers)
{
    return (int32_t)integers;
}

SPECIALISED int32_t words_total(words integers)
{
    return (int32_t)integers;
}

/* The low byte of each. */
SPECIALISED void words_store_bytes(int8_t *to, words integers)
{
    *to = (int8_t)integers;
}

SPECIALISED floats floats_from_signed(words integers)
{
    return (float)(int32_t)integers;
}

SPECIALISED words words_from_bytes(const uint8_t *bytes)
{
    return bytes[0];
}

SPECIALISED words words_from_halves(const uint8_t *bytes)
{
    return bytes[0] | bytes[1] << 8;
}

SPECIALISED floats floats_from_f16(const uint8_t *bytes)
{
    return float_from_f16(words_from_halves(bytes));
}

/* A 256th of the value. */
SPECIALISED floats floats_from_e4m3(const uint8_t *bytes)
{
    return float_from_f16(f16_from_e4m3(bytes[0]));
}

/* The same for the high or the low byte of each pair. */
SPECIALISED floats floats_from_e4m3_pairs(const uint8_t *bytes, bool low)
{
    return floats_from_e4m3(bytes + !low);
}

/* Of each byte, the `width` bits from `shift` up. */
SPECIALISED words bytes_field(words bytes, size_t shift, size_t width)
{
    return bytes >> shift & ((1u << width) - 1) * 0x01010101;
}

/* Twice the value of each byte's code. Without SIGNED_DOTS, that is looked up in LIFTED_E2M1. */
SPECIALISED words bytes_from_e2m1(words codes)
{
    static const uint8_t table[] = {LIFTED_E2M1};
    return look_up_bytes(codes, table);
}

/* The same in any 16 bytes. */
SPECIALISED words bytes_look_up(words codes, const uint32_t table[4])
{
    return look_up_bytes(codes, table);
}

SPECIALISED words words_gather(const uint32_t *table, words places)
{
    return table[places];
}
/* `sum` plus the products of 16 activations with four quads of unsigned bytes below 2^`bits`. */
SPECIALISED words dot_quads(words sum, const words *quads, const int8_t *x, size_t bits)
{
    (void)bits;
    for (int i = 0; i < 16; i++)
        sum += (words)((int)(quads[i / 4] >> i % 4 * 8 & 255) * x[i]);
    return sum;
}

#include "device/cpu/kernels/install.h"

void install_plain(struct kernels *kernels)
{
    install_all(kernels);
}
