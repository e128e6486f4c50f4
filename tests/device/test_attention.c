/* Attention over random shapes and pages, against doubles, and against itself however the work is shared. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "device/host_program.h"
#include "graph/operations.h"
#include "unit.h"

/* Several spans, of which the last is short. */
enum { TOKENS = 3100, PAGES = TOKENS / PAGE_TOKENS + 1, MOST_ROWS = 150, CHECKED = 160 };

static const struct example {
    size_t heads, n_kv_heads, width, value_dim, window;
    bool latent;
} EXAMPLES[] = {
    {2, 1, 64, 64, .window = 0},
    {6, 2, 24, 72, .window = 1500},
    {50, 1, 8, 6, .window = 70},
    {3, 1, 80, 32, .latent = true},
};

static size_t line_width(const struct example *e)
{
    return e->heads * e->width + e->n_kv_heads * (e->width + e->value_dim);
}

/* A token's queries, keys and values. A key's first number is large, as in trained models. */
static float input(const struct example *e, size_t position, size_t i)
{
    bool outlier = i == e->heads * e->width && !e->latent;
    return (float)(random_unit(position, i) - 0.5) * (outlier ? 16 : 2);
}

static yoke_array *heads_of(yoke_array *x, size_t first, size_t heads, size_t width)
{
    return yoke_reshape(yoke_slice(x, first, heads * width), SHAPE(DIM_TOKENS, heads, width));
}

static void feed(const struct example *e, struct host_program *program, size_t position,
                 const struct seq_chunk *chunk)
{
    size_t width = line_width(e);
    float *floats = program->input;
    for (size_t token = 0; token < chunk->count; token++)
        for (size_t i = 0; i < width; i++)
            floats[token * width + i] = input(e, position + token, i);
    struct step step = {chunk->count, NULL, 1, .chunks = chunk};
    assert_true(host_program_start(program, &step) &&
                host_program_advance(program, &(struct pending_collective){0}));
}

/* The results of the last CHECKED tokens, which go in steps of `rows`. */
static float *compute(const struct example *e, struct device_settings settings, size_t rows)
{
    struct graph *graph = graph_create();
    size_t width = line_width(e), queries = e->heads * e->width, out_width = e->heads * e->value_dim;
    float *zeros = allocate(width, sizeof *zeros), *results = allocate(CHECKED * out_width, sizeof *results);
    yoke_array *x = yoke_add(yoke_positions(graph), yoke_numbers(graph, SHAPE(width), zeros));
    yoke_array *v = heads_of(x, queries + e->n_kv_heads * e->width, e->n_kv_heads, e->value_dim);
    yoke_array *y =
        yoke_attention(heads_of(x, 0, e->heads, e->width), heads_of(x, queries, e->n_kv_heads, e->width),
                       e->latent ? NULL : v, 0.5f, (struct kv_cache){e->window, .value_dim = e->value_dim});
    struct subgraph part;
    assert_ok(graph_check(graph) && subgraph_trace(&part, x, y));
    struct device *device = device_create(&settings);
    struct host_program *program =
        host_program_create(device, &part, &(struct capacity){MOST_ROWS, 1, {PAGES, PAGES}}, NULL);
    assert_ok(program);
    uint32_t pages[PAGES];
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = (PAGES - i + rows) % PAGES;
    size_t first = TOKENS - CHECKED;
    for (size_t position = window_start(first, e->window), count; position < first; position += count) {
        /* Only the cache matters here, so each page poses as a sequence's first, and attends to no other. */
        struct page_table table = {0, 1, &pages[position / PAGE_TOKENS]};
        count = smaller(PAGE_TOKENS - position % PAGE_TOKENS, first - position);
        feed(e, program, position,
             &(struct seq_chunk){position % PAGE_TOKENS, count, .tables = {table, table}});
    }
    struct seq_chunk chunk = {first, .tables = {{0, PAGES, pages}, {0, PAGES, pages}}};
    for (; chunk.position < TOKENS; chunk.position += chunk.count) {
        chunk.count = smaller(rows, TOKENS - chunk.position);
        feed(e, program, chunk.position, &chunk);
        memcpy(results + (chunk.position - first) * out_width, program->output,
               chunk.count * out_width * sizeof *results);
    }
    host_program_free(program);
    device_free(device);
    subgraph_free(&part);
    graph_free(graph);
    free(zeros);
    return results;
}

static void attend_in_doubles(const struct example *e, size_t position, size_t head, double *out)
{
    size_t shared = head / (e->heads / e->n_kv_heads), key = (e->heads + shared) * e->width;
    size_t value = e->latent ? key : (e->heads + e->n_kv_heads) * e->width + shared * e->value_dim;
    double total = 0;
    for (size_t seen = window_start(position, e->window); seen <= position; seen++) {
        double score = 0;
        for (size_t i = 0; i < e->width; i++)
            score += (double)input(e, position, head * e->width + i) * input(e, seen, key + i);
        total += score = exp(0.5 * score);
        for (size_t i = 0; i < e->value_dim; i++)
            out[i] += score * input(e, seen, value + i);
    }
    for (size_t i = 0; i < e->value_dim; i++)
        out[i] /= total;
}

/* The length of the error over that of the result, for some of the tokens. */
static double error_of(const struct example *e, const float *results)
{
    double errors = 0, sizes = 0;
    for (size_t token = 0; token < CHECKED; token += 53)
        for (size_t head = 0; head < e->heads; head++) {
            double expected[128] = {0};
            attend_in_doubles(e, TOKENS - CHECKED + token, head, expected);
            for (size_t i = 0; i < e->value_dim; i++) {
                errors += pow(results[(token * e->heads + head) * e->value_dim + i] - expected[i], 2);
                sizes += pow(expected[i], 2);
            }
        }
    return sqrt(errors / sizes);
}

/* The bounds are four times a number's own rounding, since a score adds up that of many. F32's is that of
 * sums. */
static void it_is_near_doubles_and_the_same_however_shared(void **state)
{
    (void)state;
    static const struct {
        struct device_settings settings;
        double bound;
    } ways[] = {{{.precise = true}, 1e-5},
                {{.kv_bits = 16}, 0x1p-9},
                {{.kv_bits = 8}, 0x1p-6},
                {{.kv_bits = 4}, 0x1p-2},
                {{.precise = true, .kv_bits = 8}, 0x1p-6}};
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++)
        for (size_t way = 0; way < COUNT_OF(ways); way++) {
            struct device_settings settings = ways[way].settings;
            settings.threads = 1;
            float *alone = compute(e, settings, MOST_ROWS);
            double error = error_of(e, alone);
            if (!(error <= ways[way].bound))
                fail_msg("example %zu, way %zu: the error is %g", (size_t)(e - EXAMPLES), way, error);
            settings.threads = way % 2 ? 2 : 5;
            float *shared = compute(e, settings,
                                    way < 2    ? 1
                                    : way == 3 ? 147
                                               : 41); /* 147 takes several rounds */
            assert_memory_equal(shared, alone, CHECKED * e->heads * e->value_dim * sizeof *alone);
            free(shared);
            free(alone);
        }
}

static void a_long_operation_shows_progress_as_it_goes(void **state)
{
    (void)state;
    struct watchdog watchdog = {0};
    free(compute(&EXAMPLES[2], (struct device_settings){.threads = 1, .watchdog = &watchdog}, MOST_ROWS));
    assert_true(watchdog.progress >= CHECKED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_long_operation_shows_progress_as_it_goes),
                                       cmocka_unit_test(it_is_near_doubles_and_the_same_however_shared)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
