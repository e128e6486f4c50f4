/* Apple's GPUs from the M1 on, under macOS 15 or later. */
#pragma once

#include "device/gpu/runtime.h"

/* A Mac has one GPU, so `number` must be 0 or -1, and all its `local_size` ranks share it. `present` says
 * whether this system has Metal at all. */
struct gpu_runtime *metal_create(int number, size_t local_size, bool *present);
