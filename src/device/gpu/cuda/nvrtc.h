/* NVIDIA's run-time compiler, loaded from a toolkit or from NVIDIA's wheel. */
#pragma once

#include "base/buffer.h"

/* Finds one whose code a driver of this major version can load. YOKE_NVRTC_LIBRARY names a file. Only the
 * first call looks. */
bool nvrtc_load(int driver_major);

const char *nvrtc_version(void); /* such as "13.0" */

/* Names the architecture for a compute capability, such as "sm_90a" for 90. Fails if this NVRTC is too old.
 */
bool nvrtc_architecture(int capability, char name[static 16]);

/* Compiles a kernel's text into a cubin. `log` gets the assembler's report of registers and spills. */
bool nvrtc_compile(const char *name, const char *text, const char *architecture, struct buffer *cubin,
                   struct buffer *log);

/* The same through the kernel cache, as far as that can be read and written. */
bool nvrtc_compile_cached(const char *name, const char *text, const char *architecture, struct buffer *cubin);
