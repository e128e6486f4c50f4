/* The conformance suite, for what passes between ranks. The model's second layer uses the first's indices,
 * and its third the second's KV cache, as newer families do. Ranks are threads here. */
#include "device/pair.h"
#include "graph/boundary.h"
#include "graph/tensor_parallel.h"

#include <poll.h>

enum { HIDDEN = 96, HEADS = 6, HEAD_DIM = 16, LAYERS = 3, RANKS = 3, STEPS = 4, FIRST_ROWS = 13 };

static const double PRECISE_ERROR = 5e-5;

static yoke_array *project(yoke_array *x, size_t rows)
{
    return yoke_matmul(
        x, random_weight(x->graph, format_of_floats(DTYPE_BF16), 0, rows, shape_back(&x->shape, 1)));
}

static void record_model(struct graph *graph, yoke_array *states[LAYERS + 1])
{
    states[0] = yoke_embed(graph, random_weight(graph, format_of_floats(DTYPE_BF16), 0, 50, HIDDEN));
    yoke_array *indices = NULL, *cache = NULL;
    for (size_t layer = 0; layer < LAYERS; layer++) {
        yoke_array *h = yoke_rms_norm(states[layer], NULL, 1e-6f);
        if (layer == 0)
            indices = yoke_indexer(heads_of(h, 0, 2, 8),
                                   yoke_kv_write(heads_of(h, 16, 1, 8), NULL, (struct kv_cache){.stride = 1}),
                                   NULL, NULL, (struct indexer){.count = 11});
        if (layer < 1) {
            yoke_array *kv = heads_of(project(h, 4 * HEAD_DIM), 0, 2, 2 * HEAD_DIM);
            cache = yoke_kv_write(yoke_slice(kv, 0, HEAD_DIM), yoke_slice(kv, HEAD_DIM, HEAD_DIM),
                                  (struct kv_cache){.stride = 1});
        }
        yoke_array *y = yoke_attend(heads_of(project(h, HIDDEN), 0, HEADS, HEAD_DIM), cache,
                                    random_constant(graph, SHAPE(HEADS)), layer < 2 ? indices : NULL,
                                    (struct attention){.scale = 9});
        states[layer + 1] = yoke_add(states[layer], project(yoke_flatten(y), HIDDEN));
    }
    assert_ok(graph_check(graph));
}

static const struct program_settings SETTINGS = {.capacity = {FIRST_ROWS, 1, {1}}};

static struct step step_at(size_t index, struct seq_chunk *chunk)
{
    static const int32_t tokens[FIRST_ROWS + STEPS] = {3,  49, 7,  7, 20, 1,  0,  33,
                                                       18, 5,  41, 2, 9,  30, 31, 12};
    static const uint32_t page = 0;
    *chunk = (struct seq_chunk){index ? FIRST_ROWS + index - 1 : 0, index ? 1 : FIRST_ROWS,
                                .tables[CACHE_GROUP_FULL] = {0, 1, &page}};
    return (struct step){chunk->count, tokens + chunk->position, 1, .chunks = chunk};
}

static struct program *program_of(struct device *device, const struct subgraph *part,
                                  const struct program_settings *settings)
{
    struct program *program = NULL;
    assert_ok(device_load(device, part) && (program = program_create(device, part, settings)));
    return program;
}

/* The first stage is on one device and the others on the other, each way round. The second has no layers. */
static void live_values_cross_stages(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(true, 0), 0);
    yoke_array *states[LAYERS + 1];
    record_model(pair.graph, states);
    load_pair(&pair, NULL, states[LAYERS], SETTINGS);
    struct stage_graph stages[3];
    for (size_t first_side = 0; first_side < SIDES; first_side++) {
        static const size_t bounds[] = {0, 1, 1, LAYERS};
        struct subgraph parts[3] = {0};
        struct program *programs[3];
        for (size_t i = 0; i < 3; i++) {
            assert_ok(boundary_cut(&stages[i], states, LAYERS, bounds[i], bounds[i + 1], i == 0) &&
                      subgraph_trace(&parts[i], i ? stages[i].states[0] : NULL,
                                     stages[i].states[bounds[i + 1] - bounds[i]]));
            programs[i] = program_of(pair.devices[(first_side + (i > 0)) % SIDES], &parts[i], &SETTINGS);
        }
        assert_int_equal(shape_items(&parts[0].output->shape), HIDDEN + 11 + 4 * HEAD_DIM);
        for (size_t index = 0; index < STEPS; index++) {
            struct seq_chunk chunk;
            struct step step = step_at(index, &chunk);
            const float *rows = NULL;
            for (size_t i = 0; i < 3; i++)
                rows = run_program(programs[i], &step, rows);
            assert_below(
                worst_error(run_program(pair.programs[ORACLE], &step, NULL), rows, step.rows, HIDDEN),
                PRECISE_ERROR, "stages");
        }
        for (size_t i = 0; i < 3; i++) {
            program_free(programs[i]);
            subgraph_free(&parts[i]);
            graph_free(stages[i].graph);
        }
    }
    close_pair(&pair);
}

