/* Tests whether a running kernel and the host really see each other's stores, with collectives of one rank.
 * In each, the host checks the payload's checksum and answers with another payload, which the next sends
 * back.
 */
#include <stdlib.h>
#include <xxhash.h>

#include "base/random.h"
#include "device/gpu/queue.h"

enum { ROUNDS = 6 };
static const double WAIT_SECONDS = 0.1;

struct flag_test {
    size_t round;
    uint64_t checksum;
};

static void fill(struct flag_test *test, uint32_t *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        words[i] = (uint32_t)random_bits(test->round, i);
    test->checksum = XXH3_64bits(words, count * sizeof *words);
    test->round++;
}

/* Payloads arrive in the first half of the memory and leave from the second, so a stale one never fits. */
static bool answer(void *context, const struct collective *collective)
{
    struct flag_test *test = context;
    uint32_t *words = (uint32_t *)collective->items;
    if (XXH3_64bits(words, collective->count * sizeof *words) != test->checksum)
        return failure("a payload was stale when its flag arrived");
    fill(test, words + collective->count, collective->count);
    return true;
}

static bool exchange(struct gpu *gpu, struct gpu_view device, const struct gpu_buffer *host)
{
    struct flag_test test = {0};
    const struct collectives collectives = {answer, .context = &test};
    struct gpu_view sent = {host, 0, device.size}, answered = {host, device.size, device.size};
    size_t count = device.size / sizeof(uint32_t);
    fill(&test, (uint32_t *)host->host + count, count);
    struct command_list *list = command_list_create(&collectives);
    for (size_t round = 0; list && round <= ROUNDS; round++) {
        struct copy copy = copy_of(device, answered, BLAME_NONE);
        command_list_copy(list, gpu, &copy);
        command_list_send(list, gpu, device, sent, false,
                          (struct collective){COLLECTIVE_BROADCAST, host->host, .count = count});
    }
    uint32_t ticket;
    bool ok = list && gpu_queue_start_proxy(gpu->queue) && gpu_queue_submit(gpu->queue, list, NULL) &&
              gpu_queue_mark(gpu->queue, &ticket) && gpu_queue_finish(gpu->queue, ticket);
    command_list_release(list, gpu);
    size_t expired = gpu_queue_take_expired_waits(gpu->queue);
    gpu_queue_cancel(gpu->queue);
    return ok && (expired <= ROUNDS / 2 || failure("a running kernel does not see the host's flags"));
}

bool gpu_test_flags(struct gpu *gpu, size_t bytes)
{
    struct gpu_buffer *device = gpu_allocate(gpu, GPU_MEMORY_DEVICE, bytes, "a test");
    struct gpu_buffer *host = gpu_allocate(gpu, GPU_MEMORY_HOST, 2 * bytes, "a test");
    double own_wait = gpu_queue_swap_wait(gpu->queue, WAIT_SECONDS);
    bool ok = device && host && gpu_queue_calibrate(gpu->queue) && exchange(gpu, view_of(device), host);
    gpu_queue_swap_wait(gpu->queue, own_wait);
    gpu_release(gpu, device);
    gpu_release(gpu, host);
    return ok;
}
