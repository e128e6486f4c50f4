/* The kernels that a device's programs need. Equal source texts are one kernel, so all layers share theirs.
 */
#pragma once

#include "base/buffer.h"
#include "base/pool.h"
#include "base/watchdog.h"
#include "device/gpu/runtime.h"
#include "device/gpu/tuning.h"

struct kernel_entry {
    char name[64];
    char *text;
    struct gpu_kernel *kernel; /* NULL until the table is compiled */
    struct kernel_entry *next;
};

/* A zeroed one is empty. */
struct kernel_table {
    struct kernel_entry *first;
    struct gpu_tuning tuning; /* for the kernels of programs that are made from now on */
};

/* The text is `defines`, which may be NULL, kernels/common.h, and the `files`, of which the last is NULL. */
struct kernel_entry *kernel_table_add(struct kernel_table *table, const char *name,
                                      const struct buffer *defines, const unsigned char *const *files);
#define KERNEL_FILES(...) ((const unsigned char *const[]){__VA_ARGS__, NULL})

static inline void define(struct buffer *defines, const char *name, size_t value)
{
    buffer_print(defines, "#define %s %zu\n", name, value);
}

/* Compiles those that are new, side by side. */
bool kernel_table_compile(struct kernel_table *table, struct gpu_runtime *runtime, struct pool *pool,
                          struct watchdog *watchdog);

/* Removes those that are not compiled, to which nobody may still point. */
void kernel_table_drop_failed(struct kernel_table *table);
void kernel_table_free(struct kernel_table *table);
