#include "device/gpu/tuning.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "device/gpu/queue.h"
#include "device/gpu/weights.h"
#include "graph/operations.h"

/* The matrix grows until a step is long enough to time, or until it is larger than any GPU's caches. */
enum { COLUMNS = 4096, FEWEST_ROWS = 128, MOST_ROWS = 1 << 16, ROW_GROWTH = 8, PREFILL_TOKENS = 128 };
enum { ROUNDS = 3, MOST_STEPS = 16 };

static const double ROUND_SECONDS = 0.004, STEP_SECONDS = 60;
static const double NOTICEABLE = 1.03, MOST_ACCELERATOR_ERROR = 0.005;

bool gpu_tuning_parse(const char *text, struct gpu_tuning *tuning)
{
    char digits[4];
    int end = 0;
    if (sscanf(text, "%c,%c,%c,%c%n", digits, digits + 1, digits + 2, digits + 3, &end) != 4 || text[end] ||
        !strchr("124", digits[0]) || !strchr("12", digits[1]) || !strchr("01", digits[2]) ||
        !strchr("01", digits[3]))
        return failure("a tuning is written as in 2,2,0,0, not '%.40s'", text);
    *tuning = (struct gpu_tuning){digits[0] - '0', digits[1] - '0', digits[2] == '1', digits[3] == '1'};
    return true;
}

void gpu_tuning_format(const struct gpu_tuning *tuning, char text[static TUNING_TEXT_BYTES])
{
    snprintf(text, TUNING_TEXT_BYTES, "%u,%u,%d,%d", tuning->decode_panels, tuning->prefill_panels,
             tuning->matvec, tuning->accelerators);
}

/* One product in NVFP4, with the result of the default kernels. */
struct tuning_bench {
    struct gpu *gpu;
    size_t tokens, rows;
    float *input, *expected;
    struct weight weight;
    struct graph *graph;
    struct subgraph part;
};

static void unload(struct tuning_bench *bench)
{
    gpu_weights_free(bench->gpu);
    subgraph_free(&bench->part);
    graph_free(bench->graph);
    free(bench->expected);
    *bench = (struct tuning_bench){bench->gpu, bench->tokens, .input = bench->input};
}

static bool load(struct tuning_bench *bench, size_t rows)
{
    unload(bench);
    bench->rows = rows;
    bench->weight = (struct weight){"nvfp4", 0, rows, COLUMNS, .stored_rows = rows};
    if (!format_parse("nvfp4", &bench->weight.format) || !(bench->graph = graph_create()))
        return false;
    yoke_array *x =
        graph_record(bench->graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, COLUMNS)});
    yoke_array *y = yoke_matmul(x, &bench->weight);
    return graph_check(bench->graph) && subgraph_trace(&bench->part, x, y) &&
           device_load(&bench->gpu->device, &bench->part);
}

static bool run_steps(const struct tuning_bench *bench, struct program *program, size_t steps, bool downloads)
{
    const struct seq_chunk chunk = {.count = bench->tokens};
    const struct submission submission = {&(struct step){bench->tokens, NULL, 1, .chunks = &chunk},
                                          bench->input, .downloads = downloads};
    bool ok = true, done = false;
    for (size_t i = 0; ok && i < steps; i++)
        ok = program_submit(program, &submission);
    return ok && program_wait(program, clock_now() + STEP_SECONDS, &done) &&
           (done || failure("a step has not ended in %g s", STEP_SECONDS));
}

static bool agrees(struct tuning_bench *bench, const float *found, bool exactly)
{
    size_t count = bench->tokens * bench->rows;
    if (!bench->expected)
        return (bench->expected = allocate(count, sizeof *found)) &&
               memcpy(bench->expected, found, count * sizeof *found);
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow(bench->expected[i] - found[i], 2);
        size += pow(bench->expected[i], 2);
    }
    return sqrt(error / size) <= (exactly ? 0 : MOST_ACCELERATOR_ERROR) ||
           failure("their product is off by %.2g%%", 100 * sqrt(error / size));
}

/* The seconds of a step in the best round, or infinity after a failure. */
static double time_tuning(struct tuning_bench *bench, struct gpu_tuning tuning)
{
    bench->gpu->kernels.tuning = tuning;
    struct program *program = program_create(&bench->gpu->device, &bench->part,
                                             &(struct program_settings){.capacity.rows = bench->tokens});
    bool ok = program && run_steps(bench, program, 1, true) &&
              agrees(bench, program_output(program), !tuning.accelerators);
    double best = INFINITY;
    for (size_t round = 0, steps = 1; ok && round < ROUNDS; round++) {
        double start = clock_now();
        ok = run_steps(bench, program, steps, false);
        best = fmin(best, (clock_now() - start) / (double)steps);
        steps = (size_t)fmin(ROUND_SECONDS / best + 1, MOST_STEPS);
    }
    program_free(program);
    kernel_table_drop_failed(&bench->gpu->kernels);
    return ok ? best : INFINITY;
}

/* The first candidate has the defaults, and only its failure is one of the whole. */
static bool choose_fastest(struct gpu *gpu, size_t tokens, const struct gpu_tuning *candidates, size_t count,
                           struct gpu_tuning *best)
{
    struct tuning_bench bench = {gpu, tokens, .input = allocate(tokens * COLUMNS, sizeof(float))};
    for (size_t i = 0; bench.input && i < tokens * COLUMNS; i++)
        bench.input[i] = (float)random_unit(1, i) - 0.5f;
    double least = bench.input ? 0 : INFINITY;
    for (size_t rows = FEWEST_ROWS; rows <= MOST_ROWS && least < ROUND_SECONDS / 2; rows *= ROW_GROWTH)
        least = load(&bench, rows) ? time_tuning(&bench, candidates[0]) : INFINITY;
    *best = candidates[0];
    for (size_t i = 1; isfinite(least) && i < count; i++) {
        double seconds = time_tuning(&bench, candidates[i]);
        if (isinf(seconds) && candidates[i].accelerators && i + 1 == count)
            gpu_remark(gpu, "the Neural Accelerators are not used");
        if (seconds * NOTICEABLE < least) {
            least = seconds;
            *best = candidates[i];
        }
    }
    unload(&bench);
    free(bench.input);
    return isfinite(least);
}

bool gpu_tune(struct gpu *gpu)
{
    static const struct gpu_tuning for_decode[] = {
        {2, 2, false, false}, {1, 2, false, false}, {4, 2, false, false}, {2, 2, true, false}};
    static const struct gpu_tuning for_prefill[] = {
        {2, 2, false, false}, {2, 1, false, false}, {2, 1, false, true}, {2, 2, false, true}};
    struct gpu_tuning decode, prefill;
    if (!choose_fastest(gpu, 1, for_decode, COUNT_OF(for_decode), &decode) ||
        !choose_fastest(gpu, PREFILL_TOKENS, for_prefill, gpu->runtime->has_accelerators ? 4 : 2, &prefill))
        return false;
    gpu->kernels.tuning = (struct gpu_tuning){decode.decode_panels, prefill.prefill_panels, decode.matvec,
                                              prefill.accelerators};
    return true;
}
