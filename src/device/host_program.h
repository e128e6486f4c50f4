/* A program that the host steps through, from one exchange to the next. The CPU and ggml have these. Training
 * drives them itself, and host_queue.c makes the programs of device.h out of them. */
#pragma once

#include "device/backend.h"

/* Where a program has paused: the host must change these in place before it goes on. */
struct pending_collective {
    float *items; /* [count] to sum, or [ranks][count] to gather */
    size_t count;
    bool gathers;
};

struct host_program {
    const struct host_program_backend *calls;
    float *input, *output; /* [rows, width]. Fill the input before each run: a run may overwrite it */
    program_observer *observer;
    void *context;
};

struct host_program_backend {
    struct host_program *(*create)(struct device *device, const struct subgraph *part,
                                   const struct capacity *capacity, const struct host_program *twin);
    void (*free)(struct host_program *program);
    bool (*start)(struct host_program *program, const struct step *step);
    bool (*advance)(struct host_program *program, struct pending_collective *exchange);
    bool (*move_cache)(struct host_program *program, const yoke_array *array, const struct seq_chunk *chunk,
                       void *records, bool inwards);
};

/* A program with a `twin`, of the same part, pages and slots, uses that one's cache. The part and the twin
 * must outlive it. */
static inline struct host_program *host_program_create(struct device *device, const struct subgraph *part,
                                                       const struct capacity *capacity,
                                                       const struct host_program *twin)
{
    return device->calls->host_programs->create(device, part, capacity, twin);
}

/* Takes NULL too. */
static inline void host_program_free(struct host_program *program)
{
    if (program)
        program->calls->free(program);
}

/* The step must last until the run has ended. */
static inline bool host_program_start(struct host_program *program, const struct step *step)
{
    return program->calls->start(program, step);
}

/* Runs up to the next collective. At the end, that has no items. */
static inline bool host_program_advance(struct host_program *program, struct pending_collective *exchange)
{
    *exchange = (struct pending_collective){0};
    return program->calls->advance(program, exchange);
}
