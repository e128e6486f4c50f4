#include "device/gpu/metal/metal.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/system.h"
#include "device/backend.h"
#include "device/gpu/embedded.h"
#include "device/gpu/kernel_table.h"
#include "device/gpu/metal/command_buffers.h"
#include "device/gpu/metal/compiler.h"

/* As in the architecture's name, "applegpu_g17s". Older GPUs run matmul2d too, but gain nothing. */
enum { FIRST_GENERATION_WITH_ACCELERATORS = 17 };

struct metal_runtime {
    struct gpu_runtime runtime;
    objc_id device, residency;
    pthread_mutex_t residency_lock;
    struct command_buffers commands;
    struct gpu_buffer *zeros;
    bool system_coherence;
    _Atomic(struct gpu_kernel *) kernels;
};

static struct command_buffers *commands_of(struct gpu_runtime *runtime)
{
    return &((struct metal_runtime *)runtime)->commands;
}

/* Gives a buffer another handle, or none. The residency set keeps its memory wired between steps. */
static void replace_handle(struct metal_runtime *self, struct metal_buffer *own, objc_id handle)
{
    if (own->handle)
        command_buffers_drain(&self->commands);
    void *pool = objc.push_pool();
    pthread_mutex_lock(&self->residency_lock);
    if (own->handle)
        SEND_WITH(self->residency, remove_allocation, own->handle);
    if (handle)
        SEND_WITH(self->residency, add_allocation, handle);
    SEND(self->residency, commit);
    SEND(self->residency, request_residency);
    pthread_mutex_unlock(&self->residency_lock);
    SEND(own->handle, release);
    objc.pop_pool(pool);
    own->handle = handle;
}

/* The memory is our own mapping, and a handle covers its start. So a KV cache grows without being copied. */
static bool commit(struct gpu_runtime *runtime, struct gpu_buffer *buffer, size_t size)
{
    struct metal_runtime *self = (struct metal_runtime *)runtime;
    struct metal_buffer *own = (struct metal_buffer *)buffer;
    size_t length = round_up(larger(size, 1), sysconf(_SC_PAGESIZE));
    if (length <= buffer->committed)
        return true;
    if (length > runtime->largest_buffer)
        return failure("Metal allows a buffer at most %.3g GB", (double)runtime->largest_buffer / 1e9);
    objc_id handle = SEND_WITH(self->device, new_buffer, own->memory.data, length,
                               METAL_RESOURCE_STORAGE_MODE_SHARED, NULL);
    if (!handle)
        return objc_failure("make a buffer", NULL);
    replace_handle(self, own, handle);
    buffer->committed = length;
    return true;
}

static void release(struct gpu_runtime *runtime, struct gpu_buffer *buffer)
{
    struct metal_buffer *own = (struct metal_buffer *)buffer;
    struct saved_error saved = error_save();
    replace_handle((struct metal_runtime *)runtime, own, NULL);
    region_unmap(&own->memory);
    free(own);
    error_restore(&saved);
}

static struct gpu_buffer *allocate_buffer(struct gpu_runtime *runtime, enum gpu_memory memory, size_t size)
{
    struct metal_buffer *own = allocate(1, sizeof *own);
    if (!own || !region_map(&own->memory, round_up(larger(size, 1), sysconf(_SC_PAGESIZE)), false)) {
        free(own);
        return NULL;
    }
    own->buffer =
        (struct gpu_buffer){memory, size, .host = memory == GPU_MEMORY_HOST ? own->memory.data : NULL};
    if (memory == GPU_MEMORY_RESERVED || commit(runtime, &own->buffer, size))
        return &own->buffer;
    release(runtime, &own->buffer);
    return NULL;
}

static char *memory_of(struct gpu_view view)
{
    return (char *)((const struct metal_buffer *)view.buffer)->memory.data + view.offset;
}

static bool write_buffer(struct gpu_runtime *runtime, struct gpu_view view, const void *data)
{
    return command_buffers_drain(commands_of(runtime)) && memcpy(memory_of(view), data, view.size);
}

static bool read_buffer(struct gpu_runtime *runtime, struct gpu_view view, void *data)
{
    return command_buffers_drain(commands_of(runtime)) && memcpy(data, memory_of(view), view.size);
}

static struct gpu_kernel *compile(struct gpu_runtime *runtime, const char *name, const char *text)
{
    struct metal_runtime *self = (struct metal_runtime *)runtime;
    struct gpu_kernel *kernel = allocate(1, sizeof *kernel);
    if (!kernel || !(kernel->pipeline = metal_compile(self->device, name, text, self->system_coherence))) {
        free(kernel);
        return NULL;
    }
    kernel->most_threads = SEND(kernel->pipeline, max_threads);
    snprintf(kernel->name, sizeof kernel->name, "%s", name);
    kernel->next = atomic_exchange(&self->kernels, kernel);
    return kernel;
}

static bool launch_kernel(struct gpu_runtime *runtime, const struct gpu_launch *launch)
{
    return command_buffers_launch(commands_of(runtime), launch);
}

static bool gate(struct gpu_runtime *runtime, struct gpu_view word)
{
    return command_buffers_gate(commands_of(runtime), word);
}

static bool timestamp(struct gpu_runtime *runtime, size_t index)
{
    return command_buffers_timestamp(commands_of(runtime), index);
}

static bool flush(struct gpu_runtime *runtime)
{
    return command_buffers_flush(commands_of(runtime));
}

static bool advance(struct gpu_runtime *runtime, struct gpu_progress *progress)
{
    return command_buffers_advance(commands_of(runtime), progress);
}

