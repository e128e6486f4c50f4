/* Compiles each kernel as a Metal library of its own. macOS keeps the results in its own cache. */
#pragma once

#include "device/gpu/metal/objc.h"

struct metal_source {
    char *text; /* release it with free */
    bool uses_tensors;
};

/* The preludes and a kernel's text. */
struct metal_source metal_source_of(const char *name, const char *text, bool system_coherence);

/* Gives a pipeline state to release, or NULL. */
objc_id metal_compile(objc_id device, const char *name, const char *text, bool system_coherence);
