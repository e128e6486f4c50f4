#include "device/gpu/emulator/host_compiler.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "device/gpu/embedded.h"
#include "device/gpu/kernel_cache.h"

extern char **environ; /* NOLINT(readability-redundant-declaration): only glibc's headers have it */

/* The shell splits CC and the flags into words. The paths stay as they are. */
static const char COMMAND[] = "exec ${CC:-cc} $1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing "
                              "-fno-math-errno \"$2\" -o \"$3\" -nodefaultlibs -lm -lc";

static const char *processor_flags(void)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return "-mavx2 -mfma";
    return "-march=x86-64";
#else
    return "";
#endif
}

static bool run_compiler(const char *flags, const char *source, const char *library, const char *log)
{
    const char *words[] = {"sh", "-c", COMMAND, "sh", flags, source, library, NULL};
    posix_spawn_file_actions_t actions;
    pid_t process;
    int status = 0;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    errno = posix_spawn(&process, "/bin/sh", &actions, NULL, (char **)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (errno)
        return system_failure("cannot start the C compiler");
    while (waitpid(process, &status, 0) < 0)
        if (errno != EINTR)
            return system_failure("cannot wait for the C compiler");
    if (status == 0)
        return true;
    struct buffer text = {0};
    const char *said = file_read_text(log, 1 << 24, &text) ? text.data : "";
    error_set("the emulator needs a C compiler, as cc or in CC, and it failed: %.1200s", said);
    buffer_free(&text);
    return false;
}

static bool build(const char *path, const char *flags, const char *text)
{
    enum { SOURCE, LIBRARY, LOG, FILES };
    static atomic_uint serial;
    unsigned number = atomic_fetch_add(&serial, 1);
    char *paths[FILES];
    bool ok = true;
    for (size_t i = 0; i < FILES; i++)
        ok = (paths[i] = format_text("%s.%d-%u-%zu.part", path, (int)getpid(), number, i)) && ok;
    struct buffer library = {0};
    ok = ok && file_write(paths[SOURCE], text, strlen(text)) &&
         run_compiler(flags, paths[SOURCE], paths[LIBRARY], paths[LOG]) &&
         kernel_cache_read_raw(paths[LIBRARY], &library) &&
         kernel_cache_write(path, library.data, library.size);
    buffer_free(&library);
    for (size_t i = 0; i < FILES; i++) {
        if (paths[i])
            unlink(paths[i]);
        free(paths[i]);
    }
    return ok;
}

static void *find_symbol(const struct gpu_kernel *kernel, const char *suffix)
{
    char name[2 * sizeof kernel->name];
    snprintf(name, sizeof name, "%s_%s", kernel->name, suffix);
    return dlsym(kernel->library, name);
}

static bool load(struct gpu_kernel *kernel, const char *path)
{
    if (!(kernel->library = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
        return failure("%s", dlerror());
    void *entry = find_symbol(kernel, "entry");
    const unsigned *most_threads = find_symbol(kernel, "most_threads");
    if (!entry || !most_threads)
        return failure("its source has no such kernel");
    memcpy(&kernel->entry, &entry, sizeof entry);
    kernel->most_threads = *most_threads;
    return true;
}

struct gpu_kernel *host_compile_source(const char *name, const char *language, const char *source,
                                       bool checks)
{
    static const char CHECKS[] =
        "-O1 -DEMULATOR_CHECKS -fsanitize=thread,undefined -fsanitize-undefined-trap-on-error";
    struct gpu_kernel *kernel = allocate(1, sizeof *kernel);
    char *flags =
        format_text("%s %s %s", language, checks ? CHECKS : "-O2 -ftree-vectorize", processor_flags());
    char *path = kernel && flags && source
                     ? kernel_cache_path((const char *[]){COMMAND, flags, source, NULL}, "so")
                     : NULL;
    struct buffer cached = {0};
    if (kernel)
        snprintf(kernel->name, sizeof kernel->name, "%s", name);
    if (!path || !(kernel_cache_read(path, &cached) || build(path, flags, source)) || !load(kernel, path)) {
        host_kernel_free(kernel);
        kernel = NULL;
    }
    buffer_free(&cached);
    free(path);
    free(flags);
    return kernel;
}

struct gpu_kernel *host_compile(const char *name, const char *text, bool checks)
{
    char *source = format_text("%s%s%s%s#line 1 \"%s\"\n%s", arguments_h, emulator_abi_h, checks_prelude_h,
                               emulator_prelude_h, name, text);
    struct gpu_kernel *kernel = host_compile_source(name, "-x c -std=gnu11", source, checks);
    free(source);
    return kernel;
}

void host_kernel_free(struct gpu_kernel *kernel)
{
    if (kernel && kernel->library)
        dlclose(kernel->library);
    free(kernel);
}
