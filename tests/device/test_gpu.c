/* One of ggml's devices against our CPU. It is ggml's own CPU, unless YOKE_TEST_DEVICE names another. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "device/device.h"
#include "device/ggml/types.h"
#include "graph/operations.h"
#include "unit.h"

/* Back ends round a product's input to 8 bits or to F16, and keys and queries to F16. */
static const double PRODUCT_ERROR = 0.015, FLOAT_ERROR = 0.004;

enum { MOST_ROWS = 200, SEQUENCES = 5, SNAPSHOTS = 40, PAGES = 64 };

/* The same part on both. */
struct pair {
    struct graph *graph;
    struct part part;
    struct device *devices[2];
    struct program *programs[2];
};

enum { OURS, THEIRS };

static void open_pair(struct pair *pair, const char *refused)
{
    const char *name = getenv("YOKE_TEST_DEVICE");
    setenv("YOKE_GGML_REFUSE", refused, 1);
    struct device *theirs =
        device_create(&(struct device_settings){1, true, .name = name ? name : "ggml:CPU"});
    if (!theirs && !name) {
        print_message("%s\n", error_message());
        skip();
    }
    assert_ok(theirs);
    *pair = (struct pair){
        graph_create(),
        .devices = {device_create(&(struct device_settings){.threads = 1, .precise = true}), theirs}};
}

static void load_pair(struct pair *pair, const yoke_array *input, const yoke_array *output)
{
    const struct capacity capacity = {MOST_ROWS, SEQUENCES + SNAPSHOTS, {PAGES, PAGES}};
    assert_ok(graph_check(pair->graph) && part_trace(&pair->part, input, output));
    for (size_t i = 0; i < 2; i++)
        assert_ok(device_load(pair->devices[i], &pair->part) &&
                  (pair->programs[i] = program_create(pair->devices[i], &pair->part,
                                                      &(struct program_settings){.capacity = capacity})));
}

static void close_pair(struct pair *pair, const char *fallbacks)
{
    assert_string_equal(device_facts(pair->devices[THEIRS])->fallbacks, fallbacks);
    for (size_t i = 0; i < 2; i++) {
        program_free(pair->programs[i]);
        device_free(pair->devices[i]);
    }
    part_free(&pair->part);
    graph_free(pair->graph);
}

static void run_pair(const struct pair *pair, const struct step *step, uint64_t seed, float loudness)
{
    size_t count = pair->part.input ? step->rows * shape_items(&pair->part.input->shape) : 0;
    static float input[MOST_ROWS * 768];
    for (size_t i = 0; i < count; i++)
        input[i] = loudness * (float)(2 * random_unit(seed, i) - 1);
    for (size_t side = 0; side < 2; side++)
        assert_ok(program_submit(pair->programs[side], &(struct submission){step, input, .downloads = true}));
}

/* The length of the difference over that of the result, for the worst row. */
static double error_of(const struct pair *pair, const struct step *step, uint64_t seed)
{
    run_pair(pair, step, seed, 1);
    const float *ours = program_output(pair->programs[OURS]),
                *theirs = program_output(pair->programs[THEIRS]);
    size_t width = shape_items(&pair->part.output->shape);
    double worst = 0;
    assert_true(all_finite(theirs, step->rows * width));
    for (size_t row = 0; row < step->rows; row++) {
        struct loss loss = {0};
        for (size_t i = row * width; i < (row + 1) * width; i++)
            loss = (struct loss){loss.error + pow(ours[i] - theirs[i], 2), loss.size + pow(ours[i], 2)};
        assert_true(loss.size > 0);
        worst = fmax(worst, loss_ratio(&loss));
    }
    return worst;
}

#define assert_below(error, limit, what)                                                                     \
    do {                                                                                                     \
        double found = error;                                                                                \
        if (found > (limit))                                                                                 \
            fail_msg("%s: the error is %g, above %g", what, found, limit);                                   \
    } while (0)

static yoke_array *input_of(struct graph *graph, size_t width)
{
    return graph_record(graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(ROWS, width)});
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
    struct weight *weight = arena_allocate(&graph->arena, 1, sizeof *weight);
    *weight = (struct weight){e->name, stack, rows, 384, e->format, .stored_rows = rows};
    if (!e->format.bits)
        assert_ok(format_parse(e->name, &weight->format));
    if (!e->format.bits && weight->format.code == CODE_UNSIGNED)
        weight->format.scale = DTYPE_BF16;
    return weight;
}

