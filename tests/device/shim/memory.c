/* Memory. What is not mapped or has been freed is protected, so a kernel that touches it crashes. */
#include <stdatomic.h>
#include <sys/mman.h>

#include "device/shim/shim.h"

enum { GRANULARITY = 2 << 20, FREE_MEGABYTES = 8 << 10 };
enum granule { UNMAPPED, MAPPED = 1, STARTS_MAPPING = 2, ACCESSIBLE = 4 };

static atomic_size_t taken;

static bool take(size_t size)
{
    bool fits =
        atomic_fetch_add(&taken, size) + size <= (size_t)setting("CUDA_SHIM_MEGABYTES", FREE_MEGABYTES) << 20;
    taken -= fits ? 0 : size;
    return fits;
}

static void *pointer_to(CUdeviceptr address)
{
    return emulator_memory(view_of(&(struct gpu_buffer){.address = address}));
}

static void protect(CUdeviceptr address, size_t size)
{
    RULE(mmap(pointer_to(address), size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0) != MAP_FAILED,
         "the stand-in needs memory");
}

/* New memory holds NaNs, as it may. */
static void open_range(CUdeviceptr address, size_t size)
{
    RULE(mprotect(pointer_to(address), size, PROT_READ | PROT_WRITE) == 0, "the stand-in needs memory");
    memset(pointer_to(address), 0xff, size);
}

