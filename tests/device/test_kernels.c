/* Every kernel of every instruction set that this processor has must give the bits of its plain version.
 * With --time, and optionally a part of a name, this times them instead. */
#include <float.h>
#include <math.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "device/cpu/kernels.h"
#include "device/cpu/matrix.h"
#include "unit.h"
#include "weights/block_types.h"
#include "weights/random.h"

enum { MOST_COLUMNS = 2048, MOST_TOKENS = MOST_KERNEL_TOKENS, RESULT_FLOATS = MOST_TOKENS * MOST_COLUMNS };

static const struct format FORMATS[] = {
    {.code = CODE_F32, .bits = 32},
    {.code = CODE_F16, .bits = 16},
    {.code = CODE_BF16, .bits = 16},
    {CODE_E2M1, 4, 16, DTYPE_E4M3, .factored = true},
    {CODE_E2M1, 4, 32, DTYPE_E8M0, .offset = OFFSET_NONE},
    {CODE_E4M3, 8, 32, DTYPE_E8M0, .offset = OFFSET_NONE},
    {CODE_E4M3, 8, .factored = true},
    {CODE_E4M3, 8, 128, DTYPE_F32, .shared_scales = true},
    {CODE_UNSIGNED, 2, 64, DTYPE_BF16, .offset = OFFSET_BIAS},
    {CODE_UNSIGNED, 3, 32, DTYPE_F16, .offset = OFFSET_BIAS},
    {CODE_UNSIGNED, 4, 64, DTYPE_BF16, .offset = OFFSET_BIAS},
    {CODE_UNSIGNED, 5, 128, DTYPE_F32, .offset = OFFSET_BIAS},
    {CODE_UNSIGNED, 6, 64, DTYPE_F16, .offset = OFFSET_BIAS},
    {CODE_UNSIGNED, 8, 64, DTYPE_BF16, .offset = OFFSET_BIAS},
    {CODE_UNSIGNED, 4, 32, DTYPE_BF16, .offset = OFFSET_MIDDLE},
    {CODE_UNSIGNED, 8, 128, DTYPE_F16, .offset = OFFSET_POINT},
    {CODE_UNSIGNED, 4, .offset = OFFSET_MIDDLE}, /* as in the cache */
};

/* One call's inputs. */
struct trial {
    size_t columns, tokens;
    enum operation operation;
    struct weight_layout layout;
    struct rows rows;
    struct arena arena;
    uint8_t *panel;
    const void *x[FORMS][MOST_TOKENS];
    alignas(LINE) uint8_t lines[FORMS][MOST_TOKENS][6 * MOST_COLUMNS + LINE];
};

static const struct kernels *sets; /* the first is plain C */
static size_t set_count;
static struct trial trial;
static alignas(LINE) float inputs[MOST_TOKENS][MOST_COLUMNS + PARTS], result[RESULT_FLOATS],
    expected[RESULT_FLOATS];

static void prepare_inputs(size_t columns, size_t tokens)
{
    trial.columns = columns;
    trial.tokens = tokens;
    for (size_t t = 0; t < tokens; t++) {
        for (size_t i = 0; i < larger(columns, PANEL); i++) {
            double unit = 2 * random_unit(t + columns, i) - 1;
            /* The second token is all at the limit, which is where integer sums could overflow. */
            inputs[t][i] = t == 1 ? -3 : (float)(unit * unit * unit * 9);
        }
        for (enum form form = 0; form < FORMS; form++)
            trial.x[form][t] = in_form(sets, form, inputs[t], columns, trial.lines[form][t]);
    }
}