/* An embedding gives what ggml reads out of our blocks. */
static void each_type_holds_its_weights(void **state)
{
    (void)state;
    for (const struct example *e = EXAMPLES; e < EXAMPLES + COUNT_OF(EXAMPLES); e++) {
        struct pair pair;
        open_pair(&pair, e->refused);
        load_pair(&pair, NULL, yoke_embed(pair.graph, weight_of(pair.graph, e, 0, 70)));
        double error = error_of(&pair, &(struct step){4, .tokens = (int32_t[]){0, 64, 33, 69}}, 0);
        double reported = device_facts(pair.devices[THEIRS])->weight_error;
        assert_below(error, e->held + 1e-6, e->name);
        assert_below(fabs(reported - error), error / 3 + 1e-6, e->name);
        close_pair(&pair, "");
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
        yoke_array *half = yoke_slice(loud, 0, 384), *heads = yoke_reshape(loud, SHAPE(ROWS, 2, 384));
        yoke_array *places = yoke_choose(yoke_slice(x, 0, 6), (struct choice){2, 3, 2});
        yoke_array *y = yoke_matmul(half, weight_of(graph, e, 0, 70));
        y = yoke_join(y, yoke_flatten(yoke_matmul(heads, weight_of(graph, e, 2, 70))));
        y = yoke_join(
            y, yoke_flatten(yoke_matmul_transposed(yoke_slice(heads, 0, 70), weight_of(graph, e, 2, 70))));
        load_pair(&pair, x,
                  yoke_join(y, yoke_flatten(yoke_matmul_chosen(half, weight_of(graph, e, 6, 70), places))));
        for (size_t rows = 1; rows < 40; rows += 33)
            assert_below(error_of(&pair, &(struct step){.rows = rows}, rows), PRODUCT_ERROR, e->name);
        close_pair(&pair, "");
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
    yoke_array *x = input_of(pair.graph, WIDTH), *cube = yoke_reshape(x, SHAPE(ROWS, 20, 2, 3));
    yoke_array *y = yoke_softmax(x), *positive = yoke_shift(x, 2), *first = yoke_slice(positive, 0, 1);
    for (enum operation function = OP_SILU; function <= OP_SIN; function++)
        y = yoke_join(y, yoke_apply(function, positive));
    for (size_t place = 1; place <= 3; place++)
        y = yoke_join(y, yoke_flatten(yoke_sum(cube, place)));
    yoke_array *more[] = {yoke_maximum(first, yoke_scale(x, 3)),
                          yoke_divide(first, positive),
                          yoke_swiglu(first, x),
                          yoke_multiply(yoke_sum(cube, 1), yoke_sum(cube, 2)),
                          yoke_take(x, yoke_choose(x, (struct choice){7, 10, 3})),
                          yoke_positions(pair.graph)};
    for (size_t i = 0; i < COUNT_OF(more); i++)
        y = yoke_join(y, yoke_flatten(more[i]));
    load_pair(&pair, x, y);
    assert_below(error_of(&pair, &(struct step){9, NULL, 1, &(struct run){3, .count = 9}}, 1), 1e-4, "rows");
    close_pair(&pair, "");
}

static yoke_array *heads_of(yoke_array *x, size_t first, size_t heads, size_t width)
{
    return yoke_reshape(yoke_slice(x, first, heads * width), SHAPE(ROWS, heads, width));
}

/* Every operation that has a cache, side by side. */
static void load_memories(struct pair *pair)
{
    yoke_array *x = input_of(pair->graph, 160), *q = heads_of(x, 0, 4, 20), *k = heads_of(x, 80, 2, 20);
    yoke_array *gates = yoke_apply(OP_SIGMOID, yoke_scale(x, 4));
    float taps[40 * 4];
    for (size_t i = 0; i < COUNT_OF(taps); i++)
        taps[i] = (float)random_unit(1, i) - 0.5f;
    yoke_array *parts[] = {yoke_attention(q, k, heads_of(x, 120, 2, 20), 1, (struct kv_cache){0}),
                           yoke_attention(q, k, NULL, 1, (struct kv_cache){37, 12, false}),
                           yoke_convolve(yoke_slice(x, 0, 40), yoke_numbers(pair->graph, SHAPE(40, 4), taps)),
                           yoke_delta_rule(yoke_scale(heads_of(x, 0, 2, 20), 0.3f), yoke_scale(k, 0.3f),
                                           heads_of(x, 40, 4, 13), yoke_slice(gates, 0, 4),
                                           yoke_slice(gates, 4, 4))};
    yoke_array *y = yoke_flatten(parts[0]);
    for (size_t i = 1; i < COUNT_OF(parts); i++)
        y = yoke_join(y, yoke_flatten(parts[i]));
    load_pair(pair, x, y);
}

struct traffic {
    size_t lengths[SEQUENCES], restored[SEQUENCES], next_page, next_snapshot;
    uint32_t pages[SEQUENCES][PAGES], snapshots[SEQUENCES][PAGES];
};

/* The sequences take pages in turn, so each one's are scattered. */
static struct run next_run(struct traffic *t, size_t slot, size_t count)
{
    struct run run = {t->lengths[slot], count, .slot = slot, .restored = t->restored[slot]};
    t->lengths[slot] += count;
    t->restored[slot] = 0;
    for (size_t page = divide_up(run.position, PAGE_TOKENS); page * PAGE_TOKENS < t->lengths[slot]; page++) {
        t->pages[slot][page] = t->next_page++;
        t->snapshots[slot][page] = SEQUENCES + t->next_snapshot++;
    }
    run.tables[REACH_ALL] = run.tables[REACH_WINDOW] = (struct page_table){0, PAGES, t->pages[slot]};
    run.snapshots = (struct page_table){0, PAGES, t->snapshots[slot]};
    return run;
}

/* Steps of prompts and of single tokens. Now and then a sequence starts again, or from another's first page.
 */
static void drive(struct pair *pair, size_t steps)
{
    struct traffic t = {0};
    for (uint64_t seed = 0; seed < steps; seed++) {
        struct run runs[SEQUENCES];
        struct step step = {.runs = runs};
        size_t reborn = seed % SEQUENCES, model = (seed + 1) % SEQUENCES;
        if (seed % 7 == 6) {
            t.lengths[reborn] = t.lengths[model] >= PAGE_TOKENS && seed % 3 ? PAGE_TOKENS : 0;
            t.pages[reborn][0] = t.pages[model][0];
            t.snapshots[reborn][0] = t.snapshots[model][0];
            t.restored[reborn] = t.lengths[reborn] ? t.snapshots[model][0] : 0;
        }
        for (size_t slot = 0; slot < SEQUENCES; slot++) {
            uint64_t bits = random_bits(seed, slot);
            if (slot == 0 || bits % 5)
                step.rows +=
                    (runs[step.run_count++] = next_run(&t, slot, seed % 4 ? 1 : 1 + bits % 37)).count;
        }
        assert_true(t.next_snapshot <= SNAPSHOTS);
        assert_below(error_of(pair, &step, seed), FLOAT_ERROR, "a step");
    }
}

static void sequences_share_steps_pages_and_snapshots(void **state)
{
    (void)state;
    struct pair pair;
    open_pair(&pair, "");
    load_memories(&pair);
    drive(&pair, 42);
    close_pair(&pair, "");
}

static void what_the_device_lacks_runs_on_the_cpu(void **state)
{
    (void)state;
    struct pair pair;
    open_pair(&pair, "gated_delta_net, SET_ROWS,flash_attn_ext");
    load_memories(&pair);
    drive(&pair, 14);
    close_pair(&pair, "SET_ROWS, FLASH_ATTN_EXT, GATED_DELTA_NET");
}

static void a_spoiled_sequence_spoils_no_later_one(void **state)
{
    (void)state;
    struct pair pair;
    struct traffic t = {0};
    open_pair(&pair, "");
    load_memories(&pair);
    struct run run = next_run(&t, 0, 70);
    run_pair(&pair, &(struct step){run.count, NULL, 1, &run}, 1, NAN);
    assert_false(all_finite(program_output(pair.programs[THEIRS]), shape_items(&pair.part.output->shape)));
    drive(&pair, 2);
    close_pair(&pair, "");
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
