#include "device/gpu/cuda/driver.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/symbols.h"

struct cuda_driver cuda;
static bool has_gpu;
static char load_error[ERROR_CAPACITY]; /* empty if the driver is loaded */

bool cuda_check(int result, const char *call)
{
    const char *words = NULL;
    if (result == 0)
        return true;
    cuda.cuGetErrorString(result, &words);
    return failure("CUDA error %d in %s: %s", result, call, words ? words : "unknown");
}

/* The library stays for good, since drivers cannot be unloaded. */
static bool open_driver(void)
{
#define SYMBOL(name, suffix, parameters) {#name #suffix, &cuda.name},
    static const struct symbol symbols[] = {CUDA_FUNCTIONS(SYMBOL)};
    const char *path = getenv("YOKE_CUDA_LIBRARY");
    path = path && *path ? path : "libcuda.so.1";
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return failure("NVIDIA's driver cannot be loaded: %s", dlerror());
    has_gpu = true;
    if (!symbols_find(library, path, symbols, COUNT_OF(symbols)))
        return failure_within("NVIDIA's driver is older than CUDA 12.0, and needs an update");
    int result = cuda.cuInit(0);
    has_gpu = result != CUDA_NO_DEVICE && result != CUDA_STUB_LIBRARY;
    return cuda_check(result, "cuInit");
}

static void load(void)
{
    if (!open_driver())
        error_copy(load_error);
}

bool cuda_load_driver(bool *present)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    *present = has_gpu;
    return !*load_error || failure("%s", load_error);
}