static void prepare_panel(const struct format *format, size_t columns)
{
    arena_free(&trial.arena);
    trial.layout = layout_of(format);
    assert_ok(rows_allocate(&trial.rows, &trial.arena, format, columns));
    trial.rows.count = PANEL;
    random_rows("strip", columns, &trial.rows);
    for (size_t i = 0; format->code == CODE_E4M3 && i < 2 * columns; i++)
        trial.rows.codes[i] = i % 0x7f | random_bits(3, i) << 7; /* every code but NaN */
    if (!has_float_codes(format))
        memset(trial.rows.codes, format->code == CODE_E2M1 ? 0x77 : 0xff, format_code_bytes(format, columns));
    if (format->superblocks)
        superblocks_tame(format->superblocks, trial.rows.codes, columns / format_column_unit(format));
    for (size_t i = 0; format->offset == OFFSET_POINT && i < PANEL * format_groups(format, columns); i++)
        trial.rows.offsets[i] = random_bits(1, i);
    for (size_t i = 0; format->scale == DTYPE_E4M3 && i < PANEL * format_groups(format, columns); i++)
        trial.rows.scales[i] = random_bits(2, i) % 0x7f; /* zero and subnormal ones too */
    assert_ok(trial.panel = arena_allocate(&trial.arena, panel_bytes(&trial.layout, columns) + LINE, 1));
    trial.panel += -(uintptr_t)trial.panel % LINE;
    pack_panel(&trial.layout, &trial.rows, trial.panel);
}

static void multiply(multiplier *kernel, enum form form, float *out)
{
    kernel(&(struct panel){&trial.layout, trial.panel, trial.columns, .ahead = USUALLY_AHEAD}, trial.x[form],
           trial.tokens, out);
}

static void multiply_fast(const struct kernels *k, float *out)
{
    enum form form = form_for(&trial.layout.format);
    multiply(k->multiply[form], form, out);
}

static void multiply_floats(const struct kernels *k, float *out)
{
    multiply(k->multiply[FORM_FLOATS], FORM_FLOATS, out);
}

static void multiply_rounded(const struct kernels *k, float *out)
{
    multiply(k->multiply[FORM_ROUNDED], FORM_ROUNDED, out);
}

static void multiply_transposed(const struct kernels *k, float *out)
{
    multiply(k->multiply_transposed, FORM_FLOATS, out);
}

static void expand(const struct kernels *k, float *out)
{
    for (size_t column = 0; column < trial.columns; column += BLOCK)
        k->expand(&trial.layout, trial.panel, column, out + column * PANEL);
}

static void prepare_blocks(const struct kernels *k, float *out)
{
    k->prepare[FORM_BLOCKS](inputs[0], trial.columns, out);
}

static void prepare_rounded(const struct kernels *k, float *out)
{
    k->prepare[FORM_ROUNDED](inputs[0], trial.columns, out);
}

static void finish(const struct kernels *k, float *out)
{
    k->finish(inputs[0], inputs[2], smaller(trial.columns % 100, PANEL), 2, (float *[]){out + PANEL, out});
}

static void scramble(const struct kernels *k, float *out)
{
    size_t sizes = trial.columns | PANEL;
    k->scramble(memcpy(out, inputs[0], trial.columns * sizeof *out), trial.columns, sizes & -sizes);
}

static void convolve(const struct kernels *k, float *out)
{
    for (size_t t = 0; t < 3; t++)
        k->convolve(out + trial.columns, inputs[2], 4 - trial.columns % 2, inputs[t], trial.columns / 4, out);
}

static void narrow(const struct kernels *k, float *out)
{
    k->narrow(inputs[0], trial.columns, (uint16_t *)out);
}

static void weigh(const struct kernels *k, float *out)
{
    struct running_softmax softmax = {.largest = -FLT_MAX};
    for (size_t i = 0; i < divide_up(trial.columns, PANEL); i++, out += 2 * (size_t)PANEL) {
        memcpy(out, inputs[0] + i * PANEL, PANEL * sizeof *out);
        out[i % PANEL] = -INFINITY;
        out[PANEL] = k->weigh(out, &softmax);
        memcpy(out + PANEL + 1, softmax.totals, sizeof softmax.totals);
    }
}

static void delta_rule(const struct kernels *k, float *out)
{
    for (size_t t = 0; t < 2; t++)
        k->delta_rule(out + PANEL, smaller(trial.columns, MOST_COLUMNS - 1), inputs[t], inputs[2],
                      t ? inputs[0] : &(float){0.9f}, t, 1e-5f, memcpy(out, inputs[t], PANEL * sizeof *out));
}

static void apply(const struct kernels *k, float *out)
{
    k->apply(trial.operation, inputs[0], trial.columns, out);
}

