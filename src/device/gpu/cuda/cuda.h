/* An NVIDIA GPU, through the driver API and NVRTC. */
#pragma once

#include "device/gpu/runtime.h"

/* Takes the GPU of that number, or for -1 the one that falls to this of the machine's ranks. After a failure,
 * `present` tells whether the machine has such a GPU at all. */
struct gpu_runtime *cuda_create(int number, size_t local_rank, size_t local_size, bool *present);
