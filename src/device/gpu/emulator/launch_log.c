#include "device/gpu/emulator/launch_log.h"

#include <stdlib.h>

#include "base/memory.h"

enum { SECTOR_BYTES = 32 };

bool launch_log_begin(struct launch_log *log, const struct gpu_launch *launch)
{
    *log = (struct launch_log){log->file, .launch = launch};
    for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++) {
        struct gpu_view view = launch->buffers[i];
        if (view.buffer &&
            !(log->touched[i] = allocate(smaller(view.size, view.buffer->committed) / SECTOR_BYTES + 2, 1)))
            return false;
    }
    return true;
}

void launch_log_access(struct launch_log *log, size_t buffer, uintptr_t address, size_t size, bool writes)
{
    size_t first = view_address(log->launch->buffers[buffer]) / SECTOR_BYTES;
    for (size_t sector = address / SECTOR_BYTES; sector * SECTOR_BYTES < address + size; sector++) {
        uint8_t *marks = &log->touched[buffer][sector - first];
        log->sectors[writes] += !(*marks >> writes & 1);
        *marks |= 1 << writes;
    }
}

bool launch_log_end(struct launch_log *log, const char *kernel)
{
    const uint32_t *grid = log->launch->grid;
    for (size_t i = 0; i < MOST_KERNEL_BUFFERS; i++)
        free(log->touched[i]);
    fprintf(log->file, "%s %zu %zu %zu\n", kernel, (size_t)grid[0] * grid[1] * grid[2],
            log->sectors[0] * SECTOR_BYTES, log->sectors[1] * SECTOR_BYTES);
    return fflush(log->file) == 0 || system_failure("cannot write YOKE_EMULATOR_LOG");
}
