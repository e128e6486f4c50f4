/* tool_metal_mistakes MISTAKE: runs a kernel through Metal by hand, with the one mistake that is named. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/memory.h"
#include "device/gpu/kernels/arguments.h"
#include "device/gpu/metal/compiler.h"

#define MISTAKE(name) (strcmp(mistake, name) == 0)
static const char *mistake;

enum { CONCURRENT = 1, UNTRACKED = 256, BINDINGS = MOST_KERNEL_BUFFERS + 1 };

static void run_twice(objc_id queue, objc_id pipeline, objc_id buffer)
{
    objc_id commands = SEND(queue, command_buffer), buffers[BINDINGS];
    uint64_t offsets[BINDINGS] = {sizeof(uint32_t)};
    for (size_t i = 0; i < BINDINGS; i++)
        buffers[i] = buffer;
    objc_id encoder =
        SEND_WITH(commands, encoder, MISTAKE("concurrent") ? CONCURRENT : METAL_DISPATCH_TYPE_SERIAL);
    SEND_WITH(encoder, set_pipeline, pipeline);
    SEND_WITH(encoder, set_buffers, buffers, offsets, (struct metal_range){0, BINDINGS});
    SEND_WITH(encoder, set_bytes, offsets, sizeof *offsets, BINDINGS);
    for (int i = 0; i < 2; i++)
        SEND_WITH(encoder, dispatch, (struct metal_size){1, 1, 1}, (struct metal_size){WARP_LANES, 1, 1});
    SEND(encoder, end_encoding);
    SEND(commands, commit);
    while (SEND(commands, status) < METAL_COMMAND_BUFFER_STATUS_COMPLETED)
        usleep(100);
}

int main(int argc, char **argv)
{
    struct region page;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    if (argc != 2 || !objc_load(&(bool){false}) || !region_map(&page, sysconf(_SC_PAGESIZE), false))
        return EXIT_FAILURE;
    mistake = argv[1];
    objc_id device = objc.create_device();
    if (MISTAKE("selector"))
        SEND(device, end_encoding);
    if (MISTAKE("pool"))
        SEND(device, name);
    SEND(device, max_buffer_length);
    void *pool = objc.push_pool();
    objc_id pipeline = metal_compile(
        device, "count", "KERNEL(count, 32) { BUFFER(DEVICE uint, out, 0); out[thread_index]++; }", false);
    objc_id buffer =
        SEND_WITH(device, new_buffer, page.data, page.size, MISTAKE("untracked") ? UNTRACKED : 0, NULL);
    objc_id queue = SEND_WITH(device, new_queue, 2), descriptor = objc_new("MTLResidencySetDescriptor");
    objc_id set = SEND_WITH(device, new_residency_set, descriptor, NULL);
    SEND_WITH(queue, add_residency_set, set);
    SEND_WITH(set, add_allocation, buffer);
    if (!MISTAKE("residency"))
        SEND(set, commit);
    for (int i = 0; i < 2; i++)
        run_twice(queue, pipeline, buffer);
    objc.pop_pool(pool);
    objc_id owned[] = {queue, set, descriptor, pipeline, device, MISTAKE("leak") ? NULL : buffer};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        SEND(owned[i], release);
    return ((const uint32_t *)page.data)[1] == 4 ? EXIT_SUCCESS : EXIT_FAILURE;
}