static struct object *create_range(enum object_kind kind, size_t size)
{
    char *start =
        mmap(NULL, size + GRANULARITY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    RULE(size > 0 && start != MAP_FAILED, "a size must be positive");
    struct object *range = object_create(kind);
    range->buffer = (struct gpu_buffer){.size = size, size, round_up((uintptr_t)start, GRANULARITY)};
    if (kind != RESERVATION)
        open_range(range->buffer.address, size);
    return range;
}

static struct object *range_at(const char *call, CUdeviceptr address)
{
    struct object *range = first_object();
    while (range && !(range->alive && range->kind <= RESERVATION &&
                      address - range->buffer.address < range->buffer.size))
        range = range->next;
    if (!range)
        break_rule(call, "an address must be allocated");
    return range;
}

struct gpu_view accessible_view(const char *call, CUdeviceptr address)
{
    const struct object *range = range_at(call, address);
    size_t offset = address - range->buffer.address, end = range->buffer.size;
    if (range->granules)
        for (end = offset; end < range->buffer.size && range->granules[end / GRANULARITY] & ACCESSIBLE;)
            end = round_up(end + 1, GRANULARITY);
    return (struct gpu_view){&range->buffer, offset, end - offset};
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    *total = (size_t)FREE_MEGABYTES << 20;
    *free = setting("CUDA_SHIM_INTEGRATED", 0) ? 1 << 20 : *total - taken;
    return context_status(__func__);
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    RETURN_IF_FAILED(synchronize(__func__));
    if (!take(bytesize))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *dptr = create_range(DEVICE_MEMORY, bytesize)->buffer.address;
    return CUDA_SUCCESS;
}

/* After the GPU is lost, the emulator may still be running. */
static CUresult free_range(const char *call, CUdeviceptr address, enum object_kind kind)
{
    CUresult status = synchronize(call);
    struct object *range = checked_object(call, range_at(call, address), kind);
    RULE(range->buffer.address == address, "memory is freed by its first address");
    range->alive = false;
    taken -= kind == DEVICE_MEMORY ? range->buffer.size : 0;
    if (!status)
        protect(address, range->buffer.size);
    return status;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
    return free_range(__func__, dptr, DEVICE_MEMORY);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    RULE(Flags == CU_MEMHOSTALLOC_DEVICEMAP, "memory that kernels use must be mapped");
    RETURN_IF_FAILED(synchronize(__func__));
    *pp = pointer_to(create_range(HOST_MEMORY, bytesize)->buffer.address);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags)
{
    RULE(Flags == 0 && range_at(__func__, *pdptr = (uintptr_t)p)->kind == HOST_MEMORY,
         "it takes host memory and no flags");
    return context_status(__func__);
}

CUresult cuMemFreeHost(void *p)
{
    return free_range(__func__, (uintptr_t)p, HOST_MEMORY);
}

static CUresult copy(const char *call, CUdeviceptr device, void *to, const void *from, size_t size)
{
    RETURN_IF_FAILED(synchronize(call));
    RULE(size == 0 || accessible_view(call, device).size >= size,
         "a copy must stay within accessible memory");
    memcpy(to, from, size);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount)
{
    return copy(__func__, dstDevice, pointer_to(dstDevice), srcHost, ByteCount);
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount)
{
    return copy(__func__, srcDevice, dstHost, pointer_to(srcDevice), ByteCount);
}

static bool is_own(const CUmemLocation *location)
{
    CUdevice device;
    return location->type == CU_MEM_LOCATION_TYPE_DEVICE &&
           cuDeviceGet(&device, location->id) == CUDA_SUCCESS;
}

static bool is_plain(const CUmemAllocationProp *prop)
{
    static const unsigned char zeros[sizeof prop->allocFlags];
    return prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_own(&prop->location) &&
           !prop->requestedHandleTypes && !prop->win32HandleMetaData &&
           memcmp((const void *)&prop->allocFlags, zeros, sizeof zeros) == 0;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    RULE(is_plain(prop) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, "the properties must be valid");
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    RULE(size % GRANULARITY == 0 && !alignment && !addr && !flags, "it takes whole granules and no flags");
    RETURN_IF_FAILED(context_status(__func__));
    struct object *range = create_range(RESERVATION, size);
    range->granules = allocate(size / GRANULARITY + 1, 1);
    *ptr = range->buffer.address;
    return CUDA_SUCCESS;
}

/* Checks that these bits of all of a range's granules are as expected, and gives the first. */
static unsigned char *granules_of(const char *call, CUdeviceptr address, size_t size, enum granule bits,
                                  enum granule expected)
{
    const struct object *range = checked_object(call, range_at(call, address), RESERVATION);
    size_t offset = address - range->buffer.address;
    if (size == 0 || offset % GRANULARITY || size % GRANULARITY || size > range->buffer.size - offset)
        break_rule(call, "a range must be whole granules of one reservation");
    unsigned char *granules = range->granules + offset / GRANULARITY;
    for (size_t i = 0; i < size / GRANULARITY; i++)
        if ((granules[i] & bits) != expected)
            break_rule(call, expected ? "the range must be mapped" : "the range must not be mapped");
    return granules;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    struct object *range = range_at(__func__, ptr);
    RULE(granules_of(__func__, ptr, size, MAPPED, UNMAPPED) && size == range->buffer.size,
         "it takes a whole reservation");
    range->alive = false;
    return context_status(__func__);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop,
                     unsigned long long flags)
{
    RULE(size > 0 && size % GRANULARITY == 0 && is_plain(prop) && !flags,
         "it takes whole granules and no flags");
    RETURN_IF_FAILED(synchronize(__func__));
    if (!take(size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct object *allocation = object_create(ALLOCATION);
    allocation->count = size;
    *handle = (uintptr_t)allocation;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    OBJECT(pointer_to(handle), ALLOCATION)->alive = false;
    return context_status(__func__);
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    RULE(OBJECT(pointer_to(handle), ALLOCATION)->count == size && !offset && !flags,
         "it maps a whole allocation");
    RETURN_IF_FAILED(context_status(__func__));
    unsigned char *granules = granules_of(__func__, ptr, size, MAPPED, UNMAPPED);
    memset(granules, MAPPED, size / GRANULARITY);
    granules[0] |= STARTS_MAPPING;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    RULE(count == 1 && is_own(&desc->location) && desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
         "the access must be valid");
    unsigned char *granules = granules_of(__func__, ptr, size, MAPPED | ACCESSIBLE, MAPPED);
    for (size_t i = 0; i < size / GRANULARITY; i++)
        granules[i] |= ACCESSIBLE;
    open_range(ptr, size);
    return context_status(__func__);
}

/* This need not wait for the kernels that use the range, so it does not. */
CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    unsigned char *granules = granules_of(__func__, ptr, size, MAPPED, MAPPED);
    size_t count = 1;
    while ((granules[count] & (MAPPED | STARTS_MAPPING)) == MAPPED)
        count++;
    RULE(granules[0] & STARTS_MAPPING && count * GRANULARITY == size, "it takes exactly one mapping");
    memset(granules, UNMAPPED, count);
    taken -= size;
    RETURN_IF_FAILED(context_status(__func__));
    protect(ptr, size);
    return CUDA_SUCCESS;
}
