/* The conformance suite, for the kernels that read weights: every format, at sizes that fill no tile. */
#include "device/pair.h"
#include "weights/slice.h"

/* Inputs are rounded to BF16, and so are weights that are no BF16s. With --precise, both are whole F32s. */
static const double ROUNDED_ERROR = 0.005, PRECISE_ERROR = 5e-6;

static const struct example {
    const char *name;
    size_t columns;
    struct format format; /* without bits if yoke can quantise to it, and then only the scales' type counts */
} EXAMPLES[] = {
    {"f32", 301, {CODE_F32, .bits = 32}},
    {"f16", 301, {CODE_F16, .bits = 16}},
    {"bf16", 301, {CODE_BF16, .bits = 16}},
    {"nvfp4", 304, {0}},
    {"mxfp4", 288, {0}},
    {"mxfp8", 288, {0}},
    {"affine2", 320, {.scale = DTYPE_BF16}},
    {"affine3g32", 288, {.scale = DTYPE_F16}},
    {"affine4", 320, {.scale = DTYPE_BF16}},
    {"affine5g128", 384, {.scale = DTYPE_F32}},
    {"affine6", 320, {.scale = DTYPE_F16}},
    {"affine8", 320, {.scale = DTYPE_BF16}},
    {"fp8", 301, {CODE_E4M3, 8, .factored = true}},
    {"fp8 in blocks", 301, {CODE_E4M3, 8, 128, DTYPE_F32, .shared_scales = true}},
    {"int4", 301, {CODE_UNSIGNED, 4, 96, DTYPE_BF16, .offset = OFFSET_MIDDLE}},
    {"int4 with zero points", 288, {CODE_UNSIGNED, 4, 32, DTYPE_F16, .offset = OFFSET_POINT}},
    {"int8 with a scale for each row", 301, {CODE_UNSIGNED, 8, 320, DTYPE_F32, .offset = OFFSET_MIDDLE}},
    {"Q6_K", 512, {CODE_SUPERBLOCKS, 6, .superblocks = Q6_K}},
    {"IQ4_NL", 288, {CODE_SUPERBLOCKS, 4, .superblocks = IQ4_NL}},
};

/* What can be quantised is, from numbers of many sizes, so that small codes and scales occur too. */
static const struct weight *weight_of(struct graph *graph, const struct example *e, size_t stack, size_t rows)
{
    bool stored = e->format.bits && e->format.code > CODE_BF16;
    struct weight *weight = random_weight(
        graph, e->format.bits ? e->format : format_named(e->name, e->format.scale), stack, rows, e->columns);
    if (stored)
        return weight;
    struct parameter *source = arena_allocate(&graph->arena, 1, sizeof *source);
    *source = (struct parameter){.stack = stack, .rows = rows, .columns = e->columns};
    source->values = arena_allocate(&graph->arena, parameter_items(source), sizeof(float));
    for (size_t i = 0; i < parameter_items(source); i++)
        source->values[i] =
            ldexpf((float)pow(random_unit(graph->count, i) - 0.5, 3), -(int)(random_bits(1, i / 32) % 16));
    weight->parameter = source;
    return weight;
}

static const struct weight *slice_of(struct graph *graph, const struct weight *whole, enum weight_axis axis,
                                     struct range range)
{
    struct weight *slice = arena_allocate(&graph->arena, 1, sizeof *slice);
    *slice = weight_slice(whole, axis, range);
    return slice;
}

static void each_format_is_embedded_exactly(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++) {
        struct pair pair = pair_of(tested_device(false, 0), 0);
        const struct weight *weight =
            slice_of(pair.graph, weight_of(pair.graph, e, 0, 150), WEIGHT_ROWS, (struct range){64, 141});
        load_pair(&pair, NULL, yoke_embed(pair.graph, weight), (struct program_settings){0});
        assert_below(
            error_of(&pair, &(struct step){7, .tokens = (int32_t[]){64, 75, 3, 127, 128, 140, 141}}, 0), 3e-7,
            e->name);
        close_pair(&pair);
    }
}

enum { LONE, FUSED, BY_HEAD, TRANSPOSED, EXPERTS, PRODUCTS };

/* The rank has only some of the experts. */
static void record_products(yoke_array *x, const struct example *e, yoke_array *products[PRODUCTS])
{
    struct graph *graph = x->graph;
    yoke_array *loud = yoke_scale(x, 1e6f); /* far beyond F16 */
    yoke_array *half = yoke_slice(loud, 0, e->columns),
               *heads = yoke_reshape(loud, SHAPE(DIM_TOKENS, 2, e->columns));
    yoke_array *picks = yoke_choose(yoke_slice(x, 0, 4), (struct top_k){2, 1, 1});
    products[LONE] = yoke_matmul(half, weight_of(graph, e, 0, 37));
    products[FUSED] = yoke_matmul(half, weight_of(graph, e, 0, 9));
    products[BY_HEAD] = yoke_matmul(heads, weight_of(graph, e, 2, 11));
    products[TRANSPOSED] = yoke_matmul_transposed(yoke_slice(heads, 0, 70), weight_of(graph, e, 2, 70));
    yoke_array experts = *yoke_matmul_chosen(half, weight_of(graph, e, 4, 19), picks);
    experts.weight =
        slice_of(graph, experts.weight, WEIGHT_MATRICES, (struct range){1, 4}); /* as a split leaves it */
    products[EXPERTS] = graph_record(graph, &experts);
}

