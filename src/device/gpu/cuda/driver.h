/* The part of NVIDIA's driver API that yoke uses, declared here so that building needs no toolkit. The tests
 * check it against cuda.h. It needs the driver of CUDA 12.0 or later. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "device/gpu/kernels/arguments.h"

typedef unsigned long long cuda_address, cuda_allocation;

enum {
    CUDA_STUB_LIBRARY = 34,
    CUDA_NO_DEVICE = 100,
    CUDA_NOT_READY = 600,
    CUDA_ATTRIBUTE_INTEGRATED = 18,
    CUDA_ATTRIBUTE_MAJOR = 75,
    CUDA_ATTRIBUTE_MINOR = 76,
    CUDA_ATTRIBUTE_VIRTUAL_MEMORY = 102,
    CUDA_HOST_MAPPED = 2,
    CUDA_WAIT_AT_LEAST = 0,
    CUDA_ALLOCATION_PINNED = 1,
    CUDA_LOCATION_DEVICE = 1,
    CUDA_ACCESS_READ_WRITE = 3,
    CUDA_GRANULARITY_RECOMMENDED = 1,
};

struct cuda_location {
    int type, id;
};

struct cuda_allocation_properties {
    int type, handle_types;
    struct cuda_location location;
    void *windows_metadata;
    unsigned char flags[8];
};

struct cuda_access {
    struct cuda_location location;
    int flags;
};

struct cuda_kernel_node {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
    void *kernel, *context;
};

/* The one parameter of every kernel. */
struct cuda_parameters {
    cuda_address buffers[MOST_KERNEL_BUFFERS], halt;
    unsigned arguments[MOST_KERNEL_ARGUMENTS];
};

/* Each with the suffix of its symbol, and its parameters. Handles are plain pointers. */
#define CUDA_FUNCTIONS(X)                                                                                    \
    X(cuInit, , (unsigned))                                                                                  \
    X(cuDriverGetVersion, , (int *))                                                                         \
    X(cuGetErrorString, , (int, const char **))                                                              \
    X(cuDeviceGetCount, , (int *))                                                                           \
    X(cuDeviceGet, , (int *, int))                                                                           \
    X(cuDeviceGetName, , (char *, int, int))                                                                 \
    X(cuDeviceGetAttribute, , (int *, int, int))                                                             \
    X(cuDevicePrimaryCtxRetain, , (void **, int))                                                            \
    X(cuDevicePrimaryCtxRelease, _v2, (int))                                                                 \
    X(cuCtxSetCurrent, , (void *))                                                                           \
    X(cuMemGetInfo, _v2, (size_t *, size_t *))                                                               \
    X(cuMemAlloc, _v2, (cuda_address *, size_t))                                                             \
    X(cuMemFree, _v2, (cuda_address))                                                                        \
    X(cuMemHostAlloc, , (void **, size_t, unsigned))                                                         \
    X(cuMemHostGetDevicePointer, _v2, (cuda_address *, void *, unsigned))                                    \
    X(cuMemFreeHost, , (void *))                                                                             \
    X(cuMemcpyHtoD, _v2, (cuda_address, const void *, size_t))                                               \
    X(cuMemcpyDtoH, _v2, (void *, cuda_address, size_t))                                                     \
    X(cuMemGetAllocationGranularity, , (size_t *, const struct cuda_allocation_properties *, int))           \
    X(cuMemAddressReserve, , (cuda_address *, size_t, size_t, cuda_address, unsigned long long))             \
    X(cuMemAddressFree, , (cuda_address, size_t))                                                            \
    X(cuMemCreate, ,                                                                                         \
      (cuda_allocation *, size_t, const struct cuda_allocation_properties *, unsigned long long))            \
    X(cuMemRelease, , (cuda_allocation))                                                                     \
    X(cuMemMap, , (cuda_address, size_t, size_t, cuda_allocation, unsigned long long))                       \
    X(cuMemUnmap, , (cuda_address, size_t))                                                                  \
    X(cuMemSetAccess, , (cuda_address, size_t, const struct cuda_access *, size_t))                          \
    X(cuModuleLoadData, , (void **, const void *))                                                           \
    X(cuModuleGetFunction, , (void **, void *, const char *))                                                \
    X(cuModuleUnload, , (void *))                                                                            \
    X(cuStreamCreate, , (void **, unsigned))                                                                 \
    X(cuStreamDestroy, _v2, (void *))                                                                        \
    X(cuStreamQuery, , (void *))                                                                             \
    X(cuStreamWaitValue32, _v2, (void *, cuda_address, unsigned, unsigned))                                  \
    X(cuLaunchKernel, ,                                                                                      \
      (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,        \
       void **))                                                                                             \
    X(cuGraphCreate, , (void **, unsigned))                                                                  \
    X(cuGraphAddKernelNode, _v2, (void **, void *, void *const *, size_t, const struct cuda_kernel_node *))  \
    X(cuGraphInstantiateWithFlags, , (void **, void *, unsigned long long))                                  \
    X(cuGraphDestroy, , (void *))                                                                            \
    X(cuGraphLaunch, , (void *, void *))                                                                     \
    X(cuGraphExecDestroy, , (void *))                                                                        \
    X(cuEventCreate, , (void **, unsigned))                                                                  \
    X(cuEventRecord, , (void *, void *))                                                                     \
    X(cuEventElapsedTime, , (float *, void *, void *))                                                       \
    X(cuEventDestroy, _v2, (void *))

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define CUDA_MEMBER(name, suffix, parameters) int(*name) parameters;
struct cuda_driver {
    CUDA_FUNCTIONS(CUDA_MEMBER)
};

extern struct cuda_driver cuda;

/* Loads and starts the driver, once. YOKE_CUDA_LIBRARY names another file than the system's. After a failure,
 * `present` tells whether the machine seems to have an NVIDIA GPU all the same. */
bool cuda_load_driver(bool *present);

/* Fails for any result but 0, with the driver's words for it. */
bool cuda_check(int result, const char *call);
#define CUDA(name, ...) cuda_check(cuda.name(__VA_ARGS__), #name)
