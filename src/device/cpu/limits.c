/* Measures what a machine's threads can do at best, all at once. */
#include <math.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "base/system.h"
#include "device/cpu/instruction.h"

/* Memory is read in pieces, up to a total that is far beyond any processor's caches. */
enum { PIECE = 256 << 10, MOST_PIECES = 8192, PASSES = 5, TASKS_PER_THREAD = 32, ROUNDS = 4096 };

struct gauge {
    const struct kernels *kernels;
    const uint8_t *memory;
    size_t streams;
    enum form form;
    atomic_size_t done;
};

static void read_pieces(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    struct gauge *gauge = context;
    gauge->kernels->read_memory(gauge->memory + first * PIECE, (end - first) * PIECE, gauge->streams);
    gauge->done += (end - first) * PIECE;
}

static void multiply(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    struct gauge *gauge = context;
    alignas(LINE) float scratch[LIMIT_SCRATCH] = {0};
    gauge->done += gauge->kernels->multiply_only[gauge->form]((end - first) * ROUNDS, scratch);
}

static double best_rate(const struct machine *machine, size_t count, pool_work *work, struct gauge *gauge)
{
    double best = 0;
    for (size_t pass = 0; pass < PASSES; pass++) {
        double start = clock_now();
        gauge->done = 0;
        pool_run(machine->pool, count, 1, work, gauge);
        best = fmax(best, (double)gauge->done / fmax(clock_now() - start, 1e-9));
    }
    return best;
}

struct limits measure_limits(const struct machine *machine, const struct region *memory)
{
    struct gauge gauge = {machine->kernels, memory->data, .streams = 1};
    size_t pieces = smaller(memory->size / PIECE, MOST_PIECES);
    size_t tasks = TASKS_PER_THREAD * pool_threads(machine->pool);
    struct limits limits = {.read_bytes = best_rate(machine, pieces, read_pieces, &gauge)};
    gauge.streams = 4;
    limits.read_bytes = fmax(limits.read_bytes, best_rate(machine, pieces, read_pieces, &gauge));
    limits.float_products = best_rate(machine, tasks, multiply, &gauge);
    gauge.form = FORM_BLOCKS;
    limits.byte_products = best_rate(machine, tasks, multiply, &gauge);
    return limits;
}
