#include "device/gpu/metal/command_buffers.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"

/* The GPU starts on a command buffer only once it is whole, and the watchdog times each. So one ends after
 * this many dispatches, or with the one that brings it to this many threadgroups. */
enum { MOST_DISPATCHES = 48, MOST_BLOCKS = 1 << 15 };

/* Enough for two steps of the largest models, with a gate at every collective. */
enum { MOST_UNFINISHED = 2048 };

enum binding { BINDING_HALT = MOST_KERNEL_BUFFERS, BINDING_ARGUMENTS };

static const double DRAIN_SECONDS = 300;
enum { NAP_NANOSECONDS = 50000 };

struct command_buffer {
    objc_id handle;
    const _Atomic uint32_t *gate; /* that comes before it, or NULL */
    size_t timestamp;             /* that its end gives, or 0 */
    bool committed;
    struct command_buffer *next;
};

bool command_buffers_start(struct command_buffers *self, objc_id device)
{
    pthread_mutex_init(&self->lock, NULL);
    self->queue = SEND_WITH(device, new_queue, MOST_UNFINISHED);
    return self->queue || objc_failure("make a command queue", NULL);
}

static void free_encoded(struct command_buffer *encoded)
{
    SEND(encoded->handle, release);
    free(encoded);
}

/* Under the lock, as are the next two. Returns whether it has ended. */
static bool has_ended(struct command_buffers *self, const struct command_buffer *encoded)
{
    uint64_t status = SEND(encoded->handle, status);
    if (status == METAL_COMMAND_BUFFER_STATUS_ERROR && !self->error[0]) {
        objc_failure("finish a command buffer", SEND(encoded->handle, error));
        error_copy(self->error);
    }
    if (status == METAL_COMMAND_BUFFER_STATUS_COMPLETED && encoded->timestamp)
        self->timestamps[encoded->timestamp] = SEND(encoded->handle, end_time);
    return status >= METAL_COMMAND_BUFFER_STATUS_COMPLETED;
}

/* After a failure, what was not committed is dropped. */
static void retire(struct command_buffers *self)
{
    for (struct command_buffer *first; (first = self->first); free_encoded(first)) {
        if (first->committed ? !has_ended(self, first) : !self->error[0])
            return;
        self->progress.committed += !first->committed;
        self->progress.completed++;
        self->first = first->next;
    }
}

/* The kernel before a gate closes it, so its word means nothing until that kernel has ended. */
static void commit_ready(struct command_buffers *self)
{
    for (struct command_buffer *encoded = self->first; encoded && !self->error[0]; encoded = encoded->next) {
        if (encoded->committed)
            continue;
        if (encoded->gate && (encoded != self->first || *encoded->gate == 0))
            return;
        SEND(encoded->handle, commit);
        encoded->committed = true;
        self->progress.committed++;
    }
}

bool command_buffers_advance(struct command_buffers *self, struct gpu_progress *progress)
{
    void *pool = objc.push_pool();
    pthread_mutex_lock(&self->lock);
    retire(self);
    commit_ready(self);
    *progress = self->progress;
    bool ok = !self->error[0] || failure("%s", self->error);
    pthread_mutex_unlock(&self->lock);
    objc.pop_pool(pool);
    return ok;
}

bool command_buffers_flush(struct command_buffers *self)
{
    if (self->open) {
        void *pool = objc.push_pool();
        SEND(self->encoder, end_encoding);
        SEND(self->encoder, release);
        objc.pop_pool(pool);
        pthread_mutex_lock(&self->lock);
        *(self->first ? &self->last->next : &self->first) = self->open;
        self->last = self->open;
        self->progress.flushed++;
        pthread_mutex_unlock(&self->lock);
        self->open = NULL;
    }
    return command_buffers_advance(self, &(struct gpu_progress){0});
}

