#include "device/gpu/cuda/nvrtc.h"

#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/installation.h"
#include "base/memory.h"
#include "base/symbols.h"
#include "device/gpu/embedded.h"
#include "device/gpu/kernel_cache.h"

enum { OLDEST_MAJOR = 12, MOST_ARCHITECTURES = 256, FIRST_SPECIFIC_CAPABILITY = 90 };

/* Only what the source asks for is fused, so that a kernel's variants round alike. */
#define OPTIONS "--fmad=false", "--std=c++17", "--disable-warnings", "--ptxas-options=-v"

static struct {
    int (*Version)(int *, int *);
    const char *(*GetErrorString)(int);
    int (*GetNumSupportedArchs)(int *);
    int (*GetSupportedArchs)(int *);
    int (*CreateProgram)(void **, const char *, const char *, int, const char *const *, const char *const *);
    int (*DestroyProgram)(void **);
    int (*CompileProgram)(void *, int, const char *const *);
    int (*GetProgramLogSize)(void *, size_t *);
    int (*GetProgramLog)(void *, char *);
    int (*GetCUBINSize)(void *, size_t *);
    int (*GetCUBIN)(void *, char *);
} nvrtc;

static char version[32]; /* empty until it is loaded */

/* NVRTC looks for its built-ins by name alone, which fails in a wheel unless they are loaded. */
static void load_builtins(const char *path)
{
    const char *slash = strrchr(path, '/');
    char *builtins =
        slash ? format_text("%.*s/libnvrtc-builtins.so.%s", (int)(slash - path), path, version) : NULL;
    if (builtins)
        dlopen(builtins, RTLD_NOW | RTLD_LOCAL);
    free(builtins);
}

static bool open_library(const char *path)
{
#define SYMBOL(name)                                                                                         \
    {                                                                                                        \
        "nvrtc" #name, &nvrtc.name                                                                           \
    }
    static const struct symbol symbols[] = {
        SYMBOL(Version),           SYMBOL(GetErrorString),    SYMBOL(GetNumSupportedArchs),
        SYMBOL(GetSupportedArchs), SYMBOL(CreateProgram),     SYMBOL(DestroyProgram),
        SYMBOL(CompileProgram),    SYMBOL(GetProgramLogSize), SYMBOL(GetProgramLog),
        SYMBOL(GetCUBINSize),      SYMBOL(GetCUBIN)};
    int major = 0, minor = 0;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return failure("%s", dlerror());
    if (!symbols_find(library, path, symbols, COUNT_OF(symbols)))
        return false;
    nvrtc.Version(&major, &minor);
    snprintf(version, sizeof version, "%d.%d", major, minor);
    load_builtins(path);
    return true;
}

/* Below a toolkit's folder or a Python installation's, or beside our wheel's. The root may be a pattern or
 * NULL. */
static bool open_below(const char *root, int major)
{
    static const char *const places[] = {"lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib",
                                         "../nvidia/*/lib"};
    bool found = false;
    for (size_t i = 0; root && *root && !found && i < COUNT_OF(places); i++) {
        char *pattern = format_text("%s/%s/libnvrtc.so.%d", root, places[i], major);
        glob_t paths = {0};
        for (size_t n = pattern && glob(pattern, GLOB_TILDE, NULL, &paths) == 0 ? paths.gl_pathc : 0;
             !found && n-- > 0;)
            found = open_library(paths.gl_pathv[n]);
        globfree(&paths);
        free(pattern);
    }
    return found;
}

