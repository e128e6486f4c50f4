/* Compiles a kernel into a shared library for the host, with the C compiler that CC names, and loads it. */
#pragma once

#include "device/gpu/emulator/multiprocessor.h"

/* With `checks`, the kernel reports each read and write, and undefined behaviour ends the process. */
struct gpu_kernel *host_compile(const char *name, const char *text, bool checks);

/* The same for a whole source, with flags that name its language. It defines NAME_entry and
 * NAME_most_threads. */
struct gpu_kernel *host_compile_source(const char *name, const char *language, const char *source,
                                       bool checks);
void host_kernel_free(struct gpu_kernel *kernel);
