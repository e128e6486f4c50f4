/* Each operation's gradient against finite differences, along random directions. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "device/host_program.h"
#include "graph/gradient.h"
#include "graph/operations.h"
#include "unit.h"

/* The first run has three tiles of attention, and the last is a lone token. */
enum { ROWS_IN_ALL = 140 + 9 + 1, WIDTH = 96, EXPERTS = 5, MOST_ITEMS = ROWS_IN_ALL * 4 * WIDTH };

static const uint32_t PAGES[] = {0, 1, 2, 3, 4};
static const struct seq_chunk RUNS[] = {
    {.count = 140, .tables = {{0, 3, PAGES}, {0, 3, PAGES}}},
    {.count = 9, .tables = {{0, 1, PAGES + 3}, {0, 1, PAGES + 3}}},
    {.count = 1, .tables = {{0, 1, PAGES + 4}, {0, 1, PAGES + 4}}},
};
static const struct step STEP = {ROWS_IN_ALL, .chunk_count = COUNT_OF(RUNS), RUNS};

struct bench {
    struct graph *graph;
    struct device *device;
    struct host_program *program;
    struct weight weight;
    struct parameter parameter;
    float values[MOST_ITEMS], gradient[MOST_ITEMS], to_x[MOST_ITEMS];
};

static float noise(uint64_t seed, size_t index)
{
    return (float)(2 * random_unit(seed, index) - 1);
}

static yoke_array *constant(struct bench *b, struct shape shape)
{
    float numbers[4 * WIDTH];
    for (size_t i = 0; i < shape_items(&shape); i++)
        numbers[i] = noise(7, i);
    return yoke_numbers(b->graph, shape, numbers);
}

static const struct weight *trained(struct bench *b, size_t stack, size_t rows, size_t columns)
{
    b->parameter =
        (struct parameter){"trained", 0, stack, rows, columns, .values = b->values, .gradient = b->gradient};
    b->weight = (struct weight){"trained",
                                stack,
                                rows,
                                columns,
                                format_of_floats(DTYPE_F32),
                                .stored_rows = rows,
                                .parameter = &b->parameter};
    return &b->weight;
}

static const struct weight *frozen(struct bench *b, const char *format, size_t stack, size_t rows,
                                   size_t columns)
{
    b->weight = (struct weight){"frozen", stack, rows, columns, .stored_rows = rows};
    assert_ok(format_parse(format, &b->weight.format));
    if (b->weight.format.code == CODE_UNSIGNED)
        b->weight.format.scale = DTYPE_F16;
    return &b->weight;
}

static yoke_array *heads(yoke_array *x, size_t first, size_t count, size_t width)
{
    return yoke_reshape(yoke_slice(x, first, count * width), SHAPE(DIM_TOKENS, count, width));
}

/* They vary by token, and no small change of the input moves them. */
static yoke_array *waves(struct bench *b, enum operation function, size_t width)
{
    return yoke_apply(function, yoke_multiply(yoke_positions(b->graph), constant(b, SHAPE(width))));
}

static yoke_array *places(struct bench *b, size_t width)
{
    return yoke_choose(waves(b, OP_SIN, width), (struct top_k){2, 1, 1});
}

static yoke_array *binary(size_t index, yoke_array *x)
{
    yoke_array *a = heads(x, 0, 4, 8);
    yoke_array *others[] = {heads(x, 32, 4, 8), heads(x, 32, 4, 1), heads(x, 32, 1, 8)};
    yoke_array *b = others[index % COUNT_OF(others)];
    switch (index / COUNT_OF(others)) {
    case 0:
        return yoke_add(a, b);
    case 1:
        return yoke_multiply(b, a);
    case 2:
        return yoke_divide(a, yoke_shift(b, 2.5f));
    case 3: /* no item is near a tie */
        return yoke_add(yoke_maximum(a, yoke_shift(b, 3)), yoke_maximum(a, yoke_shift(b, -3)));
    default:
        return yoke_swiglu(a, b);
    }
}

static yoke_array *larger_one(struct bench *b, size_t index, yoke_array *x)
{
    struct kv_cache cache = {.value_dim = 70};
    switch (index) {
    case 0:
        return yoke_join(yoke_sum(heads(x, 3, 4, 20), 1), yoke_sum(heads(x, 0, 4, 3), 1));
    case 1:
        return yoke_sum(heads(x, 0, 4, 20), 2);
    case 2:
        return yoke_softmax(heads(x, 0, 2, 30));
    case 3:
        return yoke_rms_norm(heads(x, 0, 3, 30), constant(b, SHAPE(30)), 0.1f);
    case 4:
        return yoke_rms_norm(x, NULL, 1e-6f);
    case 5:
    case 6:
        return yoke_rope(heads(x, 0, 3, 20), waves(b, OP_COS, 6), waves(b, OP_SIN, 6), index == 5);
    case 7:
        return yoke_take(x, places(b, WIDTH));
    case 8:
    case 9:
        cache.window = index == 8 ? 0 : 11;
        return yoke_attention(heads(x, 0, 4, 10), heads(x, 40, 2, 10), heads(x, 60, 2, 14), 0.6f, cache);
    case 10:
        return yoke_attention(heads(yoke_join(x, yoke_apply(OP_SIN, x)), 9, 2, 80), heads(x, 0, 1, 80), NULL,
                              0.6f, cache);
    case 11:
        return yoke_convolve(x, constant(b, SHAPE(WIDTH, 4)));
    case 12:
        return yoke_delta_rule(heads(x, 0, 2, 6), yoke_scale(heads(x, 12, 2, 6), 0.5f), heads(x, 24, 4, 15),
                               yoke_apply(OP_SIGMOID, yoke_shift(yoke_slice(x, 84, 4), 3)),
                               yoke_apply(OP_SIGMOID, yoke_slice(x, 88, 4)));
    case 13:
        return yoke_matmul(x, trained(b, 0, 130, WIDTH));
    case 14:
        return yoke_matmul(heads(x, 0, 3, 30), trained(b, 3, 5, 30));
    case 15:
        return yoke_matmul_chosen(x, trained(b, EXPERTS, 7, WIDTH), places(b, EXPERTS));
    case 16:
        return yoke_matmul_chosen(heads(x, 0, 2, 7), trained(b, EXPERTS, 70, 7), places(b, EXPERTS));
    case 17:
        return yoke_matmul(yoke_join(x, x), frozen(b, "nvfp4", 0, 70, 2 * (size_t)WIDTH));
    case 18:
        return yoke_matmul(yoke_join(x, x), frozen(b, "affine3", 0, 70, 2 * (size_t)WIDTH));
    case 19:
        return yoke_matmul_transposed(heads(x, 0, 2, 40), frozen(b, "mxfp8", 2, 40, 64));
    default:
        return NULL;
    }
}

