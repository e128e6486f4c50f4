/* The CPU as a device, and what it does for the others. */
#pragma once

#include "device/backend.h"

struct device *cpu_create(const struct device_settings *settings, const struct device_traits *traits);
bool cpu_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                   struct footprint *footprint);

/* The items of an array that does not depend on the tokens. Release them with free. */
float *cpu_constant(const yoke_array *array, struct pool *pool);

/* One operation with its memory. If its shape varies, it has so many rows, in whole sequences of that length.
 */
struct lone_operation {
    const yoke_array *array;
    const float *inputs[MOST_INPUTS];
    const float *written[2]; /* for attention: the keys and values of its cache */
    float *out;
    size_t rows, length;
};

/* Computes it outside any program, on a precise device that has loaded its weight. That it takes in its
 * fast form. */
bool cpu_compute(struct device *device, const struct lone_operation *operation);
