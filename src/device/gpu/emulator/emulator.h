/* A GPU in software, for testing. It runs the kernels' own text, with warps, barriers and matrix fragments,
 * on a queue that goes on beside the host. It proves their logic, and says nothing of their speed.
 *
 * With YOKE_EMULATOR_CHECKS=1, a kernel fails on any access out of bounds and on any race, and new memory is
 * filled with NaNs. YOKE_EMULATOR_LOG=FILE implies that, and appends the lines of launch_log.h. */
#pragma once

#include "base/watchdog.h"
#include "device/gpu/runtime.h"

/* The watchdog hears of each kernel that has run, and may be NULL. */
struct gpu_runtime *emulator_create(size_t threads, struct watchdog *watchdog);

/* A kernel's spin_pause. */
enum { EMULATOR_PAUSE_NANOSECONDS = 50000 };
void emulator_pause(void);

/* Where a view is on the host, or NULL. */
static inline char *emulator_memory(struct gpu_view view)
{
    return (char *)(uintptr_t)view_address(view); /* NOLINT(performance-no-int-to-ptr) */
}
