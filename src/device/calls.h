/* What a kind of device implements. Its own device and program begin with the structs below, and device.h
 * says what each call does. */
#pragma once

#include "device/device.h"

struct device_calls {
    void (*free)(struct device *device);
    bool (*load)(struct device *device, const struct part *part);
    struct limits (*measure)(const struct device *device); /* may be NULL */
    struct program *(*create_program)(struct device *device, const struct part *part,
                                      const struct capacity *capacity, const struct program *twin);
    void (*free_program)(struct program *program);
    bool (*start)(struct program *program, const struct step *step);
    bool (*advance)(struct program *program, struct exchange *exchange);
    bool (*move_cache)(struct program *program, const yoke_array *array, const struct run *run, void *records,
                       bool inwards);
    bool (*refresh)(struct device *device); /* may be NULL */
};

struct device {
    const struct device_calls *calls;
    struct device_facts facts;
};

struct program {
    const struct device_calls *calls;
    float *input, *output;
    program_observer *observer;
    void *context;
};

static inline enum reach reach_of(const yoke_array *cache)
{
    return cache->kv_cache.window ? REACH_WINDOW : REACH_ALL;
}

/* The figure to which an operation's cache adds. */
static inline size_t *cache_share(struct footprint *footprint, const yoke_array *array)
{
    return array->operation == OP_KV_WRITE ? &footprint->page[reach_of(array)] : &footprint->slot;
}

/* By how much a weight that takes `held` bytes has grown. */
static inline size_t growth_of(const struct weight *weight, size_t held)
{
    size_t stored = weight_matrices(weight) * weight_matrix_bytes(weight);
    return larger(held, stored) - stored;
}