static void combine(const struct kernels *k, float *out)
{
    for (size_t wide = 1; wide <= 3; wide++, out += trial.columns)
        k->combine(trial.operation, inputs[0], wide & 1, inputs[2], wide & 2, trial.columns, out);
}

static void rms_norm(const struct kernels *k, float *out)
{
    k->rms_norm(inputs[0], inputs[2], 1e-5f, trial.columns, out);
    k->rms_norm(inputs[0], NULL, 1e-5f, trial.columns, out + trial.columns);
}

static void softmax(const struct kernels *k, float *out)
{
    k->softmax(inputs[0], trial.columns, out);
}

static void rotate(const struct kernels *k, float *out)
{
    memcpy(out, inputs[0], trial.columns * sizeof *out);
    k->rotate(out, inputs[1], inputs[2], trial.columns / 2, false);
    k->rotate(out, inputs[2], inputs[1], trial.columns / 2, true);
}

typedef void kernel_call(const struct kernels *kernels, float *out);
typedef void visitor(const char *name, kernel_call *call);

static void visit_format(visitor *visit, const struct format *format, size_t columns, size_t tokens)
{
    static const struct {
        const char *name;
        kernel_call *call;
    } products[] = {{"multiply_fast", multiply_fast},
                    {"multiply_floats", multiply_floats},
                    {"multiply_transposed", multiply_transposed},
                    {"expand", expand}};
    prepare_panel(format, columns);
    for (size_t i = form_for(format) == FORM_FLOATS; i < COUNT_OF(products) - (tokens > 1); i++) {
        char name[80];
        snprintf(name, sizeof name, "%s %s/%zu x%zu", products[i].name, format_name(format), format->group,
                 tokens);
        visit(name, products[i].call);
    }
    if (format->code == CODE_BF16)
        visit("multiply_rounded bf16", multiply_rounded);
}

/* The K and IQ types take only whole superblocks. */
static void visit_products(visitor *visit, size_t columns, size_t tokens)
{
    prepare_inputs(columns, tokens);
    for (const struct format *format = FORMATS; format < FORMATS + COUNT_OF(FORMATS); format++)
        visit_format(visit, format, columns, tokens);
    for (enum superblock_type type = NO_SUPERBLOCKS + 1; type < SUPERBLOCK_TYPES; type++)
        if (columns % superblock_info(type)->items == 0)
            visit_format(visit, &superblock_info(type)->format, columns, tokens);
}

static void visit_rows(visitor *visit, size_t columns)
{
    static const struct {
        const char *name;
        kernel_call *call;
        enum operation operation;
    } kernels[] = {
        {"prepare_blocks", prepare_blocks, 0},
        {"prepare_rounded", prepare_rounded, 0},
        {"finish", finish, 0},
        {"scramble", scramble, 0},
        {"convolve", convolve, 0},
        {"narrow", narrow, 0},
        {"weigh", weigh, 0},
        {"delta_rule", delta_rule, 0},
        {"rms_norm", rms_norm, 0},
        {"softmax", softmax, 0},
        {"rotate", rotate, 0},
        {"silu", apply, OP_SILU},
        {"sigmoid", apply, OP_SIGMOID},
        {"exp", apply, OP_EXP},
        {"tanh", apply, OP_TANH},
        {"add", combine, OP_ADD},
        {"multiply", combine, OP_MULTIPLY},
        {"divide", combine, OP_DIVIDE},
        {"maximum", combine, OP_MAXIMUM},
        {"swiglu", combine, OP_SWIGLU},
    };
    prepare_inputs(columns, 3);
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        trial.operation = kernels[i].operation;
        visit(kernels[i].name, kernels[i].call);
    }
}

static void run(kernel_call *call, const struct kernels *kernels, float *out)
{
    call(kernels, memset(out, 0, sizeof result));
}

static void check(const char *name, kernel_call *call)
{
    run(call, sets, expected);
    for (size_t i = 1; i < set_count; i++) {
        run(call, &sets[i], result);
        if (memcmp((const char *)result, (const char *)expected, sizeof result) != 0)
            fail_msg("%s with %zu columns: %s differs from plain C", name, trial.columns, sets[i].name);
    }
}