static yoke_array *example_of(struct bench *b, size_t index, yoke_array *x)
{
    enum { UNARY = OP_SIN - OP_SILU + 1, BINARY = 15 };
    if (index >= UNARY)
        return index < UNARY + BINARY ? binary(index - UNARY, x) : larger_one(b, index - UNARY - BINARY, x);
    if (OP_SILU + index == OP_FLOOR)
        return yoke_multiply(x, yoke_apply(OP_FLOOR, yoke_shift(yoke_scale(x, 0.1f), 2.5f)));
    bool positive = OP_SILU + index == OP_LOG || OP_SILU + index == OP_SQRT;
    return yoke_apply(OP_SILU + index, positive ? yoke_shift(x, 2) : yoke_scale(x, 2));
}

/* The output's product with the probe, with the input or the weight moved along a direction. */
static double measure(struct bench *b, bool of_weight, uint64_t direction, float distance,
                      struct pending_collective *turn)
{
    float *x = b->program->input;
    for (size_t i = 0; i < (size_t)ROWS_IN_ALL * WIDTH; i++)
        x[i] = noise(1, i) + (of_weight ? 0 : distance * noise(direction, i));
    for (size_t i = 0; i < parameter_items(&b->parameter); i++)
        b->values[i] = noise(2, i) + (of_weight ? distance * noise(direction, i) : 0);
    assert_ok(device_refresh(b->device) && host_program_start(b->program, &STEP) &&
              host_program_advance(b->program, turn));
    double sum = 0;
    for (size_t i = 0; i < turn->count; i++)
        sum += (double)turn->items[i] * noise(3, i);
    return sum;
}

static void check(struct bench *b, size_t index, bool of_weight, const float *gradient, size_t count)
{
    const float distance = 4e-3f;
    for (uint64_t direction = 10; direction < 14; direction++) {
        struct pending_collective turn;
        double claimed = 0, squares = 0;
        for (size_t i = 0; i < count; i++) {
            claimed += (double)gradient[i] * noise(direction, i);
            squares += (double)gradient[i] * gradient[i];
        }
        double found = (measure(b, of_weight, direction, distance, &turn) -
                        measure(b, of_weight, direction, -distance, &turn)) /
                       (2 * distance);
        if (!(squares > 0 && fabs(found - claimed) < 1e-3 * sqrt(squares)))
            fail_msg("case %zu, of the %s: %g, but the difference is %g", index,
                     of_weight ? "weight" : "input", claimed, found);
    }
}

static void differentiate(struct bench *b, size_t index, yoke_array *x, yoke_array *y, bool again)
{
    struct graph *graph = graph_create();
    struct subgraph forward, part;
    struct pending_collective turn;
    struct differentiation settings = {true, false, (yoke_array *[]){x, y}, again ? 2 : 0};
    assert_ok(graph_check(b->graph) && subgraph_trace(&forward, x, y) &&
              gradient_trace(graph, &forward, &settings, &part));
    assert_ok((b->device = device_create(&(struct device_settings){.threads = 1 + again, .precise = true})) &&
              device_load(b->device, &part) &&
              (b->program =
                   host_program_create(b->device, &part, &(struct capacity){ROWS_IN_ALL, 1, {5, 5}}, NULL)));
    measure(b, false, 0, 0, &turn);
    for (size_t i = 0; i < turn.count; i++)
        turn.items[i] = noise(3, i);
    memset(b->gradient, 0, sizeof b->gradient);
    assert_ok(host_program_advance(b->program, &turn) && !turn.items);
    size_t count = (size_t)ROWS_IN_ALL * WIDTH;
    if (again)
        assert_memory_equal(b->to_x, b->program->output, count * sizeof(float));
    else
        check(b, index, false, memcpy(b->to_x, b->program->output, count * sizeof(float)), count);
    if (b->weight.parameter)
        check(b, index, true, b->gradient, parameter_items(&b->parameter));
    host_program_free(b->program);
    device_free(b->device);
    subgraph_free(&forward);
    subgraph_free(&part);
    graph_free(graph);
}

static void every_operation_agrees_with_differences_and_when_computed_again(void **state)
{
    (void)state;
    size_t index = 0;
    for (bool more = true; more; index++) {
        struct bench *b = allocate(1, sizeof *b);
        b->graph = graph_create();
        yoke_array *x =
            graph_record(b->graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, WIDTH)});
        yoke_array *y = example_of(b, index, x);
        for (int again = 0; (more = y) && again < 2; again++)
            differentiate(b, index, x, y, again);
        graph_free(b->graph);
        free(b);
    }
    assert_int_equal(index, 46);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_agrees_with_differences_and_when_computed_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
