/* tool_collective_latency DEVICE: prints the seconds that an all-reduce of 16 KiB takes apart from the wire.
 * That is the copy to the host, the flags and the copy back, in a recorded step whose proxy answers at once.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/median.h"
#include "base/system.h"
#include "device/gpu/queue.h"

enum { WORDS = 4096, COLLECTIVES = 128, WARM_UPS = 2, STEPS = 9 };

static bool answer(void *context, const struct collective *collective)
{
    (void)context, (void)collective;
    return true;
}

static bool time_steps(struct gpu *gpu, struct gpu_view device, const struct gpu_buffer *host,
                       double *seconds)
{
    static const float zeros[WORDS];
    const struct collectives collectives = {answer, .context = NULL};
    struct command_list *list = command_list_create(&collectives);
    for (size_t i = 0; list && i < COLLECTIVES; i++) {
        struct copy back = copy_of(device, view_of(host), BLAME_ELSEWHERE);
        command_list_send(list, gpu, device, view_of(host), true,
                          (struct collective){COLLECTIVE_ALL_REDUCE, host->host, .count = WORDS});
        command_list_copy(list, gpu, &back);
    }
    bool ok =
        list && gpu->runtime->calls->write(gpu->runtime, device, zeros) && gpu_queue_start_proxy(gpu->queue);
    for (size_t step = 0; ok && step < WARM_UPS + STEPS; step++) {
        uint32_t ticket;
        double start = clock_now();
        ok = gpu_queue_submit(gpu->queue, list, NULL) && gpu_queue_mark(gpu->queue, &ticket) &&
             gpu_queue_finish(gpu->queue, ticket);
        seconds[step] = clock_now() - start;
    }
    command_list_release(list, gpu);
    gpu_queue_cancel(gpu->queue);
    return ok;
}

static bool measure(struct gpu *gpu)
{
    double seconds[WARM_UPS + STEPS];
    struct gpu_buffer *device = gpu_allocate(gpu, GPU_MEMORY_DEVICE, WORDS * sizeof(float), "a test");
    struct gpu_buffer *host = gpu_allocate(gpu, GPU_MEMORY_HOST, WORDS * sizeof(float), "a test");
    bool ok = device && host && gpu_compile(gpu) && time_steps(gpu, view_of(device), host, seconds);
    if (ok)
        printf("%g\n", median(seconds + WARM_UPS, STEPS) / COLLECTIVES);
    gpu_release(gpu, device);
    gpu_release(gpu, host);
    return ok;
}

int main(int argc, char **argv)
{
    bool ok = argc == 2 || failure("name a device");
    struct device *device = ok ? device_create(&(struct device_settings){1, .name = argv[1]}) : NULL;
    ok = device &&
         (device_info(device)->traits.kind == DEVICE_NATIVE_GPU ||
          failure("%s does not run our kernels", device_info(device)->name)) &&
         measure((struct gpu *)device);
    if (!ok)
        fprintf(stderr, "%s\n", error_message());
    device_free(device);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
