/* Writes a line for each launch: the kernel's name, its blocks, and the bytes that it read and wrote. Those
 * are of the distinct 32-byte sectors that it touched, which is what a GPU with a perfect cache would move.
 */
#pragma once

#include <stdio.h>

#include "device/gpu/runtime.h"

struct launch_log {
    FILE *file;
    const struct gpu_launch *launch;
    uint8_t *touched[MOST_KERNEL_BUFFERS]; /* for each sector of a view: bit 0 if it was read, 1 if written */
    size_t sectors[2];
};

/* The launch must last until it is ended, which it must be also after a failure. */
bool launch_log_begin(struct launch_log *log, const struct gpu_launch *launch);
bool launch_log_end(struct launch_log *log, const char *kernel);

/* The access lies within that buffer's view. */
void launch_log_access(struct launch_log *log, size_t buffer, uintptr_t address, size_t size, bool writes);
