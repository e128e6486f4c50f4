/* Measures what a machine's threads can do at best, all at once. */
#include <math.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "base/system.h"
#include "device/cpu/instruction.h"

/* Memory is read in pieces, up to a total that is far beyond any processor's caches. */
enum { PIECE = 256 << 10, MOST_PIECES = 8192, TASKS_PER_THREAD = 32, ROUNDS = 4096 };

static const double READ_SECONDS = 0.3, MULTIPLY_SECONDS = 0.02;

struct roofline_benchmark {
    const struct kernels *kernels;
    const uint8_t *memory;
    size_t streams;
    enum form form;
    atomic_size_t done;
};

static void read_pieces(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    struct roofline_benchmark *gauge = context;
    gauge->kernels->read_memory(gauge->memory + first * PIECE, (end - first) * PIECE, gauge->streams);
    gauge->done += (end - first) * PIECE;
}

static void multiply(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    struct roofline_benchmark *gauge = context;
    alignas(LINE) float scratch[LIMIT_SCRATCH] = {0};
    gauge->done += gauge->kernels->multiply_only[gauge->form]((end - first) * ROUNDS, scratch);
}

/* Over a period, as a benchmark's speeds are: a shared machine's best moments are far above it. */
static double rate(const struct cpu_context *machine, size_t count, pool_work *work,
                   struct roofline_benchmark *gauge, double seconds)
{
    double start = clock_now(), now;
    gauge->done = 0;
    do
        pool_run(machine->pool, count, 1, work, gauge);
    while ((now = clock_now()) < start + seconds);
    return (double)gauge->done / (now - start);
}

struct roofline measure_roofline(const struct cpu_context *machine, const struct region *memory,
                                 enum form form)
{
    struct roofline_benchmark gauge = {machine->kernels, memory->data, .form = FORM_FLOATS};
    size_t pieces = smaller(memory->size / PIECE, MOST_PIECES);
    size_t tasks = TASKS_PER_THREAD * pool_threads(machine->pool);
    struct roofline limits = {.float_products = rate(machine, tasks, multiply, &gauge, MULTIPLY_SECONDS)};
    gauge.form = form;
    limits.quantized_products = rate(machine, tasks, multiply, &gauge, MULTIPLY_SECONDS);
    if (pieces == 0)
        return limits;
    /* Processors differ in how many streams they like. The better of two noisy rates is too high, so it is
     * taken again. */
    double seconds = fmin(READ_SECONDS, (double)pieces * 1e-3), rates[2];
    for (size_t i = 0; i < 2; i++) {
        gauge.streams = i ? 4 : 1;
        rates[i] = rate(machine, pieces, read_pieces, &gauge, seconds / 4);
    }
    gauge.streams = rates[1] > rates[0] ? 4 : 1;
    limits.read_bytes = rate(machine, pieces, read_pieces, &gauge, seconds);
    return limits;
}
