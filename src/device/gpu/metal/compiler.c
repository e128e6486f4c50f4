#include "device/gpu/metal/compiler.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "device/gpu/embedded.h"
#include "device/gpu/kernels/arguments.h"

struct metal_source metal_source_of(const char *name, const char *text, bool system_coherence)
{
    bool uses_tensors = strstr(text, "#define WIDE_MMA 1\n");
    return (struct metal_source){format_text("%s%s%s%s#line 1 \"%s\"\n%s",
                                             system_coherence ? "#define SYSTEM_COHERENCE\n" : "",
                                             arguments_h, metal_prelude_h,
                                             uses_tensors ? (const char *)tensor_prelude_h : "", name, text),
                                 uses_tensors};
}

/* Later versions of the language have broken sources, and fast maths assumes that there are no infinities. */
static objc_id compile_library(objc_id device, struct metal_source source)
{
    objc_id options = objc_new("MTLCompileOptions"), error = NULL;
    SEND_WITH(options, set_language_version,
              source.uses_tensors ? METAL_LANGUAGE_VERSION_4_0 : METAL_LANGUAGE_VERSION_3_2);
    SEND_WITH(options, set_math_mode, METAL_MATH_MODE_SAFE);
    SEND_WITH(options, set_math_functions, METAL_MATH_FLOATING_POINT_FUNCTIONS_PRECISE);
    objc_id library = SEND_WITH(device, new_library, objc_string(source.text), options, &error);
    SEND(options, release);
    if (!library)
        objc_failure("compile it", error);
    return library;
}

static objc_id create_pipeline(objc_id device, objc_id library, const char *name)
{
    objc_id function = SEND_WITH(library, new_function, objc_string(name)), error = NULL;
    objc_id pipeline = function ? SEND_WITH(device, new_pipeline, function, &error) : NULL;
    SEND(function, release);
    if (!pipeline) {
        objc_failure("make its pipeline", error);
        return NULL;
    }
    uint64_t lanes = SEND(pipeline, execution_width);
    if (lanes == WARP_LANES)
        return pipeline;
    error_set("its SIMD groups have %d lanes, not %d", (int)lanes, WARP_LANES);
    SEND(pipeline, release);
    return NULL;
}

objc_id metal_compile(objc_id device, const char *name, const char *text, bool system_coherence)
{
    struct metal_source source = metal_source_of(name, text, system_coherence);
    void *pool = objc.push_pool();
    objc_id library = source.text ? compile_library(device, source) : NULL;
    objc_id pipeline = library ? create_pipeline(device, library, name) : NULL;
    SEND(library, release);
    objc.pop_pool(pool);
    free(source.text);
    return pipeline;
}
