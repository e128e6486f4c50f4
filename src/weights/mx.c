#include <math.h>

#include "weights/encode.h"

enum { LARGEST_GROUP = 32 };

struct small_float {
    int mantissa, exponent; /* bits, and the least normal's power of two */
    float largest;
};

static const struct small_float E2M1 = {1, 0, 6}, E4M3 = {3, -6, 448};

/* How much each value's squared error counts. NVFP4's scales are fine enough to clip the largest value for
 * the sake of the others, which trained models bear worse than plain squared error suggests. */
static void weigh_errors(const struct format *format, const float *magnitudes, float *weights)
{
    float mean_square = 0;
    for (size_t i = 0; i < format->group; i++)
        mean_square += magnitudes[i] * magnitudes[i] / (float)format->group;
    for (size_t i = 0; i < format->group; i++)
        weights[i] = format->scale == DTYPE_E4M3 ? sqrtf(mean_square + magnitudes[i] * magnitudes[i]) : 1;
}

static float error_with(const struct small_float *type, const float *magnitudes, const float *weights,
                        size_t count, float scale)
{
    float inverse = 1 / scale, parts[SUM_PARTS] = {0};
    float least_normal = float_from_bits((uint32_t)(127 + type->exponent) << 23);
    float lift = (float)(1 << (23 - type->mantissa));
    for (size_t i = 0; i < count; i += SUM_PARTS)
#pragma GCC unroll 1
        for (size_t part = 0; part < SUM_PARTS; part++) {
            float exact = magnitudes[i + part] * inverse, held = at_most(exact, type->largest);
            /* The carrier's last place is the type's step at this size, so adding it rounds. */
            float carrier = float_from_bits(float_bits(at_least(held, least_normal)) & 0x7f800000) * lift;
            float miss = (held + carrier) - carrier - exact;
            parts[part] += miss * miss * weights[i + part];
        }
    return sum_of_parts(parts);
}

/* The codes of the scales worth trying, given the scale that would map the largest value to the largest
 * code. Larger ones often win for E2M1, whose top step, from 4 to 6, is its coarsest. */
static void choose_candidates(enum dtype dtype, float fitting, int *first, int *last)
{
    if (dtype == DTYPE_E4M3) {
        int nearest = (int)smaller(small_float_code(fitting, 3, -6), 0x7e);
        *first = nearest > 3 ? nearest - 2 : 1;
        *last = (int)smaller(nearest + 6, 0x7e);
    } else {
        *first = (int)larger(float_bits(fitting) >> 23, 1);
        *last = *first + 1;
    }
}

void encode_mx(const struct format *format, const float *values, float factor, const struct encoded *out)
{
    const struct small_float *type = format->code == CODE_E2M1 ? &E2M1 : &E4M3;
    float magnitudes[LARGEST_GROUP] = {0}, weights[LARGEST_GROUP] = {0}, largest = 0;
    for (size_t i = 0; i < format->group; i++)
        magnitudes[i] = fabsf(values[i]) / factor;
    for (size_t i = 0; i < format->group; i++)
        largest = at_least(magnitudes[i], largest);
    weigh_errors(format, magnitudes, weights);

    int first, last;
    choose_candidates(format->scale, largest / type->largest, &first, &last);
    double least_error = INFINITY;
    float best = 1;
    for (int candidate = first; candidate <= last; candidate++) {
        uint8_t code = candidate;
        float scale = dtype_load(format->scale, &code, 0);
        double error = (double)error_with(type, magnitudes, weights, format->group, scale) * scale * scale;
        if (candidate == first || error < least_error) {
            least_error = error;
            best = scale;
            *out->scale = code;
        }
    }

    uint8_t codes[LARGEST_GROUP] = {0};
    float inverse = 1 / best;
    for (size_t i = 0; i < format->group; i++)
        codes[i] =
            (float_bits(values[i]) >> 31) << (format->bits - 1) |
            small_float_code(at_most(magnitudes[i] * inverse, type->largest), type->mantissa, type->exponent);
    for (size_t i = 0; i < format->group * format->bits / 8; i++)
        out->codes[i] = format->bits == 8 ? codes[i] : codes[2 * i] | codes[2 * i + 1] << 4;
}
