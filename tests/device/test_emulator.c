/* Faults that are planted in the real kernels, which the emulator must find. */
#include "device/gpu/gpu.h"
#include "device/pair.h"

static const struct fault {
    const char *kernel, *sound, *faulty, *words;
} * planted;

static const struct gpu_runtime_backend *real_calls;

static struct gpu_kernel *compile_with_fault(struct gpu_runtime *runtime, const char *name, const char *text)
{
    const char *place = strstr(name, planted->kernel) ? strstr(text, planted->sound) : NULL;
    if (!place)
        return real_calls->compile(runtime, name, text);
    char *changed =
        format_text("%.*s%s%s", (int)(place - text), text, planted->faulty, place + strlen(planted->sound));
    struct gpu_kernel *kernel = real_calls->compile(runtime, name, changed);
    free(changed);
    return kernel;
}

/* A norm and a product, for one token and for many. */
static bool run_with_fault(struct pair *pair)
{
    static struct gpu_runtime_backend calls;
    assert_ok(pair->devices[TESTED]);
    struct gpu_runtime *runtime = ((struct gpu *)pair->devices[TESTED])->runtime;
    calls = *(real_calls = runtime->calls);
    calls.compile = compile_with_fault;
    runtime->calls = &calls;
    yoke_array *x = input_of(pair->graph, 640);
    yoke_array *y = yoke_matmul(yoke_rms_norm(x, NULL, 1e-6f),
                                random_weight(pair->graph, format_named("nvfp4", 0), 0, 37, 640));
    assert_ok(subgraph_trace(&pair->part, x, y) && device_load(pair->devices[TESTED], &pair->part));
    struct program *program = pair->programs[TESTED] =
        program_create(pair->devices[TESTED], &pair->part, &(struct program_settings){.capacity.rows = 40});
    float *input = random_input(&pair->part, 40, 1, 1);
    bool ok = program;
    for (size_t rows = 1; ok && rows <= 40; rows += 39)
        ok = program_submit(program, &(struct submission){&(struct step){.rows = rows}, .input = input}) &&
             finish(program);
    free(input);
    return ok;
}

static void each_planted_fault_is_found(void **state)
{
    (void)state;
    static const struct fault faults[] = {
        {"none", "", "", "no fault"},
        {"split_k", "sums[i];\n    barrier();", "sums[i];", "no thread has written"},
        {"tiled", "&next);\n            barrier();", "&next);", "barrier"},
        /* Before an overwrite. The threads' order here would still give right results. */
        {"split_k", "        store_sum(task, a, task.first_panel, i, lane, total);",
         "partial_sums[lane] = total;", "with no barrier between them"},
        {"rms_norm", "= x;\n    barrier();", "= x;", "no thread has written"},
        {"split_k", "lesser(panel, panels_of(task.rows) - 1)", "panel", "bytes out of bounds"},
        {"split_k", "token < task.count &&", "", "writes 4 bytes out of bounds"},
        {"split_k", "partial_sums, MATMUL_WARPS", "partial_sums, 1", "out of bounds"},
        {"split_k", "panel * TILE_ROWS + row] =", "row] =", "another"},
        {"split_k", "partial_sums, MATMUL_WARPS", "partial_sums, 9000", "more than 32768 bytes"},
        {"split_k", "if (task.count == 0)", "if (thread_index == 5)", "have not all come to the same"},
        {"split_k", "if (task.count == 0)", "if (thread_index >= 64)", "some warps wait at a barrier"},
        {"split_k", "if (task.count == 0)", "if (", "cannot compile the kernel matmul_split_k"},
    };
    unsetenv("YOKE_TEST_DEVICE");
    setenv("YOKE_EMULATOR_CHECKS", "1", 1);
    for (planted = faults; planted < faults + COUNT_OF(faults); planted++) {
        struct pair pair = pair_of(tested_device(false, 0), 0);
        const char *outcome = run_with_fault(&pair) ? "no fault" : error_message();
        if (!strstr(outcome, planted->words))
            fail_msg("with \"%s\" for \"%s\", the emulator says: %s", planted->faulty, planted->sound,
                     outcome);
        close_pair(&pair);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_planted_fault_is_found)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
