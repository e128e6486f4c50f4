/* What a kind of device implements. Its own device and program begin with the structs below, and device.h
 * says what each call does. */
#pragma once

#include "device/device.h"

struct program_backend {
    struct program *(*create)(struct device *device, const struct subgraph *part,
                              const struct program_settings *settings);
    void (*free)(struct program *program);
    bool (*submit)(struct program *program, const struct submission *submission);
    bool (*sample)(struct program *program, const struct sample_request *requests, size_t *count);
    bool (*wait)(struct program *program, double deadline, bool *done); /* NULL if submitting does the work */
    bool (*move_cache)(struct program *program, const yoke_array *array, const struct seq_chunk *chunk,
                       void *records, bool inwards);
};

struct device_backend {
    void (*free)(struct device *device);
    bool (*load)(struct device *device, const struct subgraph *part);
    const struct program_backend *programs;
    /* These may be NULL. */
    struct roofline (*measure)(struct device *device);
    bool (*refresh)(struct device *device);
    bool (*poll)(struct device *device, bool *busy);
    const struct host_program_backend *host_programs;
};

struct device {
    const struct device_backend *calls;
    struct device_info info;
    int32_t sampled[HEAD_ROWS]; /* by row, where the host samples */
};

struct program {
    struct device *device;
    const struct subgraph *part;
    struct program_settings settings;
    const float *output;
    struct sample samples[HEAD_ROWS];
    program_observer *observer;
    void *context;
};

static inline enum cache_group cache_group_of(const yoke_array *cache)
{
    return cache->kv_cache.window ? CACHE_GROUP_WINDOW : CACHE_GROUP_FULL;
}

/* The figure to which an operation's cache adds. */
static inline size_t *cache_share(struct footprint *footprint, const yoke_array *array)
{
    return array->operation == OP_KV_WRITE ? &footprint->page[cache_group_of(array)] : &footprint->slot;
}

/* How many of a machine's ranks have the same GPU as this one, when they take its GPUs in turn. */
static inline size_t gpu_sharers(size_t local_rank, size_t local_size, size_t gpus)
{
    return divide_up(larger(local_size, 1) - local_rank % gpus, gpus);
}

/* A tenth of a rank's share, up to 4 GiB, is kept for the driver and for what no footprint counts. */
static inline size_t gpu_usable_memory(size_t available, size_t total, size_t sharers)
{
    size_t share = smaller(available, total / sharers);
    return share - smaller(share / 10, (size_t)4 << 30);
}

/* By how much a weight that takes `held` bytes has grown. */
static inline size_t growth_of(const struct weight *weight, size_t held)
{
    size_t stored = weight_matrices(weight) * weight_matrix_bytes(weight);
    return larger(held, stored) - stored;
}