static bool query(struct gpu_runtime *runtime, bool *idle)
{
    struct gpu_progress progress;
    if (!flush(runtime) || !advance(runtime, &progress))
        return false;
    *idle = progress.completed == progress.flushed;
    return true;
}

static bool elapsed(struct gpu_runtime *runtime, size_t index, double *seconds)
{
    struct command_buffers *commands = commands_of(runtime);
    if (!command_buffers_drain(commands))
        return false;
    *seconds = commands->timestamps[index] - commands->timestamps[0];
    return true;
}

static void free_runtime(struct gpu_runtime *runtime)
{
    struct metal_runtime *self = (struct metal_runtime *)runtime;
    struct saved_error saved = error_save();
    void *pool = objc.push_pool();
    command_buffers_flush(&self->commands);
    if (self->zeros)
        release(runtime, self->zeros);
    command_buffers_free(&self->commands);
    for (struct gpu_kernel *kernel = self->kernels, *next; kernel; kernel = next) {
        next = kernel->next;
        SEND(kernel->pipeline, release);
        free(kernel);
    }
    SEND(self->residency, end_residency);
    SEND(self->residency, release);
    SEND(self->device, release);
    objc.pop_pool(pool);
    pthread_mutex_destroy(&self->residency_lock);
    free(self);
    error_restore(&saved);
}

/* A selector that an object lacks raises an exception, which C cannot catch. */
static bool identify(struct metal_runtime *self)
{
    struct gpu_runtime *runtime = &self->runtime;
    const char *name = objc_text(SEND(self->device, name));
    if (!SEND_WITH(self->device, supports_family, METAL_GPU_FAMILY_APPLE7))
        return failure("they need the GPU of an M1 or later, and this is %s", name);
    if (!SEND_WITH(self->device, responds_to, objc.selectors.new_residency_set))
        return failure("they need macOS 15 or later");
    const char *architecture = objc_text(SEND(SEND(self->device, architecture), name));
    const char *system =
        objc_text(SEND(SEND(objc.find_class("NSProcessInfo"), process_info), system_version));
    runtime->has_accelerators = strtol(architecture + strcspn(architecture, "0123456789"), NULL, 10) >=
                                FIRST_GENERATION_WITH_ACCELERATORS;
    snprintf(runtime->name, sizeof runtime->name, "metal, %s", name);
    snprintf(runtime->identity, sizeof runtime->identity, "%s (%s), macOS %s", name, architecture, system);
    return true;
}

static void find_memory(struct metal_runtime *self, size_t sharers)
{
    size_t offered = SEND(self->device, working_set_size), available = offered;
    system_available_memory(&available);
    self->runtime.memory = gpu_usable_memory(available, offered, sharers);
    self->runtime.installed_memory = sharers == 1 && available >= offered ? system_installed_memory() : 0;
    self->runtime.largest_buffer = SEND(self->device, max_buffer_length);
}

static bool create_residency_set(struct metal_runtime *self)
{
    objc_id descriptor = objc_new("MTLResidencySetDescriptor"), error = NULL;
    self->residency = SEND_WITH(self->device, new_residency_set, descriptor, &error);
    SEND(descriptor, release);
    if (!self->residency)
        return objc_failure("make a residency set", error);
    SEND_WITH(self->commands.queue, add_residency_set, self->residency);
    return true;
}

/* The kernels that talk to a running host need a part of the language that Apple may withdraw. */
static void try_system_coherence(struct metal_runtime *self)
{
    struct kernel_table table = {0};
    const struct kernel_entry *entry =
        kernel_table_add(&table, "signal_host", NULL, KERNEL_FILES(transfer_h));
    objc_id pipeline = entry ? metal_compile(self->device, entry->name, entry->text, true) : NULL;
    self->system_coherence = pipeline;
    if (!pipeline)
        snprintf(self->runtime.why_no_flags, sizeof self->runtime.why_no_flags, "%.200s", error_message());
    SEND(pipeline, release);
    kernel_table_free(&table);
}

static bool start(struct metal_runtime *self, size_t sharers)
{
    self->device = objc.create_device();
    pthread_mutex_init(&self->residency_lock, NULL);
    bool has_queue = command_buffers_start(&self->commands, self->device);
    if (!self->device)
        return failure("Metal finds no GPU");
    if (!has_queue || !identify(self) || !create_residency_set(self))
        return false;
    find_memory(self, sharers);
    try_system_coherence(self);
    if (!(self->zeros = allocate_buffer(&self->runtime, GPU_MEMORY_DEVICE, sizeof(uint32_t))))
        return false;
    self->commands.zeros = ((struct metal_buffer *)self->zeros)->handle;
    return true;
}

struct gpu_runtime *metal_create(int number, size_t local_size, bool *present)
{
    static const struct gpu_runtime_backend calls = {
        free_runtime, allocate_buffer, commit,  release,
        write_buffer, read_buffer,     compile, .launch = launch_kernel,
        .gate = gate, timestamp,       query,   elapsed,
        flush,        advance};
    if (!objc_load(present))
        return NULL;
    if (number > 0) {
        error_set("a Mac has one GPU");
        return NULL;
    }
    struct metal_runtime *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    self->runtime = (struct gpu_runtime){&calls, .time_sliced = local_size > 1, .needs_tuning = true};
    void *pool = objc.push_pool();
    bool ok = start(self, larger(local_size, 1));
    objc.pop_pool(pool);
    if (ok)
        return &self->runtime;
    free_runtime(&self->runtime);
    return NULL;
}
