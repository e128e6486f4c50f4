/* Every Objective-C message that yoke sends: a name, the selector, the result and the parameters. On Apple's
 * arm64, objc_msgSend must be called through exactly such a type. Values are those of Apple's metal-cpp. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct objc_object *objc_id;
typedef const struct objc_selector *objc_sel;

struct metal_size {
    uint64_t width, height, depth;
};

struct metal_range {
    uint64_t location, length;
};

enum {
    METAL_UTF8_STRING_ENCODING = 4,
    METAL_GPU_FAMILY_APPLE7 = 1007,
    METAL_LANGUAGE_VERSION_3_2 = (3 << 16) + 2,
    METAL_LANGUAGE_VERSION_4_0 = 4 << 16,
    METAL_MATH_MODE_SAFE = 0,
    METAL_MATH_FLOATING_POINT_FUNCTIONS_PRECISE = 1,
    METAL_RESOURCE_STORAGE_MODE_SHARED = 0,
    METAL_DISPATCH_TYPE_SERIAL = 0,
    METAL_COMMAND_BUFFER_STATUS_COMPLETED = 4,
    METAL_COMMAND_BUFFER_STATUS_ERROR = 5,
};

#define METAL_MESSAGES(M)                                                                                    \
    M(alloc, "alloc", objc_id, (objc_id, objc_sel))                                                          \
    M(init, "init", objc_id, (objc_id, objc_sel))                                                            \
    M(retain, "retain", objc_id, (objc_id, objc_sel))                                                        \
    M(release, "release", void, (objc_id, objc_sel))                                                         \
    M(responds_to, "respondsToSelector:", bool, (objc_id, objc_sel, objc_sel))                               \
    M(string_with, "stringWithCString:encoding:", objc_id, (objc_id, objc_sel, const char *, uint64_t))      \
    M(utf8, "UTF8String", const char *, (objc_id, objc_sel))                                                 \
    M(description, "localizedDescription", objc_id, (objc_id, objc_sel))                                     \
    M(process_info, "processInfo", objc_id, (objc_id, objc_sel))                                             \
    M(system_version, "operatingSystemVersionString", objc_id, (objc_id, objc_sel))                          \
    M(name, "name", objc_id, (objc_id, objc_sel))                                                            \
    M(architecture, "architecture", objc_id, (objc_id, objc_sel))                                            \
    M(supports_family, "supportsFamily:", bool, (objc_id, objc_sel, int64_t))                                \
    M(max_buffer_length, "maxBufferLength", uint64_t, (objc_id, objc_sel))                                   \
    M(working_set_size, "recommendedMaxWorkingSetSize", uint64_t, (objc_id, objc_sel))                       \
    M(set_language_version, "setLanguageVersion:", void, (objc_id, objc_sel, uint64_t))                      \
    M(set_math_mode, "setMathMode:", void, (objc_id, objc_sel, int64_t))                                     \
    M(set_math_functions, "setMathFloatingPointFunctions:", void, (objc_id, objc_sel, int64_t))              \
    M(new_library, "newLibraryWithSource:options:error:", objc_id,                                           \
      (objc_id, objc_sel, objc_id, objc_id, objc_id *))                                                      \
    M(new_function, "newFunctionWithName:", objc_id, (objc_id, objc_sel, objc_id))                           \
    M(new_pipeline, "newComputePipelineStateWithFunction:error:", objc_id,                                   \
      (objc_id, objc_sel, objc_id, objc_id *))                                                               \
    M(max_threads, "maxTotalThreadsPerThreadgroup", uint64_t, (objc_id, objc_sel))                           \
    M(execution_width, "threadExecutionWidth", uint64_t, (objc_id, objc_sel))                                \
    M(new_buffer, "newBufferWithBytesNoCopy:length:options:deallocator:", objc_id,                           \
      (objc_id, objc_sel, const void *, uint64_t, uint64_t, const void *))                                   \
    M(new_residency_set, "newResidencySetWithDescriptor:error:", objc_id,                                    \
      (objc_id, objc_sel, objc_id, objc_id *))                                                               \
    M(add_allocation, "addAllocation:", void, (objc_id, objc_sel, objc_id))                                  \
    M(remove_allocation, "removeAllocation:", void, (objc_id, objc_sel, objc_id))                            \
    M(request_residency, "requestResidency", void, (objc_id, objc_sel))                                      \
    M(end_residency, "endResidency", void, (objc_id, objc_sel))                                              \
    M(commit, "commit", void, (objc_id, objc_sel))                                                           \
    M(new_queue, "newCommandQueueWithMaxCommandBufferCount:", objc_id, (objc_id, objc_sel, uint64_t))        \
    M(add_residency_set, "addResidencySet:", void, (objc_id, objc_sel, objc_id))                             \
    M(command_buffer, "commandBufferWithUnretainedReferences", objc_id, (objc_id, objc_sel))                 \
    M(encoder, "computeCommandEncoderWithDispatchType:", objc_id, (objc_id, objc_sel, uint64_t))             \
    M(set_pipeline, "setComputePipelineState:", void, (objc_id, objc_sel, objc_id))                          \
    M(set_buffers, "setBuffers:offsets:withRange:", void,                                                    \
      (objc_id, objc_sel, const objc_id *, const uint64_t *, struct metal_range))                            \
    M(set_bytes, "setBytes:length:atIndex:", void, (objc_id, objc_sel, const void *, uint64_t, uint64_t))    \
    M(dispatch, "dispatchThreadgroups:threadsPerThreadgroup:", void,                                         \
      (objc_id, objc_sel, struct metal_size, struct metal_size))                                             \
    M(end_encoding, "endEncoding", void, (objc_id, objc_sel))                                                \
    M(status, "status", uint64_t, (objc_id, objc_sel))                                                       \
    M(error, "error", objc_id, (objc_id, objc_sel))                                                          \
    M(end_time, "GPUEndTime", double, (objc_id, objc_sel))

#define DECLARE_METHOD(name, selector, result, parameters) typedef result name##_method parameters;
METAL_MESSAGES(DECLARE_METHOD)
