#include <math.h>

#include "weights/encode.h"

struct affine_params {
    float scale, bias;
};

struct affine_search {
    const struct format *format;
    const float *values;
    float top; /* the largest code */
    struct affine_params best;
    float least_error;
};

static float as_stored(enum dtype dtype, float value)
{
    uint8_t bytes[4];
    dtype_store(dtype, bytes, 0, value);
    return dtype_load(dtype, bytes, 0);
}

static float inverse_of(float scale)
{
    return fabsf(scale) > 0x1p-100f ? 1 / scale : 0;
}

static float nearest_code(float value, float bias, float inverse, float top)
{
    return (at_most(at_least((value - bias) * inverse, 0), top) + 0x1p23f) - 0x1p23f;
}

/* Scores a line, and returns the least-squares line through the codes that it gave. */
static struct affine_params try_line(struct affine_search *search, struct affine_params line)
{
    line.scale = as_stored(search->format->scale, line.scale);
    line.bias = as_stored(search->format->scale, line.bias);
    float inverse = inverse_of(line.scale), count = (float)search->format->group;
    float errors[SUM_PARTS] = {0}, codes[SUM_PARTS] = {0}, squares[SUM_PARTS] = {0};
    float misses[SUM_PARTS] = {0}, products[SUM_PARTS] = {0};
    for (size_t i = 0; i < search->format->group; i += SUM_PARTS)
#pragma GCC unroll 1
        for (size_t part = 0; part < SUM_PARTS; part++) {
            float value = search->values[i + part];
            float code = nearest_code(value, line.bias, inverse, search->top);
            float miss = value - (code * line.scale + line.bias);
            errors[part] += miss * miss;
            codes[part] += code;
            squares[part] += code * code;
            misses[part] += miss;
            products[part] += miss * code;
        }
    if (sum_of_parts(errors) < search->least_error) {
        search->least_error = sum_of_parts(errors);
        search->best = line;
    }
    float mean_code = sum_of_parts(codes) / count, total_miss = sum_of_parts(misses);
    float spread = sum_of_parts(squares) - mean_code * sum_of_parts(codes);
    float slope = spread > 0.25f ? (sum_of_parts(products) - mean_code * total_miss) / spread : 0;
    return (struct affine_params){line.scale + slope, line.bias + total_miss / count - slope * mean_code};
}

void encode_affine(const struct format *format, const float *values, const struct encoded *out)
{
    float low = values[0], high = values[0], top = (float)((1 << format->bits) - 1);
    for (size_t i = 0; i < format->group; i++) {
        low = at_most(values[i], low);
        high = at_least(values[i], high);
    }
    struct affine_search search = {format, values, top, {0, low}, INFINITY};
    /* Code 0 stands at one end or the other, and the far end falls a part of a step in or out. */
    static const float slack[] = {0, 0.4f, -0.4f};
    for (size_t i = 0; i < COUNT_OF(slack); i++) {
        float step = (high - low) / (top + slack[i]);
        try_line(&search, try_line(&search, (struct affine_params){step, low}));
        try_line(&search, try_line(&search, (struct affine_params){-step, high}));
    }
    /* Coarse codes leave the ends furthest from where they belong. */
    struct affine_params line = search.best;
    for (size_t round = format->bits; round < 6; round++)
        line = try_line(&search, line);
    dtype_store(format->scale, out->scale, 0, search.best.scale);
    dtype_store(format->scale, out->offset, 0, search.best.bias);

    float inverse = inverse_of(search.best.scale);
    for (size_t first = 0; first < format->group; first += 8) {
        uint64_t packed = 0;
        for (size_t i = 0; i < 8; i++)
            packed |= (uint64_t)(int)nearest_code(values[first + i], search.best.bias, inverse, top)
                      << (i * format->bits);
        for (size_t byte = 0; byte < format->bits; byte++)
            out->codes[first / 8 * format->bits + byte] = packed >> (8 * byte);
    }
}
