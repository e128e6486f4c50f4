#include "device/gpu/cuda/cuda.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "device/backend.h"
#include "device/gpu/cuda/driver.h"
#include "device/gpu/cuda/nvrtc.h"

enum { OLDEST_CAPABILITY = 80 };

struct gpu_kernel {
    void *module, *function;
    struct gpu_kernel *next;
};

struct cuda_buffer {
    struct gpu_buffer buffer;
    size_t *mapping_ends; /* of reserved memory, since each mapping must be undone alone */
    size_t mapping_count, mapping_capacity;
};

struct cuda_runtime {
    struct gpu_runtime runtime;
    int device;
    void *context, *stream;
    char architecture[16];
    size_t granularity;
    _Atomic(struct gpu_kernel *) kernels;
    void **events;
    size_t event_count, event_capacity;
};

/* Any thread may call, so each call makes the context current. Gives NULL after a failure. */
static struct cuda_runtime *enter(struct gpu_runtime *runtime)
{
    struct cuda_runtime *self = (struct cuda_runtime *)runtime;
    return CUDA(cuCtxSetCurrent, self->context) ? self : NULL;
}

static struct cuda_allocation_properties properties_of(const struct cuda_runtime *self)
{
    return (struct cuda_allocation_properties){CUDA_ALLOCATION_PINNED,
                                               .location = {CUDA_LOCATION_DEVICE, self->device}};
}

/* Letting go cannot fail in a way that anyone could mend, and must keep the thread's error. */
static void release(struct gpu_runtime *runtime, struct gpu_buffer *buffer)
{
    const struct cuda_runtime *self = (struct cuda_runtime *)runtime;
    struct cuda_buffer *own = (struct cuda_buffer *)buffer;
    cuda.cuCtxSetCurrent(self->context);
    for (size_t i = 0, start = 0; i < own->mapping_count; start = own->mapping_ends[i++])
        cuda.cuMemUnmap(buffer->address + start, own->mapping_ends[i] - start);
    if (buffer->host)
        cuda.cuMemFreeHost(buffer->host);
    else if (buffer->address && buffer->memory == GPU_MEMORY_RESERVED)
        cuda.cuMemAddressFree(buffer->address, round_up(larger(buffer->size, 1), self->granularity));
    else if (buffer->address)
        cuda.cuMemFree(buffer->address);
    free(own->mapping_ends);
    free(own);
}

static bool obtain(const struct cuda_runtime *self, struct gpu_buffer *buffer, cuda_address *address)
{
    size_t size = larger(buffer->size, 1);
    switch (buffer->memory) {
    case GPU_MEMORY_DEVICE:
        return CUDA(cuMemAlloc, address, size);
    case GPU_MEMORY_RESERVED:
        return CUDA(cuMemAddressReserve, address, round_up(size, self->granularity), 0, 0, 0);
    case GPU_MEMORY_HOST:
        break;
    }
    if (!CUDA(cuMemHostAlloc, &buffer->host, size, CUDA_HOST_MAPPED))
        return false;
    memset(buffer->host, 0, size);
    return CUDA(cuMemHostGetDevicePointer, address, buffer->host, 0);
}

static struct gpu_buffer *allocate_buffer(struct gpu_runtime *runtime, enum gpu_memory memory, size_t size)
{
    const struct cuda_runtime *self = enter(runtime);
    struct cuda_buffer *own = self ? allocate(1, sizeof *own) : NULL;
    cuda_address address = 0;
    if (!own)
        return NULL;
    own->buffer = (struct gpu_buffer){memory, size, .committed = memory == GPU_MEMORY_RESERVED ? 0 : size};
    if (!obtain(self, &own->buffer, &address)) {
        release(runtime, &own->buffer);
        return NULL;
    }
    own->buffer.address = address;
    return &own->buffer;
}

static bool commit(struct gpu_runtime *runtime, struct gpu_buffer *buffer, size_t size)
{
    struct cuda_buffer *own = (struct cuda_buffer *)buffer;
    const struct cuda_runtime *self = enter(runtime);
    if (!self || !reserve(&own->mapping_ends, &own->mapping_capacity, own->mapping_count + 1, sizeof(size_t)))
        return false;
    if (size <= buffer->committed)
        return true;
    size_t end = round_up(size, self->granularity), added = end - buffer->committed;
    cuda_address start = buffer->address + buffer->committed;
    struct cuda_allocation_properties properties = properties_of(self);
    cuda_allocation allocation;
    if (!CUDA(cuMemCreate, &allocation, added, &properties, 0))
        return false;
    bool mapped = CUDA(cuMemMap, start, added, 0, allocation, 0);
    cuda.cuMemRelease(allocation); /* the memory lasts until it is unmapped */
    if (!mapped)
        return false;
    if (!CUDA(cuMemSetAccess, start, added,
              &(struct cuda_access){properties.location, CUDA_ACCESS_READ_WRITE}, 1)) {
        cuda.cuMemUnmap(start, added);
        return false;
    }
    buffer->committed = own->mapping_ends[own->mapping_count++] = end;
    return true;
}

