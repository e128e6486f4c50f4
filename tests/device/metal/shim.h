/* A strict stand-in for the Objective-C runtime and Metal. It compiles Metal source as C++ against include/,
 * and runs it on the emulator, without subnormal floats. A call outside Apple's rules aborts the process.
 *
 *     METAL_SHIM_GENERATION   of the GPU: 13 is the M1's, and 17 the M5's (15)
 *     METAL_SHIM_BUFFER_KB    maxBufferLength (8 GiB)
 *     METAL_SHIM_UNFINISHED   how many command buffers may be unfinished, if fewer than a queue asks for
 *     METAL_SHIM_FAIL_WITH    command buffers fail as soon as this file exists
 *     METAL_SHIM_QUIRKS       any of these:
 *
 *     intel, macos-14    the GPU is not Apple's, or lacks residency sets
 *     no-internals       the compiler refuses Apple's undocumented pragma
 *     no-tensors         it refuses matmul2d
 *     incoherent         a command buffer sees memory as it was at its start, and its stores arrive at its
 * end other-lanes        simdgroup_matrix has another layout other-tensors      so have cooperative tensors
 *     narrow-lengths     maxBufferLength has another signature */
#pragma once

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "device/gpu/emulator/multiprocessor.h"
#include "device/gpu/metal/messages.h"

#define EXPORTED __attribute__((visibility("default")))
#define require(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))
PRINTF_LIKE(1) _Noreturn void violation(const char *format, ...);

long setting(const char *variable, long usual);
bool quirk(const char *name);

struct objc_method {
    const char *selector;
    void (*function)(void);
    bool fits;          /* the type through which yoke sends it */
    const char *absent; /* with this quirk */
    const char *only;   /* with this one */
};

/* A table of them ends with a zeroed one. */
#define FITS(name, function) _Generic(function, name##_method * : true, default : false)
#define METHOD(name, text, implementation)                                                                   \
    .selector = (text), .function = (void (*)(void))(implementation), .fits = FITS(name, implementation)

struct objc_class {
    const char *name;
    const struct objc_method *methods;
    size_t size;
    void (*destroy)(objc_id object); /* or NULL */
};

/* One that was released stays, so that its use is seen. */
struct objc_object {
    const struct objc_class *class;
    atomic_int references;
    objc_id next;
};

objc_id object_create(const struct objc_class *class);
objc_id object_retain(objc_id object);
void object_release(objc_id object);
objc_id object_autorelease(objc_id object);
void *object_as(objc_id object, const struct objc_class *class); /* which it must be, and alive */

objc_id string_create(const char *text); /* these two are autoreleased */
objc_id error_create(const char *text);
const char *string_text(objc_id string);

extern const struct objc_class OPTIONS_CLASS, DESCRIPTOR_CLASS, BUFFER_CLASS, RESIDENCY_CLASS, PIPELINE_CLASS;

struct shim_buffer {
    struct objc_object object;
    char *memory;
    size_t length;
    bool is_untracked;
    objc_id first_encoder;
    atomic_int users; /* unfinished dispatches */
};

bool residency_has(objc_id set, objc_id buffer); /* as of its last commit */

enum { MOST_BINDINGS = 31 };

struct shim_pipeline {
    struct objc_object object;
    struct gpu_kernel *kernel;
    const void **bindings; /* [MOST_BINDINGS]: where the kernel looks for them */
    uint32_t declared;     /* a bit for each */
};

objc_id new_library(objc_id device, objc_sel selector, objc_id source, objc_id options, objc_id *error);
objc_id new_pipeline(objc_id device, objc_sel selector, objc_id function, objc_id *error);
objc_id new_queue(objc_id device, objc_sel selector, uint64_t most_unfinished);
