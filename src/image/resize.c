#include "image/resize.h"

#include <math.h>

#include "base/memory.h"

enum { FRACTION_BITS = 22 };

static const double RADII[] = {[FILTER_LANCZOS] = 3, [FILTER_BILINEAR] = 1, [FILTER_BICUBIC] = 2};

static double sinc(double x)
{
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double filter_at(enum resize_filter filter, double x)
{
    x = fabs(x);
    if (x >= RADII[filter])
        return 0;
    if (filter == FILTER_LANCZOS)
        return sinc(x) * sinc(x / 3);
    if (filter == FILTER_BILINEAR)
        return 1 - x;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);
}

/* For one axis: each output is a weighted sum of neighbouring inputs. */
struct resampling {
    size_t stride;
    struct tap_range {
        size_t first, count;
    } * ranges;       /* [outputs] */
    int32_t *weights; /* [outputs][stride], in fixed point */
};

static bool resampling_make(struct resampling *resampling, size_t inputs, size_t outputs,
                            enum resize_filter filter)
{
    double scale = (double)inputs / (double)outputs, widening = fmax(scale, 1);
    double radius = RADII[filter] * widening;
    resampling->stride = 2 * (size_t)ceil(radius) + 1;
    if (!(resampling->ranges = allocate(outputs, sizeof *resampling->ranges)) ||
        !(resampling->weights = allocate(outputs * resampling->stride, sizeof *resampling->weights)))
        return false;
    for (size_t output = 0; output < outputs; output++) {
        double centre = ((double)output + 0.5) * scale, total = 0;
        size_t first = (size_t)fmax(centre - radius + 0.5, 0);
        size_t end = smaller((size_t)(centre + radius + 0.5), inputs);
        resampling->ranges[output] = (struct tap_range){first, end - first};
        for (size_t input = first; input < end; input++)
            total += filter_at(filter, ((double)input - centre + 0.5) / widening);
        for (size_t input = first; input < end; input++)
            resampling->weights[output * resampling->stride + input - first] = (int32_t)round(
                filter_at(filter, ((double)input - centre + 0.5) / widening) / total * (1 << FRACTION_BITS));
    }
    return true;
}

static uint8_t rounded(int32_t sum)
{
    sum += 1 << (FRACTION_BITS - 1);
    return sum < 0 ? 0 : smaller(sum >> FRACTION_BITS, UINT8_MAX);
}

static void resample_across(const struct resampling *resampling, const struct bitmap *from, struct bitmap *to)
{
    for (size_t y = 0; y < to->height; y++)
        for (size_t x = 0; x < to->width; x++) {
            const int32_t *weights = resampling->weights + x * resampling->stride;
            const uint8_t *pixel = bitmap_at(from, resampling->ranges[x].first, y);
            int32_t sums[CHANNELS] = {0};
            for (size_t tap = 0; tap < resampling->ranges[x].count; tap++, pixel += CHANNELS)
                for (size_t channel = 0; channel < CHANNELS; channel++)
                    sums[channel] += pixel[channel] * weights[tap];
            for (size_t channel = 0; channel < CHANNELS; channel++)
                bitmap_at(to, x, y)[channel] = rounded(sums[channel]);
        }
}

static void resample_down(const struct resampling *resampling, const struct bitmap *from, struct bitmap *to)
{
    enum { RUN = 1024 };
    size_t size = to->width * CHANNELS;
    for (size_t y = 0; y < to->height; y++)
        for (size_t first = 0; first < size; first += RUN) {
            size_t count = smaller(RUN, size - first);
            int32_t sums[RUN] = {0};
            for (size_t tap = 0; tap < resampling->ranges[y].count; tap++) {
                const uint8_t *line = bitmap_at(from, 0, resampling->ranges[y].first + tap) + first;
                int32_t weight = resampling->weights[y * resampling->stride + tap];
                for (size_t i = 0; i < count; i++)
                    sums[i] += line[i] * weight;
            }
            for (size_t i = 0; i < count; i++)
                bitmap_at(to, 0, y)[first + i] = rounded(sums[i]);
        }
}

/* Changes one side at most. */
static bool resample(const struct bitmap *from, size_t width, size_t height, enum resize_filter filter,
                     struct bitmap *to)
{
    bool across = width != from->width;
    struct resampling resampling = {0};
    bool ok =
        bitmap_create(to, width, height, CHANNELS) &&
        resampling_make(&resampling, across ? from->width : from->height, across ? width : height, filter);
    if (ok)
        (across ? resample_across : resample_down)(&resampling, from, to);
    else
        bitmap_free(to);
    deallocate(resampling.ranges);
    deallocate(resampling.weights);
    return ok;
}

bool bitmap_resize(const struct bitmap *bitmap, size_t width, size_t height, enum resize_filter filter,
                   struct bitmap *resized)
{
    if (width == bitmap->width || height == bitmap->height)
        return resample(bitmap, width, height, filter, resized);
    struct bitmap narrowed;
    *resized = (struct bitmap){0};
    bool ok = resample(bitmap, width, bitmap->height, filter, &narrowed) &&
              resample(&narrowed, width, height, filter, resized);
    bitmap_free(&narrowed);
    return ok;
}