static void every_set_gives_the_bits_of_plain_c(void **state)
{
    (void)state;
    static const size_t sizes[][2] = {{8, 1},   {77, 2},   {288, 3}, {130, 5}, {64, 8},
                                      {45, 15}, {416, 13}, {32, 64}, {256, 1}, {512, 7}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        visit_products(check, sizes[i][0], sizes[i][1]);
        visit_rows(check, sizes[i][0]);
    }
    printf("Checked against plain C:");
    for (size_t i = 1; i < set_count; i++)
        printf(" %s", sets[i].name);
    putchar('\n');
}

static void multiply_twice(const struct kernels *k, float *out)
{
    multiply_fast(k, out);
    multiply_fast(k, out);
}

static void check_adding(const char *name, kernel_call *call)
{
    if (call == multiply_fast)
        check(name, multiply_twice);
}

static void every_set_adds_to_earlier_sums_alike(void **state)
{
    (void)state;
    visit_products(check_adding, BLOCK, 5);
}

static void measuring_keeps_to_its_scratch(void **state)
{
    (void)state;
    memset(expected, 0, sizeof expected);
    for (size_t i = LIMIT_SCRATCH; i < 2 * (size_t)LIMIT_SCRATCH; i++)
        expected[i] = 1;
    for (const struct kernels *set = sets; set < sets + set_count; set++)
        for (enum form form = 0; form < FORMS; form++) {
            memcpy(result, expected, sizeof result);
            assert_true(set->multiply_only[form](16, result) > 0);
            assert_memory_equal(result, expected, 2 * sizeof(float) * LIMIT_SCRATCH);
        }
}

static const struct activation_block *block_of(size_t token, size_t column)
{
    return (const struct activation_block *)trial.x[FORM_BLOCKS][token] + column / BLOCK;
}

/* The activation that a kernel multiplies by. */
static double activation(enum form form, size_t token, size_t column)
{
    if (form != FORM_BLOCKS)
        return ((const float *)trial.x[form][token])[column];
    const struct activation_block *block = block_of(token, column);
    return (double)block->codes[column % BLOCK] * block->scales[column % BLOCK / HALF];
}

static void check_against_doubles(const char *name, kernel_call *call)
{
    if (call != multiply_fast && call != multiply_floats)
        return;
    enum form form = call == multiply_fast ? form_for(&trial.layout.format) : FORM_FLOATS;
    run(call, kernels_choose(), result);
    for (size_t row = 0; row < PANEL; row++) {
        rows_decode(&trial.rows, row, expected);
        for (size_t i = 0; trial.rows.format.offset && !trial.rows.format.group && i < trial.columns; i++)
            expected[i] -= 8; /* no file has offsets without scales */
        for (size_t t = 0; t < trial.tokens; t++) {
            double sum = 0, size = 0;
            for (size_t i = 0; i < trial.columns; i++) {
                sum += expected[i] * activation(form, t, i);
                size += fabs(expected[i] * activation(form, t, i));
            }
            double found =
                result[t * PANEL + row] * trial.rows.factors[row] * layout_unit(&trial.rows.format);
            if (!(fabs(found - sum) <= 1e-5 * size))
                fail_msg("%s: row %zu gives %g, not %g", name, row, found, sum);
        }
    }
}

static void products_are_those_of_the_decoded_weights(void **state)
{
    (void)state;
    visit_products(check_against_doubles, 416, 7);
    visit_products(check_against_doubles, 77, 2);
}

static void check_alone(const char *name, kernel_call *call)
{
    if (call != multiply_fast && call != multiply_floats)
        return;
    size_t columns = trial.columns, tokens = trial.tokens;
    run(call, kernels_choose(), expected);
    prepare_inputs(columns, 1);
    run(call, kernels_choose(), result);
    prepare_inputs(columns, tokens);
    if (memcmp((const char *)result, (const char *)expected, PANEL * sizeof *result) != 0)
        fail_msg("%s: a token alone gets other bits", name);
}

static void a_token_does_not_depend_on_its_neighbours(void **state)
{
    (void)state;
    for (size_t tokens = 2; tokens < 10; tokens++)
        visit_products(check_alone, 288, tokens);
    visit_products(check_alone, 287, 17); /* so many that every set converts E4M3 beforehand */
}