/* These two use the default stream, which ours waits for. */
static bool write_buffer(struct gpu_runtime *runtime, struct gpu_view view, const void *data)
{
    return enter(runtime) && CUDA(cuMemcpyHtoD, view_address(view), data, view.size);
}

static bool read_buffer(struct gpu_runtime *runtime, struct gpu_view view, void *data)
{
    return enter(runtime) && CUDA(cuMemcpyDtoH, data, view_address(view), view.size);
}

static struct gpu_kernel *compile(struct gpu_runtime *runtime, const char *name, const char *text)
{
    struct cuda_runtime *self = enter(runtime);
    struct gpu_kernel *kernel = self ? allocate(1, sizeof *kernel) : NULL;
    if (!kernel)
        return NULL;
    kernel->next = atomic_exchange(&self->kernels, kernel);
    struct buffer cubin = {0};
    bool ok = nvrtc_compile_cached(name, text, self->architecture, &cubin) &&
              CUDA(cuModuleLoadData, &kernel->module, cubin.data) &&
              CUDA(cuModuleGetFunction, &kernel->function, kernel->module, name);
    buffer_free(&cubin);
    return ok ? kernel : NULL;
}

static struct cuda_parameters parameters_of(const struct gpu_launch *launch)
{
    struct cuda_parameters parameters = {.halt = view_address(launch->halt)};
    for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++)
        parameters.buffers[i] = view_address(launch->buffers[i]);
    memcpy(parameters.arguments, launch->arguments, sizeof parameters.arguments);
    return parameters;
}

static bool launch_kernel(struct gpu_runtime *runtime, const struct gpu_launch *launch)
{
    const struct cuda_runtime *self = enter(runtime);
    struct cuda_parameters parameters = parameters_of(launch);
    const uint32_t *grid = launch->grid;
    return self && CUDA(cuLaunchKernel, launch->kernel->function, grid[0], grid[1], grid[2], launch->threads,
                        1, 1, 0, self->stream, (void *[]){&parameters}, NULL);
}

static struct gpu_graph *record(struct gpu_runtime *runtime, const struct gpu_launch *launches, size_t count)
{
    void *graph, *executable = NULL, *node = NULL;
    if (!enter(runtime) || !CUDA(cuGraphCreate, &graph, 0))
        return NULL;
    bool ok = true;
    for (const struct gpu_launch *launch = launches; ok && launch < launches + count; launch++) {
        struct cuda_parameters parameters = parameters_of(launch);
        struct cuda_kernel_node kernel = {launch->kernel->function,
                                          {launch->grid[0], launch->grid[1], launch->grid[2]},
                                          {launch->threads, 1, 1},
                                          .parameters = (void *[]){&parameters}};
        void *previous = node;
        ok = CUDA(cuGraphAddKernelNode, &node, graph, previous ? &previous : NULL, previous != NULL, &kernel);
    }
    ok = ok && CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
    cuda.cuGraphDestroy(graph);
    return ok ? executable : NULL;
}

static void free_graph(struct gpu_runtime *runtime, struct gpu_graph *graph)
{
    cuda.cuCtxSetCurrent(((struct cuda_runtime *)runtime)->context);
    cuda.cuGraphExecDestroy(graph);
}

static bool replay(struct gpu_runtime *runtime, struct gpu_graph *graph)
{
    const struct cuda_runtime *self = enter(runtime);
    return self && CUDA(cuGraphLaunch, graph, self->stream);
}

static bool gate(struct gpu_runtime *runtime, struct gpu_view word)
{
    const struct cuda_runtime *self = enter(runtime);
    return self && CUDA(cuStreamWaitValue32, self->stream, view_address(word), 1, CUDA_WAIT_AT_LEAST);
}

static bool timestamp(struct gpu_runtime *runtime, size_t index)
{
    struct cuda_runtime *self = enter(runtime);
    if (!self || !reserve(&self->events, &self->event_capacity, index + 1, sizeof *self->events))
        return false;
    for (; self->event_count <= index; self->event_count++)
        if (!CUDA(cuEventCreate, &self->events[self->event_count], 0))
            return false;
    return CUDA(cuEventRecord, self->events[index], self->stream);
}

static bool query(struct gpu_runtime *runtime, bool *idle)
{
    const struct cuda_runtime *self = enter(runtime);
    if (!self)
        return false;
    int result = cuda.cuStreamQuery(self->stream);
    *idle = result == 0;
    return result == CUDA_NOT_READY || cuda_check(result, "a kernel");
}

