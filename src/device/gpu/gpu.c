#include "device/gpu/gpu.h"

#include <stdio.h>
#include <stdlib.h>

#include "device/gpu/embedded.h"
#include "device/gpu/lowering.h"
#include "device/gpu/queue.h"
#include "device/gpu/weights.h"

static bool refuse_memory(size_t size, const char *purpose)
{
    return failure(
        "the device is out of memory: it refused %.3g GB for %s (%s); give a lower --memory-limit, add "
        "ranks, or use --quantize",
        (double)size / 1e9, purpose, error_message());
}

struct gpu_buffer *gpu_allocate(const struct gpu *gpu, enum gpu_memory memory, size_t size,
                                const char *purpose)
{
    bool idle;
    struct gpu_buffer *buffer = gpu->runtime->calls->allocate(gpu->runtime, memory, size);
    if (!buffer && gpu->runtime->calls->query(gpu->runtime, &idle))
        refuse_memory(size, purpose);
    return buffer;
}

bool gpu_commit(const struct gpu *gpu, struct gpu_buffer *buffer, size_t size, const char *purpose)
{
    return gpu->runtime->calls->commit(gpu->runtime, buffer, size) || refuse_memory(size, purpose);
}

void gpu_release(const struct gpu *gpu, struct gpu_buffer *buffer)
{
    if (buffer && !gpu_queue_is_stuck(gpu->queue))
        gpu->runtime->calls->release(gpu->runtime, buffer);
}

bool gpu_compile(struct gpu *gpu)
{
    return kernel_table_compile(&gpu->kernels, gpu->runtime, gpu->pool, gpu->watchdog);
}

void gpu_remark(struct gpu *gpu, const char *what)
{
    char *remark = gpu->device.info.remark;
    size_t used = strlen(remark);
    snprintf(remark + used, sizeof gpu->device.info.remark - used, "%s%s on %.120s: %.240s", used ? "; " : "",
             what, gpu->runtime->identity, error_message());
}

bool gpu_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                   struct footprint *footprint)
{
    struct lowering lowering;
    bool ok = lower_to_nodes(&lowering, traits, part, rows, NULL);
    *footprint = lowering.footprint;
    lowering_free(&lowering);
    return ok;
}

/* Freeing anything of a GPU that never finishes would wait for it. The end of the process does not. */
static void free_gpu(struct device *device)
{
    struct gpu *gpu = (struct gpu *)device;
    gpu_weights_free(gpu);
    gpu_release(gpu, gpu->sampled);
    bool stuck = gpu_queue_is_stuck(gpu->queue);
    gpu_queue_free(gpu->queue);
    if (!stuck || gpu->runtime->in_software)
        gpu->runtime->calls->free(gpu->runtime);
    kernel_table_free(&gpu->kernels);
    pool_free(gpu->pool);
    free(gpu);
}

static bool poll_queue(struct device *device, bool *busy)
{
    return gpu_queue_poll(((struct gpu *)device)->queue, busy);
}

static bool start(struct gpu *gpu, size_t threads)
{
    static const int32_t zeros[HEAD_ROWS];
    return (gpu->pool = pool_create(threads)) &&
           (gpu->copy_kernel = kernel_table_add(&gpu->kernels, "copy", NULL, KERNEL_FILES(transfer_h))) &&
           (gpu->queue = gpu_queue_create(gpu)) &&
           (gpu->sampled = gpu_allocate(gpu, GPU_MEMORY_DEVICE, sizeof zeros, "tokens")) &&
           gpu->runtime->calls->write(gpu->runtime, view_of(gpu->sampled), zeros) &&
           (!gpu->runtime->identity[0] || gpu_check_first_use(gpu));
}

struct device *gpu_create(struct gpu_runtime *runtime, const struct device_settings *settings,
                          const struct device_traits *traits)
{
    static const struct device_backend calls = {free_gpu, gpu_weights_load, &GPU_PROGRAM_BACKEND, gpu_measure,
                                                .poll = poll_queue};
    struct gpu *gpu = runtime ? allocate(1, sizeof *gpu) : NULL;
    if (!gpu) {
        if (runtime)
            runtime->calls->free(runtime);
        return NULL;
    }
    *gpu = (struct gpu){
        {&calls, .info = {*traits, .memory = runtime->memory, .installed_memory = runtime->installed_memory}},
        runtime,
        .watchdog = settings->watchdog};
    gpu->device.info.traits.kind = DEVICE_NATIVE_GPU;
    snprintf(gpu->device.info.name, sizeof gpu->device.info.name, "%s", runtime->name);
    if (start(gpu, settings->threads))
        return &gpu->device;
    free_gpu(&gpu->device);
    return NULL;
}