static void activations_round_to_the_nearest_byte(void **state)
{
    (void)state;
    prepare_inputs(416, 4);
    for (size_t t = 0; t < 4; t++)
        for (size_t i = 0; i < 416; i++)
            assert_true(fabs(activation(FORM_BLOCKS, t, i) - inputs[t][i]) <=
                        0.501 * block_of(t, i)->scales[i % BLOCK / HALF]);
    inputs[0][5] = inputs[0][6] = inputs[0][7] = NAN; /* whose codes may be anything */
    kernels_choose()->prepare[FORM_BLOCKS](inputs[0], BLOCK, trial.lines[FORM_BLOCKS][0]);
    assert_true(isnan(block_of(0, 0)->scales[0]));
}

static void activations_round_to_the_nearest_bf16(void **state)
{
    (void)state;
    prepare_inputs(416, 1);
    for (size_t i = 0; i < 416; i++)
        assert_true(fabs(activation(FORM_ROUNDED, 0, i) / inputs[0][i] - 1) <= 0x1p-8);
    inputs[0][5] = float_from_bits(UINT32_MAX); /* a NaN that would carry into the sign */
    kernels_choose()->prepare[FORM_ROUNDED](inputs[0], BLOCK, result);
    assert_true(isnan(result[5]));
}

static void the_hyperbolic_tangent_is_within_four_places(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOST_COLUMNS; i++)
        inputs[0][i] = (float)((i % 2 ? 1 : -1) * exp(30 * random_unit(4, i) - 24));
    kernels_choose()->apply(OP_TANH, inputs[0], MOST_COLUMNS, result);
    for (size_t i = 0; i < MOST_COLUMNS; i++)
        assert_true(fabs(result[i] / tanh((double)inputs[0][i]) - 1) <= 4 * FLT_EPSILON);
}

static void the_exponential_is_within_two_places(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOST_COLUMNS; i++)
        inputs[0][i] = (float)(174 * random_unit(3, i) - 86.5);
    kernels_choose()->apply(OP_EXP, inputs[0], MOST_COLUMNS, result);
    for (size_t i = 0; i < MOST_COLUMNS; i++)
        assert_true(fabs(result[i] / exp((double)inputs[0][i]) - 1) <= 2 * FLT_EPSILON);
}

static const char *wanted_name;

/* The best of many short runs, with everything in the caches. */
static void time_sets(const char *name, kernel_call *call)
{
    if (!strstr(name, wanted_name))
        return;
    printf("%-40s", name);
    double plain = 0;
    for (size_t i = 0; i < set_count; i++) {
        double best = INFINITY, end = clock_now() + 0.03, start;
        run(call, &sets[i], result);
        while ((start = clock_now()) < end || best == INFINITY) {
            call(&sets[i], result);
            best = fmin(best, clock_now() - start);
        }
        plain = i ? plain : best;
        printf("  %s %9.2f us %6.1fx", sets[i].name, best * 1e6, plain / best);
    }
    putchar('\n');
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_gives_the_bits_of_plain_c),
        cmocka_unit_test(every_set_adds_to_earlier_sums_alike),
        cmocka_unit_test(measuring_keeps_to_its_scratch),
        cmocka_unit_test(products_are_those_of_the_decoded_weights),
        cmocka_unit_test(a_token_does_not_depend_on_its_neighbours),
        cmocka_unit_test(activations_round_to_the_nearest_byte),
        cmocka_unit_test(activations_round_to_the_nearest_bf16),
        cmocka_unit_test(the_hyperbolic_tangent_is_within_four_places),
        cmocka_unit_test(the_exponential_is_within_two_places),
    };
    sets = kernels_available(&set_count);
    if (argc < 2 || strcmp(argv[1], "--time") != 0)
        return cmocka_run_group_tests(tests, NULL, NULL);
    wanted_name = argc > 2 ? argv[2] : "";
    printf("%d rows of %d columns, by 1, 8 and %d tokens\n", PANEL, MOST_COLUMNS, MOST_TOKENS);
    visit_products(time_sets, MOST_COLUMNS, 1);
    visit_products(time_sets, MOST_COLUMNS, 8);
    visit_products(time_sets, MOST_COLUMNS, MOST_TOKENS);
    visit_rows(time_sets, MOST_COLUMNS);
    return 0;
}
