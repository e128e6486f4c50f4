/* One of ggml's devices against our CPU. It is ggml's own CPU, unless YOKE_TEST_GGML names another. */
#include "device/ggml/types.h"
#include "device/traffic.h"

/* Back ends round a product's input to 8 bits or to F16, and keys and queries to F16. */
static const double PRODUCT_ERROR = 0.015, FLOAT_ERROR = 0.004;

static void open_pair(struct pair *pair, const char *refused)
{
    const char *name = getenv("YOKE_TEST_GGML");
    setenv("YOKE_GGML_REFUSE", refused, 1);
    struct device *theirs =
        device_create(&(struct device_settings){1, true, .name = name ? name : "ggml:CPU"});
    if (!theirs && !name)
        skip_outside_ci(error_message());
    assert_ok(theirs);
    *pair = pair_of(theirs, 0);
}

static void close_with(struct pair *pair, const char *fallbacks)
{
    assert_string_equal(device_info(pair->devices[TESTED])->fallbacks, fallbacks);
    close_pair(pair);
}

/* `held` is the error that the type may add. */
static const struct example {
    const char *name, *refused;
    double held;
    struct format format; /* if yoke only reads it */
} EXAMPLES[] = {
    {"f32", "", 0, {CODE_F32, .bits = 32}},
    {"f16", "", 0, {CODE_F16, .bits = 16}},
    {"bf16", "", 0, {CODE_BF16, .bits = 16}},
    {"bf16", "bf16", 0, {CODE_BF16, .bits = 16}},
    {"nvfp4", "", .held = 0},
    {"nvfp4", "nvfp4", .held = 0},
    {"nvfp4", "nvfp4,q6_k", .held = 0.006},
    {"mxfp4", "", .held = 0},
    {"mxfp4", "mxfp4", .held = 0.006},
    {"mxfp8", "", .held = 0.006},
    {"affine2", "", .held = 0},
    {"affine3g32", "", .held = 0},
    {"affine4", "", .held = 0},
    {"affine5g128", "", .held = 0},
    {"affine6", "", .held = 0.006},
    {"affine8", "", .held = 0.006},
    {"fp8", "", 0.006, {CODE_E4M3, 8, .factored = true}},
    {"int3", "", 0, {CODE_UNSIGNED, 3, 32, DTYPE_F16, .offset = OFFSET_MIDDLE}},
    {"int4", "", 0, {CODE_UNSIGNED, 4, 128, DTYPE_BF16, .offset = OFFSET_MIDDLE}},
    {"int5", "", 0, {CODE_UNSIGNED, 5, 64, DTYPE_F16, .offset = OFFSET_MIDDLE}},
    {"int4 with zero points", "", 0, {CODE_UNSIGNED, 4, 64, DTYPE_F16, .offset = OFFSET_POINT}},
};

/* With random codes. Its rows are more than a batch, and its columns are no whole number of Q6_K's blocks. */
static const struct weight *weight_of(struct graph *graph, const struct example *e, size_t stack, size_t rows)
{
    return random_weight(graph, e->format.bits ? e->format : format_named(e->name, DTYPE_BF16), stack, rows,
                         384);
}

/* An embedding gives what ggml reads out of our blocks. */
static void each_type_holds_its_weights(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++) {
        struct pair pair;
        open_pair(&pair, e->refused);
        load_pair(&pair, NULL, yoke_embed(pair.graph, weight_of(pair.graph, e, 0, 70)),
                  (struct program_settings){0});
        double error = error_of(&pair, &(struct step){4, .tokens = (int32_t[]){0, 64, 33, 69}}, 0);
        double reported = device_info(pair.devices[TESTED])->weight_error;
        assert_below(error, e->held + 1e-6, e->name);
        assert_below(fabs(reported - error), error / 3 + 1e-6, e->name);
        close_with(&pair, "");
    }
}

/* Side by side: a plain product, one for each head, the same transposed, and chosen experts. */
static void each_type_multiplies(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++) {
        struct pair pair;
        open_pair(&pair, e->refused);
        struct graph *graph = pair.graph;
        yoke_array *x = input_of(graph, 2 * 384), *loud = yoke_scale(x, 30); /* enough to overflow F16 */
        yoke_array *half = yoke_slice(loud, 0, 384), *heads = yoke_reshape(loud, SHAPE(DIM_TOKENS, 2, 384));
        yoke_array *places = yoke_choose(yoke_slice(x, 0, 6), (struct top_k){2, 3, 2});
        yoke_array *y = yoke_matmul(half, weight_of(graph, e, 0, 70));
        y = yoke_join(y, yoke_flatten(yoke_matmul(heads, weight_of(graph, e, 2, 70))));
        y = yoke_join(
            y, yoke_flatten(yoke_matmul_transposed(yoke_slice(heads, 0, 70), weight_of(graph, e, 2, 70))));
        load_pair(&pair, x,
                  yoke_join(y, yoke_flatten(yoke_matmul_chosen(half, weight_of(graph, e, 6, 70), places))),
                  (struct program_settings){0});
        for (size_t rows = 1; rows < 40; rows += 33)
            assert_below(error_of(&pair, &(struct step){.rows = rows}, rows), PRODUCT_ERROR, e->name);
        close_with(&pair, "");
    }
}

