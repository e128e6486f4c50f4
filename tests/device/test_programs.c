/* Random graphs on the CPU, against the same arithmetic with a buffer for every array. */
#include "base/random.h"
#include "device/host_program.h"
#include "graph/operations.h"
#include "unit.h"

enum { TOKENS = 3, WIDTH = 20, ITEMS = TOKENS * WIDTH, ARRAYS = 40 };

static float values[ARRAYS][ITEMS];

static yoke_array *add_random(yoke_array **arrays, size_t index, uint64_t bits)
{
    size_t a = index - 1 - bits % 1009 % smaller(index, 3), b = bits % 1013 % index, kind = bits % 5;
    for (size_t i = 0; i < ITEMS; i++) {
        float left = values[a][i], right = values[b][i], turned = values[b][i - i % WIDTH + (i + 7) % WIDTH];
        const float results[] = {left + right, left > right ? left : right, left * -0.5f, turned + left,
                                 left};
        values[index][i] = results[kind];
    }
    switch (kind) {
    case 0:
        return yoke_add(arrays[a], arrays[b]);
    case 1:
        return yoke_maximum(arrays[a], arrays[b]);
    case 2:
        return yoke_scale(arrays[a], -0.5f);
    case 3:
        return yoke_add(yoke_join(yoke_slice(arrays[b], 7, WIDTH - 7), yoke_slice(arrays[b], 0, 7)),
                        arrays[a]);
    default:
        return yoke_flatten(yoke_reshape(arrays[a], SHAPE(DIM_TOKENS, 4, WIDTH / 4)));
    }
}

static void arrays_that_share_memory_keep_their_values(void **state)
{
    (void)state;
    struct device *device = device_create(&(struct device_settings){.threads = 2, .precise = true});
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct graph *graph = graph_create();
        yoke_array *arrays[ARRAYS] = {
            yoke_add(yoke_positions(graph), yoke_numbers(graph, SHAPE(WIDTH), values[0]))};
        for (size_t i = 0; i < ITEMS; i++)
            values[0][i] = (float)random_unit(~seed, i) - 0.5f;
        for (size_t i = 1; i < ARRAYS; i++)
            arrays[i] = add_random(arrays, i, random_bits(seed, i));
        struct subgraph part;
        assert_ok(graph_check(graph) && subgraph_trace(&part, arrays[0], arrays[ARRAYS - 1]));
        struct host_program *program =
            host_program_create(device, &part, &(struct capacity){.rows = TOKENS + seed % 3}, NULL);
        assert_ok(program);
        for (int round = 0; round < 2; round++) {
            memcpy(program->input, values[0], sizeof values[0]);
            struct step step = {.rows = TOKENS};
            struct pending_collective exchange = {0};
            assert_true(host_program_start(program, &step) && host_program_advance(program, &exchange));
            assert_null(exchange.items);
            assert_memory_equal(program->output, values[ARRAYS - 1], sizeof values[0]);
        }
        host_program_free(program);
        subgraph_free(&part);
        graph_free(graph);
    }
    device_free(device);
}

static void a_graph_keeps_its_first_error(void **state)
{
    (void)state;
    struct graph *graph = graph_create();
    yoke_array *wrong =
        yoke_add(yoke_numbers(graph, SHAPE(2, 3), values[0]), yoke_numbers(graph, SHAPE(4), values[0]));
    assert_non_null(yoke_softmax(yoke_slice(wrong, 100, 100)));
    assert_refused(graph_check(graph), "[2, 3]");
    assert_refused(graph_check(graph), "[4]");
    graph_free(graph);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arrays_that_share_memory_keep_their_values),
        cmocka_unit_test(a_graph_keeps_its_first_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