static bool elapsed(struct gpu_runtime *runtime, size_t index, double *seconds)
{
    const struct cuda_runtime *self = enter(runtime);
    float milliseconds = 0;
    bool ok = self && CUDA(cuEventElapsedTime, &milliseconds, self->events[0], self->events[index]);
    *seconds = milliseconds / 1e3;
    return ok;
}

static void free_runtime(struct gpu_runtime *runtime)
{
    struct cuda_runtime *self = (struct cuda_runtime *)runtime;
    if (self->context)
        cuda.cuCtxSetCurrent(self->context);
    for (struct gpu_kernel *kernel = self->kernels, *next; kernel; kernel = next) {
        next = kernel->next;
        if (kernel->module)
            cuda.cuModuleUnload(kernel->module);
        free(kernel);
    }
    for (size_t i = 0; i < self->event_count; i++)
        cuda.cuEventDestroy(self->events[i]);
    if (self->stream)
        cuda.cuStreamDestroy(self->stream);
    if (self->context)
        cuda.cuDevicePrimaryCtxRelease(self->device);
    free(self->events);
    free(self);
}

/* With unified memory, the driver counts the page cache as taken. The system knows that it can be had. */
static bool find_memory(struct cuda_runtime *self, size_t sharers)
{
    size_t available, total;
    int integrated;
    if (!CUDA(cuMemGetInfo, &available, &total) ||
        !CUDA(cuDeviceGetAttribute, &integrated, CUDA_ATTRIBUTE_INTEGRATED, self->device))
        return false;
    if (integrated)
        system_available_memory(&available);
    self->runtime.memory = gpu_usable_memory(available, total, sharers);
    return true;
}

static bool identify(struct cuda_runtime *self)
{
    int major, minor, virtual_memory, driver;
    char name[96];
    if (!CUDA(cuDeviceGetName, name, sizeof name, self->device) || !CUDA(cuDriverGetVersion, &driver) ||
        !CUDA(cuDeviceGetAttribute, &major, CUDA_ATTRIBUTE_MAJOR, self->device) ||
        !CUDA(cuDeviceGetAttribute, &minor, CUDA_ATTRIBUTE_MINOR, self->device) ||
        !CUDA(cuDeviceGetAttribute, &virtual_memory, CUDA_ATTRIBUTE_VIRTUAL_MEMORY, self->device))
        return false;
    if (10 * major + minor < OLDEST_CAPABILITY)
        return failure("%s has compute capability %d.%d, and they need 8.0", name, major, minor);
    if (!virtual_memory)
        return failure("%s lacks virtual memory management", name);
    if (!nvrtc_load(driver / 1000) || !nvrtc_architecture(10 * major + minor, self->architecture))
        return false;
    struct gpu_runtime *runtime = &self->runtime;
    snprintf(runtime->name, sizeof runtime->name, "cuda %s, %s", self->architecture, name);
    snprintf(runtime->identity, sizeof runtime->identity, "%s, driver %d, NVRTC %s", name, driver,
             nvrtc_version());
    return true;
}

static bool start(struct cuda_runtime *self, int number, size_t sharers)
{
    if (!CUDA(cuDeviceGet, &self->device, number) || !identify(self) ||
        !CUDA(cuDevicePrimaryCtxRetain, &self->context, self->device) || !enter(&self->runtime))
        return false;
    struct cuda_allocation_properties properties = properties_of(self);
    return CUDA(cuMemGetAllocationGranularity, &self->granularity, &properties,
                CUDA_GRANULARITY_RECOMMENDED) &&
           CUDA(cuStreamCreate, &self->stream, 0) && find_memory(self, sharers);
}

struct gpu_runtime *cuda_create(int number, size_t local_rank, size_t local_size, bool *present)
{
    static const struct gpu_runtime_backend calls = {
        free_runtime, allocate_buffer, commit, release, write_buffer, read_buffer, compile,           record,
        free_graph,   launch_kernel,   replay, gate,    timestamp,    query,       .elapsed = elapsed};
    int count = 0;
    if (!cuda_load_driver(present) || !CUDA(cuDeviceGetCount, &count))
        return NULL;
    if (count == 0 || number >= count) {
        error_set("NVIDIA's driver lists %d GPU%s", count, count == 1 ? "" : "s");
        return NULL;
    }
    struct cuda_runtime *self = allocate(1, sizeof *self);
    if (!self)
        return NULL;
    size_t sharers = number < 0 ? gpu_sharers(local_rank, local_size, count) : 1;
    /* Ranks that name their GPUs may have named the same. */
    self->runtime = (struct gpu_runtime){&calls, .time_sliced = number < 0 ? sharers > 1 : local_size > 1,
                                         .spin_seconds = 1e-6};
    if (start(self, number < 0 ? (int)(local_rank % count) : number, sharers))
        return &self->runtime;
    free_runtime(&self->runtime);
    return NULL;
}