static void check_products(const struct example *e, bool precise, bool is_prefill, const size_t *steps,
                           size_t step_count)
{
    struct pair pair = pair_of(tested_device(precise, 0), 0);
    yoke_array *x = input_of(pair.graph, 2 * e->columns), *products[PRODUCTS];
    record_products(x, e, products);
    load_pair(&pair, x, side_by_side(products, PRODUCTS),
              (struct program_settings){.capacity.rows = steps[0]});
    size_t width = shape_items(&pair.part.output->shape);
    float *first = allocate(steps[0] * width, sizeof *first);
    for (size_t step = 0; step < step_count; step++) {
        size_t rows = steps[step];
        run_pair(&pair, &(struct step){rows, .chunk_count = is_prefill, &(struct seq_chunk){.count = rows}},
                 1, 1);
        const float *expected = program_output(pair.programs[ORACLE]),
                    *found = program_output(pair.programs[TESTED]);
        for (size_t i = 0, start = 0; i < PRODUCTS; start += shape_items(&products[i++]->shape)) {
            double error = 0, size = 0;
            for (size_t item = 0, items = shape_items(&products[i]->shape); item < rows * items; item++) {
                size_t place = item / items * width + start + item % items;
                error += pow(expected[place] - found[place], 2);
                size += pow(expected[place], 2);
            }
            assert_below(sqrt(error / size), precise ? PRECISE_ERROR : ROUNDED_ERROR, e->name);
        }
        if (step == 0)
            memcpy(first, found, rows * width * sizeof *found);
        assert_memory_equal(first, found, rows * width * sizeof *found); /* whichever kernel it was */
    }
    free(first);
    close_pair(&pair);
}

static void each_format_multiplies_with_the_same_bits_at_any_batch_size(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++)
        check_products(e, false, false, (size_t[]){67, 19, 3, 1}, 4);
}

/* It may have kernels of its own, with other bits. */
static void each_format_multiplies_a_prefill(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++)
        check_products(e, false, true, (size_t[]){e->format.bits ? 35 : 67}, 1);
}

static void each_format_multiplies_precisely(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++)
        check_products(e, true, false, (size_t[]){e == EXAMPLES ? 35 : 5, 1}, 2);
}

/* All warps have a segment, the last a short one, and the rows are more than a block's. */
static void a_wide_matrix_multiplies(void **state)
{
    (void)state;
    struct pair pair = pair_of(tested_device(false, 0), 0);
    yoke_array *x = input_of(pair.graph, 2384);
    load_pair(&pair, x, yoke_matmul(x, random_weight(pair.graph, format_named("nvfp4", 0), 0, 133, 2384)),
              (struct program_settings){0});
    float first[133];
    assert_below(error_of(&pair, &(struct step){.rows = 1}, 1), ROUNDED_ERROR, "one token");
    memcpy(first, program_output(pair.programs[TESTED]), sizeof first);
    assert_below(error_of(&pair, &(struct step){.rows = 33}, 1), ROUNDED_ERROR, "many");
    assert_memory_equal(first, program_output(pair.programs[TESTED]), sizeof first);
    close_pair(&pair);
}

/* The oracle holds only the experts that are picked. */
static void weights_beyond_4_gib_are_found(void **state)
{
    (void)state;
    enum { STACK = 4096, PICKED = 3, HEIGHT = 272, COLUMNS = 1024, TOKENS = 2 };
    size_t available;
    if (system_available_memory(&available) && available < (size_t)6 << 30) {
        print_message("needs 6 GiB of free memory\n");
        skip();
    }
    struct pair pair = pair_of(tested_device(false, 0), 0);
    const struct weight *all = random_weight(pair.graph, format_of_floats(DTYPE_F32), STACK, HEIGHT, COLUMNS);
    const struct weight *weights[SIDES] = {
        slice_of(pair.graph, all, WEIGHT_MATRICES, (struct range){STACK - PICKED, STACK}), all};
    yoke_array *x = input_of(pair.graph, COLUMNS);
    yoke_array *picks = yoke_cast(yoke_shift(yoke_slice(x, 0, 2), STACK - 2), ITEM_I32, STACK);
    struct subgraph parts[SIDES];
    for (size_t side = 0; side < SIDES; side++) {
        yoke_array product = *yoke_matmul_chosen(x, all, picks);
        product.weight = weights[side];
        assert_ok(
            subgraph_trace(&parts[side], x, graph_record(pair.graph, &product)) &&
            device_load(pair.devices[side], &parts[side]) &&
            (pair.programs[side] = program_create(pair.devices[side], &parts[side],
                                                  &(struct program_settings){.capacity.rows = TOKENS})));
    }
    pair.part = parts[ORACLE];
    assert_below(error_of(&pair, &(struct step){.rows = TOKENS}, 1), ROUNDED_ERROR, "the last experts");
    close_pair(&pair);
    subgraph_free(&parts[TESTED]);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_format_is_embedded_exactly),
        cmocka_unit_test(each_format_multiplies_with_the_same_bits_at_any_batch_size),
        cmocka_unit_test(each_format_multiplies_a_prefill),
        cmocka_unit_test(each_format_multiplies_precisely),
        cmocka_unit_test(a_wide_matrix_multiplies),
        cmocka_unit_test(weights_beyond_4_gib_are_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
