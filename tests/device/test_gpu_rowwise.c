/* The conformance suite, for the kernels that are generated. */
#include "device/pair.h"

static const double FLOAT_ERROR = 2e-6;

static const struct step STEP = {9, .chunk_count = 1, &(const struct seq_chunk){70000, .count = 9}};

/* Each array is compared alone, so that none hides behind a larger one. */
static void check_each(struct pair *pair, const yoke_array *input, yoke_array *const *arrays, size_t count)
{
    load_pair(pair, input, side_by_side(arrays, count),
              (struct program_settings){.capacity.rows = STEP.rows});
    run_pair(pair, &STEP, 1, 1);
    const float *expected = program_output(pair->programs[ORACLE]),
                *found = program_output(pair->programs[TESTED]);
    for (size_t i = 0, start = 0; i < STEP.rows * count; start += shape_items(&arrays[i++ % count]->shape)) {
        const yoke_array *array = arrays[i % count];
        assert_below(worst_error(expected + start, found + start, 1, shape_items(&array->shape)), FLOAT_ERROR,
                     operation_of(array)->name);
    }
    close_pair(pair);
}

static void items_and_broadcasts(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(false, 0), 0);
    yoke_array *x = input_of(pair.graph, 1230), *cube = yoke_reshape(x, SHAPE(DIM_TOKENS, 41, 10, 3));
    yoke_array *positive = yoke_shift(yoke_scale(x, 15), 16), *first = yoke_slice(positive, 0, 1),
               *arrays[32];
    size_t count = 0;
    for (enum operation function = OP_SILU; function <= OP_SIN; function++)
        arrays[count++] = yoke_apply(function, positive);
    arrays[count++] = yoke_maximum(yoke_slice(x, 7, 1), x);
    arrays[count++] = yoke_divide(first, positive);
    arrays[count++] = yoke_swiglu(yoke_scale(x, 100), first);
    arrays[count++] = yoke_multiply(yoke_sum(cube, 1), yoke_sum(cube, 2));
    arrays[count++] = yoke_add(yoke_sum(cube, 3), random_constant(pair.graph, SHAPE(7, 1, 3)));
    arrays[count++] = yoke_add(yoke_positions(pair.graph), input_of(pair.graph, 5));
    arrays[count++] = yoke_cast(yoke_cast(yoke_scale(x, 20), ITEM_I32, 13), ITEM_F32, 0);
    arrays[count++] = yoke_join(yoke_slice(cube, 2, 1), cube);
    check_each(&pair, x, arrays, count);
}

static void reductions_and_rope(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(false, 0), 0);
    struct graph *graph = pair.graph;
    yoke_array *x = input_of(graph, 2590), *heads = yoke_reshape(x, SHAPE(DIM_TOKENS, 37, 70));
    yoke_array *angles = yoke_multiply(yoke_positions(graph), random_constant(graph, SHAPE(21)));
    yoke_array *cosines = yoke_apply(OP_COS, angles), *sines = yoke_apply(OP_SIN, angles);
    yoke_array *normed = yoke_rms_norm(heads, random_constant(graph, SHAPE(70)), 0.1f);
    yoke_array *arrays[] = {
        yoke_rms_norm(x, NULL, 1e-6f),
        normed,
        yoke_softmax(yoke_scale(x, 100)),
        yoke_softmax(normed),
        yoke_sum(yoke_shift(x, 1), 1),
        yoke_sum(heads, 1),
        yoke_rope(normed, cosines, sines, false),
        yoke_rope(heads, cosines, sines, true),
    };
    check_each(&pair, x, arrays, COUNT_OF(arrays));
}

/* Rounding the scores makes many ties. */
static void top_k_with_groups_and_ties(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(false, 0), 0);
    yoke_array *x = input_of(pair.graph, 600), *tied = yoke_apply(OP_FLOOR, yoke_scale(x, 9));
    yoke_array *lines = heads_of(tied, 0, 3, 35);
    yoke_array *arrays[] = {
        yoke_take(x, yoke_choose(x, (struct top_k){7, 10, 3})),
        yoke_take(x, yoke_choose(tied, (struct top_k){40, 1, 1})),
        yoke_take(x, yoke_choose(tied, (struct top_k){9, 200, 4})),
        yoke_cast(yoke_choose(lines, (struct top_k){4, 35, 6}), ITEM_F32, 0),
    };
    check_each(&pair, x, arrays, COUNT_OF(arrays));
}

static yoke_array *random_operation(yoke_array *const *arrays, size_t count, uint64_t bits)
{
    enum { WIDTH = 60 };
    yoke_array *a = arrays[count - 1 - bits % 1009 % smaller(count, 2)], *b = arrays[bits % 1013 % count];
    switch (bits % 6) {
    case 0:
        return yoke_add(a, yoke_scale(b, 0.5f));
    case 1:
        return yoke_maximum(a, yoke_scale(b, -1));
    case 2:
        return yoke_add(yoke_join(yoke_slice(b, 7, WIDTH - 7), yoke_slice(a, 0, 7)), a);
    case 3:
        return yoke_flatten(yoke_rms_norm(heads_of(a, 0, 4, WIDTH / 4), NULL, 1));
    case 4:
        return yoke_add(yoke_apply(OP_TANH, a), random_constant(a->graph, SHAPE(WIDTH)));
    default:
        return yoke_add(yoke_softmax(b), a);
    }
}

/* They are too long for one kernel, and values are used again across the cuts. */
static void random_chains(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct pair pair = pair_of(tested_device(false, 0), 0);
        yoke_array *arrays[50] = {input_of(pair.graph, 60)};
        for (size_t i = 1; i < COUNT_OF(arrays); i++)
            arrays[i] = random_operation(arrays, i, random_bits(seed, i));
        check_each(&pair, arrays[0], arrays + COUNT_OF(arrays) - 3, 3);
    }
}

static void what_no_block_can_reduce_is_refused(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(false, 0), 0);
    yoke_array *x = input_of(pair.graph, 9000);
    assert_ok(subgraph_trace(&pair.part, x, yoke_take(x, yoke_choose(x, (struct top_k){1, 1, 1}))));
    assert_refused(
        program_create(pair.devices[TESTED], &pair.part, &(struct program_settings){.capacity.rows = 1}),
        "top_k of [tokens, 9000]");
    close_pair(&pair);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(items_and_broadcasts),
        cmocka_unit_test(reductions_and_rope),
        cmocka_unit_test(top_k_with_groups_and_ties),
        cmocka_unit_test(random_chains),
        cmocka_unit_test(what_no_block_can_reduce_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
