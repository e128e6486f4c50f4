/* The CPU's sinks, masks, and transient and sparse caches, against the definition in doubles. */
#include "device/pair.h"

enum {
    HEADS = 4,
    KV_HEADS = 2,
    DIM = 12,
    KEYS = HEADS * DIM,
    VALUES = KEYS + KV_HEADS * DIM,
    WIDTH = VALUES + KV_HEADS * DIM,
    LONGEST = 90,
};

struct variant {
    struct kv_cache cache;
    enum attention_mask mask;
    bool sinks;
};

static const float SINKS[HEADS] = {-1, 0, 2, 30};

static bool is_visible(const struct variant *v, size_t own, size_t other)
{
    return (v->mask == MASK_NONE || other <= own) && other >= window_start(own, v->cache.window) &&
           (other + 1) % larger(v->cache.stride, 1) == 0;
}

static void attend(const struct variant *v, const float *chunk, size_t count, size_t own, size_t head,
                   float *out)
{
    const float *query = chunk + own * WIDTH;
    size_t kv = head / (HEADS / KV_HEADS) * DIM;
    double total = v->sinks ? exp((double)SINKS[head]) : 0, sums[DIM] = {0};
    for (size_t other = 0; other < count; other++) {
        double score = 0;
        for (size_t i = 0; i < DIM; i++)
            score += query[head * DIM + i] * chunk[other * WIDTH + KEYS + kv + i];
        double weight = is_visible(v, own, other) ? exp(score) : 0;
        total += weight;
        for (size_t i = 0; i < DIM; i++)
            sums[i] += weight * chunk[other * WIDTH + VALUES + kv + i];
    }
    for (size_t i = 0; i < DIM; i++)
        out[i] = total ? (float)(sums[i] / total) : 0;
}

static void every_combination_is_as_defined(void **state)
{
    (void)state;
    static const uint32_t pages[] = {2, 0, 1};
    static const struct seq_chunk chunks[] = {
        {.count = 7, .tables = {{0, 1, pages}, {0, 1, pages}}},
        {.count = LONGEST, .tables = {{0, 2, pages + 1}, {0, 2, pages + 1}}}};
    static float expected[(7 + LONGEST) * KEYS];
    struct device *device = device_create(&(struct device_settings){2, .precise = true});
    for (unsigned bits = 0; bits < 24; bits++) {
        struct variant v = {
            {bits & 1 ? 20 : 0, .transient = bits & 2}, bits & 4 ? MASK_NONE : MASK_CAUSAL, bits & 8};
        if (bits >= 16)
            v = (struct variant){.cache.stride = (size_t[]){1, 3, 16, 70}[bits % 4], .sinks = bits & 4};
        struct graph *graph = graph_create();
        yoke_array *x = input_of(graph, WIDTH), *q = heads_of(x, 0, HEADS, DIM);
        yoke_array *cache =
            yoke_kv_write(heads_of(x, KEYS, KV_HEADS, DIM), heads_of(x, VALUES, KV_HEADS, DIM), v.cache);
        yoke_array *y = yoke_attend(q, cache, v.sinks ? yoke_numbers(graph, SHAPE(HEADS), SINKS) : NULL, NULL,
                                    (struct attention){1, .mask = v.mask});
        struct subgraph part;
        assert_ok(graph_check(graph) && subgraph_trace(&part, x, y));
        struct program *program =
            program_create(device, &part, &(struct program_settings){.capacity = USUAL_CAPACITY});
        float *input = random_input(&part, 7 + LONGEST, bits, 1);
        for (size_t r = 0, first = 0; r < COUNT_OF(chunks); first += chunks[r++].count)
            for (size_t i = 0; i < chunks[r].count * HEADS; i++)
                attend(&v, input + first * WIDTH, chunks[r].count, i / HEADS, i % HEADS,
                       expected + first * KEYS + i * DIM);
        const float *found = run_program(
            program, &(struct step){7 + LONGEST, NULL, COUNT_OF(chunks), .chunks = chunks}, input);
        assert_below(worst_error(expected, found, 7 + LONGEST, KEYS), 1e-5, "attention");
        free(input);
        program_free(program);
        subgraph_free(&part);
        graph_free(graph);
    }
    device_free(device);
}

static void indices_are_no_numbers(void **state)
{
    (void)state;
    struct graph *graph = graph_create();
    yoke_array *x = input_of(graph, 4);
    yoke_add(x, yoke_choose(x, (struct top_k){4, 1, 1}));
    assert_refused(graph_check(graph), "input 2 of add has the wrong type");
    graph_free(graph);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_combination_is_as_defined),
                                       cmocka_unit_test(indices_are_no_numbers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
