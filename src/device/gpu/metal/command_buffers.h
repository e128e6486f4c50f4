/* Cuts the launches into command buffers, and commits those in order. Buffers are tracked and encoders are
 * serial, so Metal orders all of it.
 *
 * macOS ends a command buffer that waits some seconds for an event. So a gate holds the command buffers
 * behind it on the host, encoded but not committed, and the GPU never waits. */
#pragma once

#include <pthread.h>

#include "base/error.h"
#include "base/memory.h"
#include "device/gpu/metal/objc.h"
#include "device/gpu/runtime.h"

struct metal_buffer {
    struct gpu_buffer buffer;
    struct region memory;
    objc_id handle; /* of the part that is committed, or NULL */
};

struct gpu_kernel {
    objc_id pipeline;
    uint64_t most_threads;
    char name[64];
    struct gpu_kernel *next;
};

struct command_buffers {
    objc_id queue;
    objc_id zeros; /* is bound where a launch has no buffer */

    /* Of the thread that launches */
    struct command_buffer *open;
    objc_id encoder;
    size_t dispatches, blocks;
    const _Atomic uint32_t *next_gate;

    pthread_mutex_t lock; /* for the rest */
    struct command_buffer *first, *last;
    struct gpu_progress progress;
    double *timestamps;
    size_t timestamp_capacity;
    char error[ERROR_CAPACITY]; /* of a command buffer, for good */
};

bool command_buffers_start(struct command_buffers *self, objc_id device);
void command_buffers_free(struct command_buffers *self);

/* As in struct gpu_runtime_backend. */
bool command_buffers_launch(struct command_buffers *self, const struct gpu_launch *launch);
bool command_buffers_gate(struct command_buffers *self, struct gpu_view word);
bool command_buffers_timestamp(struct command_buffers *self, size_t index);
bool command_buffers_flush(struct command_buffers *self);
bool command_buffers_advance(struct command_buffers *self, struct gpu_progress *progress);

/* Waits for all that was flushed, also after a failure, so that its memory can be freed. */
bool command_buffers_drain(struct command_buffers *self);