bool command_buffers_drain(struct command_buffers *self)
{
    for (double deadline = clock_now() + DRAIN_SECONDS; clock_now() < deadline;) {
        struct gpu_progress progress;
        bool ok = command_buffers_advance(self, &progress);
        if (progress.completed == progress.flushed)
            return ok;
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
    return failure("the GPU has not finished its work in %.0f s", DRAIN_SECONDS);
}

static bool open_encoder(struct command_buffers *self)
{
    struct command_buffer *encoded = allocate(1, sizeof *encoded);
    if (!encoded)
        return false;
    void *pool = objc.push_pool();
    *encoded =
        (struct command_buffer){SEND(SEND(self->queue, command_buffer), retain), .gate = self->next_gate};
    self->encoder = SEND(SEND_WITH(encoded->handle, encoder, METAL_DISPATCH_TYPE_SERIAL), retain);
    objc.pop_pool(pool);
    if (!self->encoder) {
        free_encoded(encoded);
        return objc_failure("make a command buffer", NULL);
    }
    self->open = encoded;
    self->next_gate = NULL;
    self->dispatches = self->blocks = 0;
    return true;
}

/* A view may start beyond what is committed of its buffer only if the kernel does not touch it. */
static void bind_buffers(const struct command_buffers *self, const struct gpu_launch *launch)
{
    objc_id handles[BINDING_ARGUMENTS];
    uint64_t offsets[BINDING_ARGUMENTS];
    for (size_t i = 0; i < BINDING_ARGUMENTS; i++) {
        struct gpu_view view = i == BINDING_HALT ? launch->halt : launch->buffers[i];
        bool is_there = view.buffer && view.offset < view.buffer->committed;
        handles[i] = is_there ? ((const struct metal_buffer *)view.buffer)->handle : self->zeros;
        offsets[i] = is_there ? view.offset : 0;
    }
    SEND_WITH(self->encoder, set_buffers, handles, offsets, (struct metal_range){0, BINDING_ARGUMENTS});
    SEND_WITH(self->encoder, set_bytes, launch->arguments, sizeof launch->arguments, BINDING_ARGUMENTS);
}

bool command_buffers_launch(struct command_buffers *self, const struct gpu_launch *launch)
{
    const uint32_t *grid = launch->grid;
    if (launch->threads > launch->kernel->most_threads)
        return failure("Metal allows the kernel %s only %d threads, not %u", launch->kernel->name,
                       (int)launch->kernel->most_threads, launch->threads);
    if (!self->open && !open_encoder(self))
        return false;
    SEND_WITH(self->encoder, set_pipeline, launch->kernel->pipeline);
    bind_buffers(self, launch);
    SEND_WITH(self->encoder, dispatch, (struct metal_size){grid[0], grid[1], grid[2]},
              (struct metal_size){launch->threads, 1, 1});
    self->blocks += (size_t)grid[0] * grid[1] * grid[2];
    return (++self->dispatches < MOST_DISPATCHES && self->blocks < MOST_BLOCKS) ||
           command_buffers_flush(self);
}

bool command_buffers_gate(struct command_buffers *self, struct gpu_view word)
{
    self->next_gate = (const _Atomic uint32_t *)((const char *)word.buffer->host + word.offset);
    return command_buffers_flush(self);
}

/* Metal's times are on the host's clock. Where nothing is under way, the time is now. */
bool command_buffers_timestamp(struct command_buffers *self, size_t index)
{
    pthread_mutex_lock(&self->lock);
    bool ok = reserve(&self->timestamps, &self->timestamp_capacity, index + 1, sizeof *self->timestamps);
    if (ok)
        self->timestamps[index] = clock_now();
    struct command_buffer *latest = self->open ? self->open : self->first ? self->last : NULL;
    if (ok && latest)
        latest->timestamp = index;
    pthread_mutex_unlock(&self->lock);
    return ok && command_buffers_flush(self);
}

void command_buffers_free(struct command_buffers *self)
{
    command_buffers_flush(self);
    command_buffers_drain(self);
    SEND(self->queue, release);
    pthread_mutex_destroy(&self->lock);
    free(self->timestamps);
}
