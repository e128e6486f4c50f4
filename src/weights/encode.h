/* Quantisers for one group of finite values. Each tries several scales, and keeps the one with the least
 * squared error. */
#pragma once

#include "weights/format.h"

struct encoded {
    uint8_t *codes, *scale, *offset;
};

void encode_affine(const struct format *format, const float *values, const struct encoded *out);

/* NVFP4, MXFP4 and MXFP8: small floats under a one-byte scale. */
void encode_mx(const struct format *format, const float *values, float factor, const struct encoded *out);

/* Sums run in this many interleaved parts. Compilers may then use vectors without changing a bit, so every
 * machine quantises to the same values. */
enum { SUM_PARTS = 4 };

static inline float sum_of_parts(const float parts[SUM_PARTS])
{
    return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

static inline float at_most(float value, float limit)
{
    return value < limit ? value : limit;
}

static inline float at_least(float value, float limit)
{
    return value > limit ? value : limit;
}
