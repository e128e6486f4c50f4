/* Measures a GPU's limits: a plain read of its weights, and matrix instructions alone. */
#include "base/system.h"
#include "device/gpu/embedded.h"
#include "device/gpu/queue.h"
#include "device/gpu/weights.h"

enum {
    THREADS = 256,
    ROUND_BYTES = 4 * THREADS * 16,
    READ_ROUNDS = 16,
    MULTIPLY_ROUNDS = 64,
    MOST_BLOCKS = 1 << 20
};

/* A block's eight warps each run eight instructions in a round. */
enum { ROUND_PRODUCTS = THREADS / WARP_LANES * 8 * TILE_ROWS * TILE_TOKENS * 16 };

static const double LEAST_SECONDS = 0.05;

/* Blocks a second. The work doubles until it takes long enough to time: first the blocks, and then the
 * launches. */
static double block_rate(struct gpu *gpu, struct gpu_launch launch, size_t most_blocks)
{
    for (size_t blocks = 1, launches = 1;;) {
        struct command_list *list = command_list_create(NULL);
        uint32_t ticket;
        launch.grid[0] = blocks;
        for (size_t i = 0; list && i < launches; i++)
            command_list_add(list, &(struct gpu_command){.launch = launch});
        double start = clock_now();
        bool ok = list && gpu_queue_submit(gpu->queue, list, NULL) && gpu_queue_mark(gpu->queue, &ticket) &&
                  gpu_queue_finish(gpu->queue, ticket);
        double seconds = clock_now() - start;
        command_list_release(list, gpu);
        if (!ok || seconds >= LEAST_SECONDS)
            return ok ? (double)(blocks * launches) / seconds : 0;
        launches *= blocks == most_blocks ? 2 : 1;
        blocks = smaller(2 * blocks, most_blocks);
    }
}

struct roofline gpu_measure(struct device *device)
{
    struct gpu *gpu = (struct gpu *)device;
    const struct kernel_entry *read =
        kernel_table_add(&gpu->kernels, "read_memory", NULL, KERNEL_FILES(roofline_h));
    const struct kernel_entry *multiply =
        kernel_table_add(&gpu->kernels, "multiply_only", NULL, KERNEL_FILES(roofline_h));
    struct roofline limits = {0};
    if (!read || !multiply || !gpu_queue_drain(gpu->queue) || !gpu_compile(gpu))
        return limits;
    size_t synchronisations = device->info.synchronisations;
    struct gpu_view weights = gpu_weights_largest_buffer(gpu);
    struct gpu_launch launch = {multiply->kernel,
                                {1, 1, 1},
                                THREADS,
                                1,
                                {view_of(gpu->sampled), weights},
                                .arguments = {MULTIPLY_ROUNDS}};
    limits.quantized_products = limits.float_products =
        block_rate(gpu, launch, MOST_BLOCKS) * MULTIPLY_ROUNDS * ROUND_PRODUCTS;
    if (device->info.traits.precise) /* each product is six of terms */
        limits.quantized_products = limits.float_products /= 6;
    size_t blocks = weights.size / (READ_ROUNDS * ROUND_BYTES);
    launch.kernel = read->kernel;
    launch.arguments[0] = READ_ROUNDS;
    limits.read_bytes = blocks ? block_rate(gpu, launch, blocks) * READ_ROUNDS * ROUND_BYTES : 0;
    device->info.synchronisations = synchronisations;
    return limits;
}