/* The ranks meet in each collective, and the last to come carries it out. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const struct collective *waiting[RANKS];
    size_t arrived, done, failing; /* the last is the number of the collective that fails, or 0 */
    int delay_milliseconds;        /* before a rank joins a collective */
} meeting = {PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

struct rank {
    size_t number;
    struct graph *graph;
    struct subgraph part;
    struct device *device;
    struct program *program;
    float results[(FIRST_ROWS + STEPS) * HIDDEN];
    char error[ERROR_CAPACITY];
};

static void carry_out(const struct collective *const *all)
{
    size_t count = all[0]->count;
    for (size_t rank = 1; rank < RANKS; rank++)
        for (size_t i = 0; i < count; i++)
            if (all[0]->kind == COLLECTIVE_ALL_REDUCE)
                all[0]->items[i] += all[rank]->items[i];
            else
                all[0]->items[rank * count + i] = all[rank]->items[rank * count + i];
    for (size_t rank = 1; rank < RANKS; rank++)
        memcpy(all[rank]->items, all[0]->items,
               count * (all[0]->kind == COLLECTIVE_ALL_REDUCE ? 1 : RANKS) * sizeof(float));
}

static bool meet(void *context, const struct collective *collective)
{
    poll(NULL, 0, meeting.delay_milliseconds);
    pthread_mutex_lock(&meeting.lock);
    size_t number = meeting.done + 1;
    meeting.waiting[((struct rank *)context)->number] = collective;
    if (number != meeting.failing && ++meeting.arrived == RANKS) {
        carry_out(meeting.waiting);
        meeting.arrived = 0;
        meeting.done++;
        pthread_cond_broadcast(&meeting.changed);
    }
    while (number != meeting.failing && meeting.done < number)
        pthread_cond_wait(&meeting.changed, &meeting.lock);
    pthread_mutex_unlock(&meeting.lock);
    return number != meeting.failing || failure("the cable was pulled");
}

/* Two steps are queued before the first wait. */
static void *run_rank(void *argument)
{
    struct rank *rank = argument;
    for (size_t index = 0; index < STEPS; index++) {
        struct seq_chunk chunk;
        struct step step = step_at(index, &chunk);
        bool waits = index != 1;
        if (!program_submit(rank->program, &(struct submission){&step, .downloads = waits}) ||
            (waits && !finish(rank->program))) {
            error_copy(rank->error);
            break;
        }
        if (waits)
            memcpy(rank->results + chunk.position * HIDDEN, program_output(rank->program),
                   step.rows * HIDDEN * sizeof(float));
    }
    return NULL;
}

static void run_ranks(struct rank *ranks)
{
    pthread_t threads[RANKS];
    meeting.done = meeting.arrived = 0;
    for (struct rank *rank = ranks; rank < ranks + RANKS; rank++) {
        struct program_settings settings = SETTINGS;
        settings.collectives = (struct collectives){meet, NULL, rank};
        *rank->error = '\0';
        rank->program = program_of(rank->device, &rank->part, &settings);
    }
    for (size_t i = 0; i < RANKS; i++)
        assert_ok(system_start_thread(&threads[i], run_rank, &ranks[i]));
    for (size_t i = 0; i < RANKS; i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < RANKS; i++)
        program_free(ranks[i].program);
}

/* One rank is the tested device and the others are CPUs. Its share of the heads starts and ends within a
 * group. */
static void check_tensor_split(const char *wait_milliseconds, float *results)
{
    static struct rank ranks[RANKS];
    setenv("YOKE_GPU_WAIT_MS", wait_milliseconds, 1);
    struct pair pair = pair_of(tested_device(true, 0), 0);
    yoke_array *states[LAYERS + 1];
    record_model(pair.graph, states);
    for (size_t i = 0; i < RANKS; i++) {
        struct rank *rank = &ranks[i];
        *rank =
            (struct rank){i, graph_create(),
                          .device = i == 1 ? pair.devices[TESTED]
                                           : device_create(&(struct device_settings){1, .precise = true})};
        assert_ok(tensor_parallel_layers(rank->graph,
                                         &(struct shard_spec){i, RANKS, (double[]){1, 1, 1}, false}, true,
                                         states, LAYERS + 1, &rank->part));
    }
    meeting.failing = 5;
    run_ranks(ranks);
    for (size_t i = 0; i < RANKS; i++)
        assert_string_equal(ranks[i].error, "the cable was pulled");
    meeting.failing = 0;
    size_t waits = device_info(ranks[1].device)->synchronisations;
    run_ranks(ranks); /* on the same devices */
    assert_string_equal(ranks[1].error, "");
    assert_int_equal(device_info(ranks[1].device)->synchronisations - waits, STEPS - 1);
    assert_int_equal(device_info(ranks[1].device)->expired_waits > 0, strcmp(wait_milliseconds, "0") == 0);

    assert_ok(subgraph_trace(&pair.part, NULL, states[LAYERS]));
    pair.programs[ORACLE] = program_of(pair.devices[ORACLE], &pair.part, &SETTINGS);
    for (size_t index = 0; index < STEPS; index++) {
        struct seq_chunk chunk;
        struct step step = step_at(index, &chunk);
        const float *expected = run_program(pair.programs[ORACLE], &step, NULL);
        for (size_t i = 0; index != 1 && i < RANKS; i++)
            assert_below(worst_error(expected, ranks[i].results + chunk.position * HIDDEN, step.rows, HIDDEN),
                         PRECISE_ERROR, "a rank");
    }
    memcpy(results, ranks[1].results, sizeof ranks[1].results);
    close_pair(&pair);
    for (size_t i = 0; i < RANKS; i++) {
        device_free(i == 1 ? NULL : ranks[i].device);
        subgraph_free(&ranks[i].part);
        graph_free(ranks[i].graph);
    }
}

static void collectives_survive_a_failure_and_waits_that_expire(void **state)
{
    (void)state;
    static float patient[(FIRST_ROWS + STEPS) * HIDDEN], impatient[COUNT_OF(patient)];
    check_tensor_split("2000", patient);
    /* A wait expires only if the device looks before the collective is done. */
    meeting.delay_milliseconds = 20;
    check_tensor_split("0", impatient);
    assert_memory_equal(patient, impatient, sizeof patient);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(live_values_cross_stages),
        cmocka_unit_test(collectives_survive_a_failure_and_waits_that_expire),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
