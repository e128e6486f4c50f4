/* Devices, the primary context, and handles. A process uses one GPU. */
#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

#include "device/shim/shim.h"

static struct CUctx_st {
    struct gpu_runtime *runtime;
    CUdevice device;
    atomic_int holders;
    atomic_bool lost;
} primary;

static bool initialized;
static _Thread_local CUcontext current;
static _Atomic(struct object *) objects;

void break_rule(const char *call, const char *words)
{
    fprintf(stderr, "%s breaks a rule of CUDA: %s\n", call, words);
    abort();
}

long setting(const char *name, long usual)
{
    const char *given = getenv(name);
    return given ? strtol(given, NULL, 10) : usual;
}

void record_event(const char *event)
{
    const char *path = getenv("CUDA_SHIM_LOG");
    int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
    if (file >= 0) {
        dprintf(file, "%s\n", event);
        close(file);
    }
}

struct gpu_runtime *current_runtime(const char *call)
{
    if (!current || primary.holders == 0)
        break_rule(call, "the thread needs a current context");
    return primary.runtime;
}

CUresult context_status(const char *call)
{
    const char *path = getenv("CUDA_SHIM_LOSE_WITH");
    struct gpu_runtime *runtime = current_runtime(call);
    bool idle;
    if (!runtime->calls->query(runtime, &idle))
        break_rule("a kernel", error_message());
    if (path && access(path, F_OK) == 0)
        primary.lost = true;
    return primary.lost ? CUDA_ERROR_ECC_UNCORRECTABLE : CUDA_SUCCESS;
}

CUresult synchronize(const char *call)
{
    struct gpu_runtime *runtime = current_runtime(call);
    for (bool idle = false; !idle && !context_status(call); emulator_pause())
        runtime->calls->query(runtime, &idle);
    return context_status(call);
}

struct object *object_create(enum object_kind kind)
{
    struct object *object = allocate(1, sizeof *object);
    RULE(object, "the stand-in needs memory");
    object->kind = kind;
    object->alive = true;
    object->next = objects;
    while (!atomic_compare_exchange_weak(&objects, &object->next, object))
        ;
    return object;
}

struct object *first_object(void)
{
    return objects;
}

struct object *checked_object(const char *call, const void *handle, enum object_kind kind)
{
    struct object *object = objects;
    while (object && object != handle)
        object = object->next;
    if (!object || !object->alive || object->kind != kind)
        break_rule(call, "a handle must be of the right kind, and not yet destroyed");
    return object;
}

CUresult cuInit(unsigned Flags)
{
    RULE(Flags == 0, "its flags must be 0");
    initialized = setting("CUDA_SHIM_DEVICES", 1) > 0;
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *driverVersion)
{
    *driverVersion = (int)setting("CUDA_SHIM_DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    *pStr = error == CUDA_ERROR_OUT_OF_MEMORY       ? "out of memory"
            : error == CUDA_ERROR_ECC_UNCORRECTABLE ? "uncorrectable ECC error encountered"
                                                    : NULL;
    return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    RULE(initialized, "cuInit comes first");
    *count = (int)setting("CUDA_SHIM_DEVICES", 1);
    return CUDA_SUCCESS;
}

static bool exists(CUdevice device)
{
    return initialized && device >= 0 && device < setting("CUDA_SHIM_DEVICES", 1);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    RULE(exists(ordinal), "the device must exist");
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    RULE(exists(dev), "the device must exist");
    snprintf(name, len, "Stand-in %d", dev);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    int capability = (int)setting("CUDA_SHIM_CAPABILITY", 90);
    *pi = attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? capability / 10
          : attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? capability % 10
          : attrib == CU_DEVICE_ATTRIBUTE_INTEGRATED               ? (int)setting("CUDA_SHIM_INTEGRATED", 0)
          : attrib == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ? 1
                                                                              : -1;
    RULE(exists(dev) && *pi >= 0, "the device and the attribute must be known");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    RULE(exists(dev) && (primary.holders == 0 || primary.device == dev), "the device must exist");
    if (primary.holders++ == 0)
        primary.runtime = emulator_create(1, NULL);
    RULE(primary.runtime, error_message());
    primary.device = dev;
    *pctx = &primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    RULE(primary.holders > 0 && primary.device == dev, "the context must have been retained");
    if (--primary.holders > 0)
        return CUDA_SUCCESS;
    for (const struct object *object = objects; object; object = object->next)
        RULE(!object->alive, "a shared context outlives its user, who must destroy what it has made");
    primary.runtime->calls->free(primary.runtime);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    RULE(!ctx || (ctx == &primary && primary.holders > 0), "the context must be retained");
    current = ctx;
    return CUDA_SUCCESS;
}
