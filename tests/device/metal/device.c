/* The device, its buffers and residency sets. */
#include "shim.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

EXPORTED objc_id MTLCreateSystemDefaultDevice(void);

enum { APPLE7 = 1007, UNTRACKED = 256, MOST_RESIDENT = 1024 };

static void destroy_buffer(objc_id object)
{
    require(((struct shim_buffer *)object)->users == 0, "a buffer was released under a command buffer");
}

static const struct objc_method NO_METHODS[] = {{0}};
const struct objc_class BUFFER_CLASS = {"MTLBuffer", NO_METHODS, sizeof(struct shim_buffer), destroy_buffer};
const struct objc_class DESCRIPTOR_CLASS = {"MTLResidencySetDescriptor", NO_METHODS,
                                            .size = sizeof(struct objc_object)};

struct shim_residency {
    struct objc_object object;
    struct residents {
        objc_id buffers[MOST_RESIDENT];
        size_t count;
    } added, committed;
};

static pthread_mutex_t residency_lock = PTHREAD_MUTEX_INITIALIZER;

static size_t place_among(const struct residents *residents, objc_id buffer)
{
    size_t place = 0;
    while (place < residents->count && residents->buffers[place] != buffer)
        place++;
    return place;
}

bool residency_has(objc_id set, objc_id buffer)
{
    const struct residents *committed = &((struct shim_residency *)set)->committed;
    pthread_mutex_lock(&residency_lock);
    bool has = place_among(committed, buffer) < committed->count;
    pthread_mutex_unlock(&residency_lock);
    return has;
}

static void add_allocation(objc_id self, objc_sel selector, objc_id buffer)
{
    (void)selector;
    struct residents *added = &((struct shim_residency *)self)->added;
    require(added->count < MOST_RESIDENT, "this shim keeps %d buffers resident", MOST_RESIDENT);
    added->buffers[added->count++] = object_retain(object_as(buffer, &BUFFER_CLASS));
}

static void remove_allocation(objc_id self, objc_sel selector, objc_id buffer)
{
    (void)selector;
    struct residents *added = &((struct shim_residency *)self)->added;
    size_t place = place_among(added, buffer);
    require(place < added->count, "a buffer is removed from a set that lacks it");
    added->buffers[place] = added->buffers[--added->count];
    object_release(buffer);
}

static void commit_set(objc_id self, objc_sel selector)
{
    (void)selector;
    struct shim_residency *set = (struct shim_residency *)self;
    pthread_mutex_lock(&residency_lock);
    set->committed = set->added;
    pthread_mutex_unlock(&residency_lock);
}

/* A queue's sets are made resident anyway, only later. */
static void hint(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
}

static void destroy_set(objc_id object)
{
    const struct residents *added = &((struct shim_residency *)object)->added;
    for (size_t i = 0; i < added->count; i++)
        object_release(added->buffers[i]);
}

const struct objc_class RESIDENCY_CLASS = {
    "MTLResidencySet",
    (const struct objc_method[]){{METHOD(add_allocation, "addAllocation:", add_allocation)},
                                 {METHOD(remove_allocation, "removeAllocation:", remove_allocation)},
                                 {METHOD(commit, "commit", commit_set)},
                                 {METHOD(request_residency, "requestResidency", hint)},
                                 {METHOD(end_residency, "endResidency", hint)},
                                 {0}},
    sizeof(struct shim_residency), destroy_set};

static objc_id new_residency_set(objc_id self, objc_sel selector, objc_id descriptor, objc_id *error)
{
    (void)self, (void)selector, (void)error;
    object_as(descriptor, &DESCRIPTOR_CLASS);
    return object_create(&RESIDENCY_CLASS);
}

static objc_id architecture_name(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    char name[32];
    snprintf(name, sizeof name, "applegpu_g%ldd", setting("METAL_SHIM_GENERATION", 15));
    return string_create(name);
}

static const struct objc_class ARCHITECTURE_CLASS = {
    "MTLArchitecture", (const struct objc_method[]){{METHOD(name, "name", architecture_name)}, {0}},
    .size = sizeof(struct objc_object)};

static objc_id architecture(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    return object_autorelease(object_create(&ARCHITECTURE_CLASS));
}

static objc_id device_name(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    return string_create(quirk("intel") ? "Intel Iris" : "Stand-in");
}

static bool supports_family(objc_id self, objc_sel selector, int64_t family)
{
    (void)self, (void)selector;
    return family == APPLE7 && !quirk("intel");
}

static uint64_t max_buffer_length(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    return (uint64_t)setting("METAL_SHIM_BUFFER_KB", 8 << 20) << 10;
}

static uint32_t narrow_length(objc_id self, objc_sel selector)
{
    return (uint32_t)max_buffer_length(self, selector);
}

static uint64_t working_set_size(objc_id self, objc_sel selector)
{
    (void)self, (void)selector;
    return (uint64_t)2 << 30;
}

static objc_id new_buffer(objc_id self, objc_sel selector, const void *memory, uint64_t length,
                          uint64_t options, const void *deallocator)
{
    size_t page = sysconf(_SC_PAGESIZE);
    require(length && length % page == 0 && (uintptr_t)memory % page == 0, "a buffer is whole pages");
    require(length <= max_buffer_length(self, selector), "a buffer is longer than maxBufferLength");
    require((options & ~(uint64_t)UNTRACKED) == 0 && !deallocator, "such a buffer is shared");
    struct shim_buffer *buffer = (struct shim_buffer *)object_create(&BUFFER_CLASS);
    buffer->memory = (char *)memory;
    buffer->length = length;
    buffer->is_untracked = options;
    return &buffer->object;
}

static const struct objc_class DEVICE_CLASS = {
    "MTLDevice",
    (const struct objc_method[]){
        {METHOD(name, "name", device_name)},
        {METHOD(architecture, "architecture", architecture)},
        {METHOD(supports_family, "supportsFamily:", supports_family)},
        {METHOD(max_buffer_length, "maxBufferLength", narrow_length), .only = "narrow-lengths"},
        {METHOD(max_buffer_length, "maxBufferLength", max_buffer_length)},
        {METHOD(working_set_size, "recommendedMaxWorkingSetSize", working_set_size)},
        {METHOD(new_library, "newLibraryWithSource:options:error:", new_library)},
        {METHOD(new_pipeline, "newComputePipelineStateWithFunction:error:", new_pipeline)},
        {METHOD(new_buffer, "newBufferWithBytesNoCopy:length:options:deallocator:", new_buffer)},
        {METHOD(new_residency_set, "newResidencySetWithDescriptor:error:", new_residency_set),
         .absent = "macos-14"},
        {METHOD(new_queue, "newCommandQueueWithMaxCommandBufferCount:", new_queue)},
        {0}},
    .size = sizeof(struct objc_object)};

objc_id MTLCreateSystemDefaultDevice(void)
{
    return object_create(&DEVICE_CLASS);
}