/* Q6_K holds five octaves of NVFP4's scales exactly, whatever their signs, and rounds the rest. */
static void q6_k_is_exact_near_the_largest_scale(void **state)
{
    (void)state;
    enum { COLUMNS = 256 };
    struct arena arena = {0};
    struct format format;
    struct rows rows;
    assert_ok(format_parse("nvfp4", &format));
    assert_ok(rows_allocate(&rows, &arena, &format, COLUMNS));
    for (uint64_t seed = 0; seed < 2000; seed++) {
        size_t largest = 1 + seed % 0x7e, near = smaller(largest, 32 + largest % 8),
               span = seed % 2 ? near : largest;
        for (size_t i = 0; i < COLUMNS / 2; i++)
            rows.codes[i] = (uint8_t)random_bits(seed, i);
        for (size_t i = 0; i < COLUMNS / 16; i++)
            rows.scales[i] = (largest - (i ? random_bits(~seed, i) % (span + 1) : 0)) | (i % 3 ? 0 : 0x80);
        float values[2 * COLUMNS];
        uint8_t packed[COLUMNS];
        struct loss loss = {0};
        type_pack_row(TYPE_Q6_K, &rows, 0, values, packed);
        loss_add(&loss, TYPE_Q6_K, &rows, 0, packed, values);
        assert_below(loss_ratio(&loss), span == near ? 0 : 0.02, "q6_K");
    }
    arena_free(&arena);
}

static void operations_on_rows(void **state)
{
    (void)state;
    enum { WIDTH = 120 };
    struct pair pair;
    open_pair(&pair, "");
    yoke_array *x = input_of(pair.graph, WIDTH), *cube = yoke_reshape(x, SHAPE(DIM_TOKENS, 20, 2, 3));
    yoke_array *y = yoke_softmax(x), *positive = yoke_shift(x, 2), *first = yoke_slice(positive, 0, 1);
    for (enum operation function = OP_SILU; function <= OP_SIN; function++)
        y = yoke_join(y, yoke_apply(function, positive));
    for (size_t place = 1; place <= 3; place++)
        y = yoke_join(y, yoke_flatten(yoke_sum(cube, place)));
    yoke_array *more[] = {yoke_maximum(first, yoke_scale(x, 3)),
                          yoke_divide(first, positive),
                          yoke_swiglu(first, x),
                          yoke_multiply(yoke_sum(cube, 1), yoke_sum(cube, 2)),
                          yoke_take(x, yoke_choose(x, (struct top_k){7, 10, 3})),
                          yoke_positions(pair.graph)};
    for (size_t i = 0; i < COUNT_OF(more); i++)
        y = yoke_join(y, yoke_flatten(more[i]));
    load_pair(&pair, x, y, (struct program_settings){0});
    assert_below(error_of(&pair, &(struct step){9, .chunk_count = 1, &(struct seq_chunk){3, .count = 9}}, 1),
                 1e-4, "rows");
    close_with(&pair, "");
}

static void sequences_share_steps_pages_and_snapshots(void **state)
{
    (void)state;
    struct pair pair;
    open_pair(&pair, "");
    load_memories(&pair);
    drive(&pair, 42, FLOAT_ERROR);
    close_with(&pair, "");
}

static void what_the_device_lacks_runs_on_the_cpu(void **state)
{
    (void)state;
    struct pair pair;
    open_pair(&pair, "gated_delta_net, SET_ROWS,flash_attn_ext");
    load_memories(&pair);
    drive(&pair, 14, FLOAT_ERROR);
    close_with(&pair, "SET_ROWS, FLASH_ATTN_EXT, GATED_DELTA_NET");
}

static void a_spoiled_sequence_spoils_no_later_one(void **state)
{
    (void)state;
    struct pair pair;
    struct traffic t = {0};
    open_pair(&pair, "");
    load_memories(&pair);
    struct seq_chunk chunk = next_run(&t, 0, 70);
    run_pair(&pair, &(struct step){chunk.count, NULL, 1, .chunks = &chunk}, 1, NAN);
    assert_false(all_finite(program_output(pair.programs[TESTED]), shape_items(&pair.part.output->shape)));
    drive(&pair, 2, FLOAT_ERROR);
    close_with(&pair, "");
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_type_holds_its_weights),
        cmocka_unit_test(each_type_multiplies),
        cmocka_unit_test(q6_k_is_exact_near_the_largest_scale),
        cmocka_unit_test(operations_on_rows),
        cmocka_unit_test(sequences_share_steps_pages_and_snapshots),
        cmocka_unit_test(what_the_device_lacks_runs_on_the_cpu),
        cmocka_unit_test(a_spoiled_sequence_spoils_no_later_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