static bool search(int driver_major)
{
    const char *named = getenv("YOKE_NVRTC_LIBRARY");
    if (named && *named)
        return open_library(named) || failure_within("YOKE_NVRTC_LIBRARY cannot be loaded");
    char *folder = installation_folder(), *prefix = folder ? format_text("%s/..", folder) : NULL;
    const char *roots[] = {prefix,
                           getenv("CUDA_HOME"),
                           getenv("CUDA_PATH"),
                           getenv("VIRTUAL_ENV"),
                           getenv("CONDA_PREFIX"),
                           "/usr/local/cuda*",
                           "/opt/cuda",
                           "~/.local",
                           "/usr/local",
                           "/usr"};
    bool found = false;
    for (int major = driver_major; !found && major >= OLDEST_MAJOR; major--) {
        char name[32];
        snprintf(name, sizeof name, "libnvrtc.so.%d", major);
        for (size_t i = 0; !found && i < COUNT_OF(roots); i++)
            found = open_below(roots[i], major);
        found = found || open_library(name);
    }
    free(prefix);
    free(folder);
    return found ||
           failure("NVRTC was not found; install the CUDA toolkit, or `pip install %s`, or name the library "
                   "in YOKE_NVRTC_LIBRARY",
                   driver_major > OLDEST_MAJOR ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

bool nvrtc_load(int driver_major)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    bool ok = *version || search(driver_major);
    pthread_mutex_unlock(&lock);
    return ok;
}

const char *nvrtc_version(void)
{
    return version;
}

static bool check(int result)
{
    return result == 0 || failure("%s", nvrtc.GetErrorString(result));
}

bool nvrtc_architecture(int capability, char name[static 16])
{
    int count = 0, supported[MOST_ARCHITECTURES];
    if (!check(nvrtc.GetNumSupportedArchs(&count)))
        return false;
    if (count > MOST_ARCHITECTURES || !check(nvrtc.GetSupportedArchs(supported)))
        return failure("NVRTC %s does not list its architectures", version);
    snprintf(name, 16, "sm_%d%s", capability, capability >= FIRST_SPECIFIC_CAPABILITY ? "a" : "");
    for (int i = 0; i < count; i++)
        if (supported[i] == capability)
            return true;
    return failure(
        "NVRTC %s cannot compile for %s; install a newer one, as with `pip install -U nvidia-cuda-nvrtc`",
        version, name);
}

/* Appends the result of a pair of calls. */
static bool fetch(void *program, int (*get_size)(void *, size_t *), int (*get)(void *, char *),
                  struct buffer *bytes)
{
    size_t size = 0;
    char *data = check(get_size(program, &size)) ? buffer_extend(bytes, size) : NULL;
    return data && check(get(program, data));
}

bool nvrtc_compile(const char *name, const char *text, const char *architecture, struct buffer *cubin,
                   struct buffer *log)
{
    char target[64];
    snprintf(target, sizeof target, "--gpu-architecture=%s", architecture);
    const char *const options[] = {target, OPTIONS};
    char *source = format_text("%s%s#line 1 \"%s\"\n%s", arguments_h, cuda_prelude_h, name, text);
    void *program = NULL;
    bool ok = source && check(nvrtc.CreateProgram(&program, source, "prelude", 0, NULL, NULL));
    if (ok) {
        int result = nvrtc.CompileProgram(program, COUNT_OF(options), options);
        ok = fetch(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog, log) &&
             (result == 0 ||
              failure("NVRTC %s: %s: %.1200s", version, nvrtc.GetErrorString(result), log->data)) &&
             fetch(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN, cubin);
        nvrtc.DestroyProgram(&program);
    }
    free(source);
    return ok;
}

bool nvrtc_compile_cached(const char *name, const char *text, const char *architecture, struct buffer *cubin)
{
    const char *const key[] = {
        version, architecture, OPTIONS, (const char *)arguments_h, (const char *)cuda_prelude_h, text, NULL};
    char *path = kernel_cache_path(key, "cubin");
    struct buffer log = {0};
    bool cached = path && kernel_cache_read(path, cubin);
    bool ok = cached || nvrtc_compile(name, text, architecture, cubin, &log);
    if (ok && path && !cached)
        kernel_cache_write(path, cubin->data, cubin->size);
    buffer_free(&log);
    free(path);
    return ok;
}
