/* What a target gives the GPU device: memory, a compiler, and one queue that runs kernels in order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "device/gpu/kernels/arguments.h"

enum gpu_memory {
    GPU_MEMORY_DEVICE,
    GPU_MEMORY_RESERVED, /* only addresses, until it is committed */
    GPU_MEMORY_HOST,     /* zeroed, and seen by both sides while kernels run */
};

struct gpu_buffer {
    enum gpu_memory memory;
    size_t size, committed;
    uint64_t address; /* for kernels, where a runtime passes them addresses */
    void *host;       /* of GPU_MEMORY_HOST */
};

/* All of a buffer that a kernel may touch. */
struct gpu_view {
    const struct gpu_buffer *buffer; /* NULL for one that it does not use */
    size_t offset, size;
};

struct gpu_kernel;
struct gpu_graph;

struct gpu_launch {
    struct gpu_kernel *kernel;
    uint32_t grid[3], threads; /* threads in a block: whole warps */
    size_t outputs;            /* the kernel writes only to so many of the first buffers */
    struct gpu_view buffers[MOST_KERNEL_BUFFERS];
    uint32_t arguments[MOST_KERNEL_ARGUMENTS];
    struct gpu_view halt; /* the kernel does nothing while this word is not 0 */
};

struct gpu_runtime {
    const struct gpu_runtime_backend *calls;
    char name[128];
    char identity[256];      /* of the hardware, driver and compiler; empty if it needs no self-test */
    size_t memory;           /* that this rank may fill; 0 if it is the machine's */
    bool time_sliced;        /* it is shared with other ranks, so a kernel that spins would hold them up */
    bool in_software;        /* it needs the processors that a spinning host would take */
    double spin_seconds;     /* about what a turn of a kernel's spinning takes; 0 until it is measured */
    size_t largest_buffer;   /* 0 if there is no such limit */
    size_t installed_memory; /* as in struct device_info */
    bool needs_tuning, has_accelerators;
    char why_no_flags[256]; /* why a running kernel and the host cannot share memory; empty if they may */
};

/* Counts of command buffers. */
struct gpu_progress {
    uint64_t flushed, committed, completed;
};

/* Any thread may call these. Those that add to the queue or look at it are called by one thread at a time. A
 * call that fails names the cause, and after a device is lost all calls fail. */
struct gpu_runtime_backend {
    void (*free)(struct gpu_runtime *runtime); /* with its kernels */

    /* These may wait for the queue, which must not be waiting for the caller. */
    struct gpu_buffer *(*allocate)(struct gpu_runtime *runtime, enum gpu_memory memory, size_t size);
    bool (*commit)(struct gpu_runtime *runtime, struct gpu_buffer *buffer,
                   size_t size); /* at least so much */
    void (*release)(struct gpu_runtime *runtime, struct gpu_buffer *buffer);
    bool (*write)(struct gpu_runtime *runtime, struct gpu_view view, const void *data);
    bool (*read)(struct gpu_runtime *runtime, struct gpu_view view, void *data);
    /* `text` is in the language of kernels/common.h, and has a kernel of that name. */
    struct gpu_kernel *(*compile)(struct gpu_runtime *runtime, const char *name, const char *text);

    /* A graph is launches that were recorded once, to be replayed for the cost of one. A runtime may
     * lack these two and `replay`. */
    struct gpu_graph *(*record)(struct gpu_runtime *runtime, const struct gpu_launch *launches, size_t count);
    void (*free_graph)(struct gpu_runtime *runtime, struct gpu_graph *graph); /* it may still be queued */

    /* These add to the queue. A gate holds it, with no kernel running, until a word of host memory is not 0.
     */
    bool (*launch)(struct gpu_runtime *runtime, const struct gpu_launch *launch);
    bool (*replay)(struct gpu_runtime *runtime, struct gpu_graph *graph);
    bool (*gate)(struct gpu_runtime *runtime, struct gpu_view word);
    bool (*timestamp)(struct gpu_runtime *runtime, size_t index);

    bool (*query)(struct gpu_runtime *runtime, bool *idle);
    /* From timestamp 0 to another, once the queue is idle. */
    bool (*elapsed)(struct gpu_runtime *runtime, size_t index, double *seconds);

    /* Only in a runtime with command buffers, where stores are sure to be seen only after one has completed.
     * Nothing added need start before the first is called. Any thread may call the second at any time. It
     * commits what an open gate was holding, and must follow the opening. */
    bool (*flush)(struct gpu_runtime *runtime);
    bool (*advance)(struct gpu_runtime *runtime, struct gpu_progress *progress);
};

static inline struct gpu_view view_of(const struct gpu_buffer *buffer)
{
    return (struct gpu_view){buffer, 0, buffer ? buffer->size : 0};
}

static inline struct gpu_view view_within(struct gpu_view view, size_t offset, size_t size)
{
    return (struct gpu_view){view.buffer, view.offset + offset, size};
}

static inline uint64_t view_address(struct gpu_view view)
{
    return view.buffer ? view.buffer->address + view.offset : 0;
}
