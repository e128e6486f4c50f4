/* A strict stand-in for NVIDIA's driver and NVRTC, which runs kernels on the emulator. It is built against
 * NVIDIA's own cuda.h, so it also checks yoke's declarations. A call outside the documented rules aborts the
 * process, and every call that is allowed to wait for the GPU does so.
 *
 *     CUDA_SHIM_DEVICES      how many GPUs there are (1)
 *     CUDA_SHIM_CAPABILITY   their compute capability (90)
 *     CUDA_SHIM_DRIVER       the version of CUDA that the driver reports (that of cuda.h)
 *     CUDA_SHIM_INTEGRATED   1 for unified memory, of which the driver calls little free
 *     CUDA_SHIM_MEGABYTES    what can really be allocated, of the 8 GiB that are called free
 *     CUDA_SHIM_LOSE_WITH    the GPU is lost as soon as this file exists
 *     CUDA_SHIM_REFUSE       a kernel that does not compile
 *     CUDA_SHIM_MISCOMPILE   1 if the decoding matmul is to subtract its partial sums
 *     CUDA_SHIM_LOG          a file that gets a line for each compilation, replay, gate and spinning kernel
 */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "base/memory.h"
#include "device/gpu/emulator/emulator.h"

#define RULE(holds, words) ((holds) ? (void)0 : break_rule(__func__, words))
_Noreturn void break_rule(const char *call, const char *words);

long setting(const char *name, long usual);
void record_event(const char *event);

/* The current context's. The thread must have one. */
struct gpu_runtime *current_runtime(const char *call);
#define RUNTIME current_runtime(__func__)

/* An error stays, as a real context's does. */
CUresult context_status(const char *call);
CUresult synchronize(const char *call);
#define RETURN_IF_FAILED(result)                                                                             \
    do {                                                                                                     \
        CUresult failed = result;                                                                            \
        if (failed)                                                                                          \
            return failed;                                                                                   \
    } while (0)

enum object_kind {
    DEVICE_MEMORY,
    HOST_MEMORY,
    RESERVATION,
    ALLOCATION,
    MODULE,
    STREAM,
    EVENT,
    GRAPH,
    EXECUTABLE
};

/* Whatever has a handle or an address. Those that were destroyed are kept, so that no handle comes twice. */
struct object {
    enum object_kind kind;
    _Atomic bool alive;
    struct object *next;
    struct gpu_buffer buffer;
    unsigned char *granules; /* of a reservation: an enum granule each */
    struct gpu_kernel *kernel;
    char name[64];
    size_t count, capacity; /* of a graph's launches; or an event's timestamp, from 1 */
    struct gpu_launch *launches;
};

struct object *object_create(enum object_kind kind);
struct object *first_object(void);
struct object *checked_object(const char *call, const void *handle, enum object_kind kind);
#define OBJECT(handle, kind) checked_object(__func__, handle, kind)

/* From an address to the end of what is accessible there. */
struct gpu_view accessible_view(const char *call, CUdeviceptr address);
