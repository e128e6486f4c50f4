/* A GPU that runs our own kernels, on any runtime. docs/internals/architecture.md says how its parts fit
 * together. */
#pragma once

#include "device/backend.h"
#include "device/gpu/kernel_table.h"

struct gpu {
    struct device device;
    struct gpu_runtime *runtime;
    struct pool *pool; /* for loading and compiling */
    struct watchdog *watchdog;
    struct kernel_table kernels;
    struct kernel_entry *copy_kernel;
    struct weight_table *weights;
    struct gpu_queue *queue;
    struct gpu_buffer *sampled; /* [HEAD_ROWS]: the tokens that pending ones stand for */
};

/* Takes the runtime, also when it fails, which it does for NULL. */
struct device *gpu_create(struct gpu_runtime *runtime, const struct device_settings *settings,
                          const struct device_traits *traits);
bool gpu_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                   struct footprint *footprint);

/* These name the `purpose` if the memory is refused. */
struct gpu_buffer *gpu_allocate(const struct gpu *gpu, enum gpu_memory memory, size_t size,
                                const char *purpose);
bool gpu_commit(const struct gpu *gpu, struct gpu_buffer *buffer, size_t size, const char *purpose);
void gpu_release(const struct gpu *gpu, struct gpu_buffer *buffer); /* takes NULL too */

bool gpu_compile(struct gpu *gpu);

/* Adds to the device's remark that something is so, on which GPU, and the thread's error as the reason. */
void gpu_remark(struct gpu *gpu, const char *what);

/* Runs the next two and the tuning, as far as this GPU, driver and version need them. */
bool gpu_check_first_use(struct gpu *gpu);
bool gpu_self_test(struct gpu *gpu);
bool gpu_test_flags(struct gpu *gpu, size_t bytes);

struct roofline gpu_measure(struct device *device);

extern const struct program_backend GPU_PROGRAM_BACKEND;
