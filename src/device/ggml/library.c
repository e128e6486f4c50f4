#include "device/ggml/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/symbols.h"
#include "base/system.h"

enum { LARGE_PAGE = 2 << 20 };

struct ggml_functions ggml;
static char load_error[ERROR_CAPACITY]; /* empty if the library is loaded */
static _Thread_local char complaint[256];

static void hear(enum ggml_log_level level, const char *text, void *context)
{
    (void)context;
    if (level == GGML_LOG_LEVEL_ERROR)
        snprintf(complaint, sizeof complaint, "; %.*s", (int)smaller(strcspn(text, "\n"), 200), text);
}

const char *library_complaint(void)
{
    static _Thread_local char told[sizeof complaint];
    memcpy(told, complaint, sizeof told);
    *complaint = 0;
    return told;
}

static bool find_functions(void *library, const char *path)
{
#define SYMBOL(name) {"ggml_" #name, &ggml.name},
    static const struct symbol symbols[] = {GGML_FUNCTIONS(SYMBOL)};
    return symbols_find(library, path, symbols, COUNT_OF(symbols));
}

/* Its structs and functions may change from one minor version to the next. */
static bool check_version(const char *path)
{
    char *rest;
    long major = strtol(ggml.version(), &rest, 10), minor = *rest == '.' ? strtol(rest + 1, NULL, 10) : -1;
    return (major == YOKE_GGML_MAJOR && minor == YOKE_GGML_MINOR) ||
           failure("%s is ggml %s, but this yoke was built for %d.%d; build yoke again", path, ggml.version(),
                   YOKE_GGML_MAJOR, YOKE_GGML_MINOR);
}

/* Back ends are linked into the library, or lie near it. ggml's own search would also load whatever the
 * current folder has under such a name. */
static void load_back_ends(void *library)
{
    static const char *const places[] = {"ggml/backends0", "ggml", "../libexec", "../bin", "."};
    Dl_info info;
    char *path =
        dladdr(dlsym(library, "ggml_backend_load_all"), &info) ? realpath(info.dli_fname, NULL) : NULL;
    for (size_t i = 0; path && i < COUNT_OF(places) && ggml.backend_dev_count() == 0; i++) {
        char *folder = format_text("%.*s/%s", (int)(strrchr(path, '/') - path), path, places[i]);
        if (folder && folder_exists(folder))
            ggml.backend_load_all_from_path(folder);
        free(folder);
    }
    free(path);
}

/* The library stays for good, since drivers cannot be unloaded. */
static void load(void)
{
    const char *path = getenv("YOKE_GGML_LIBRARY");
    path = path && *path ? path : file_exists(YOKE_GGML_LIBRARY) ? YOKE_GGML_LIBRARY : YOKE_GGML_NAME;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        error_set("ggml cannot be loaded: %s", dlerror());
    if (!library || !find_functions(library, path) || !check_version(path)) {
        error_copy(load_error);
        return;
    }
    ggml.log_set(hear, NULL);
    load_back_ends(library);
}

bool library_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return !*load_error || failure("%s", load_error);
}

bool tensor_context_open(struct tensor_context *tensor_context, size_t tensors, size_t more_bytes)
{
    size_t size = (tensors + 1) * ggml.tensor_overhead() + more_bytes;
    *tensor_context = (struct tensor_context){.memory = malloc(size)};
    if (!tensor_context->memory)
        return failure("out of memory");
    tensor_context->context =
        ggml.init((struct ggml_init_params){size, tensor_context->memory, .no_alloc = true});
    return true;
}

bool tensor_context_place(struct tensor_context *tensor_context, ggml_backend_t backend, const char *purpose)
{
    ggml_backend_buffer_type_t kind = ggml.backend_get_default_buffer_type(backend);
    size_t size = ggml.backend_alloc_ctx_tensors_from_buft_size(tensor_context->context, kind);
    if (size == 0)
        return true;
    if (!(tensor_context->buffer = ggml.backend_alloc_ctx_tensors_from_buft(tensor_context->context, kind)))
        return failure(
            "the device is out of memory: it refused %.3g GB for %s%s; give a lower --memory-limit, add "
            "ranks, or use --quantize",
            (double)size / 1e9, purpose, library_complaint());
    if (size > 2 * LARGE_PAGE &&
        ggml.backend_dev_type(ggml.backend_get_device(backend)) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        char *start = ggml.backend_buffer_get_base(tensor_context->buffer);
        system_prefer_large_pages(start + LARGE_PAGE - (uintptr_t)start % LARGE_PAGE, size - LARGE_PAGE);
    }
    return true;
}

void tensor_context_close(struct tensor_context *tensor_context)
{
    if (tensor_context->buffer)
        ggml.backend_buffer_free(tensor_context->buffer);
    if (tensor_context->context)
        ggml.free(tensor_context->context);
    free(tensor_context->memory);
    *tensor_context = (struct tensor_context){0};
}
