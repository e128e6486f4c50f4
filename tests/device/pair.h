/* The same part on the precise CPU, which is the oracle, and on a device under test. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "device/device.h"
#include "graph/operations.h"
#include "unit.h"

enum { ORACLE, TESTED, SIDES };
enum { MOST_ROWS = 200, SEQUENCES = 5, SNAPSHOTS = 40, PAGES = 64 };

static const struct capacity USUAL_CAPACITY = {MOST_ROWS, SEQUENCES + SNAPSHOTS, {PAGES, PAGES}};

struct pair {
    struct graph *graph;
    struct subgraph part;
    struct device *devices[SIDES];
    struct program *programs[SIDES];
};

#define assert_below(error, limit, what)                                                                     \
    do {                                                                                                     \
        double measured = error;                                                                             \
        if (!(measured <= (limit)))                                                                          \
            fail_msg("%s: the error is %g, above %g", what, measured, (double)(limit));                      \
    } while (0)

/* The emulator with all its checks, unless YOKE_TEST_DEVICE names another. */
static inline struct device *tested_device(bool precise, size_t kv_bits)
{
    const char *name = getenv("YOKE_TEST_DEVICE");
    setenv("YOKE_EMULATOR_CHECKS", "1", 0);
    struct device *device = device_create(&(struct device_settings){
        smaller(system_cores(), 16), precise, kv_bits, .name = name ? name : "emulator"});
    assert_ok(device);
    if (device_info(device)->traits.kind != DEVICE_NATIVE_GPU)
        fail_msg("this is %s: %s", device_info(device)->name, device_info(device)->remark);
    return device;
}

static inline struct pair pair_of(struct device *tested, size_t kv_bits)
{
    return (struct pair){
        graph_create(),
        .devices = {device_create(&(struct device_settings){1, true, .kv_bits = kv_bits}), tested}};
}

static inline void load_pair(struct pair *pair, const yoke_array *input, const yoke_array *output,
                             struct program_settings settings)
{
    settings.capacity = settings.capacity.rows ? settings.capacity : USUAL_CAPACITY;
    assert_ok(graph_check(pair->graph) && subgraph_trace(&pair->part, input, output));
    for (size_t side = 0; side < SIDES; side++)
        assert_ok(device_load(pair->devices[side], &pair->part) &&
                  (pair->programs[side] = program_create(pair->devices[side], &pair->part, &settings)));
}

static inline void close_pair(struct pair *pair)
{
    for (size_t side = 0; side < SIDES; side++) {
        program_free(pair->programs[side]);
        device_free(pair->devices[side]);
    }
    subgraph_free(&pair->part);
    graph_free(pair->graph);
}

static inline bool finish(struct program *program)
{
    bool done;
    return program_wait(program, clock_now() + 240, &done) && (done || failure("it has not finished"));
}

/* A row's input depends on the seed and its number alone. */
static inline float *random_input(const struct subgraph *part, size_t rows, uint64_t seed, float loudness)
{
    size_t count = part->input ? rows * shape_items(&part->input->shape) : 0;
    float *input = allocate(count, sizeof *input);
    for (size_t i = 0; i < count; i++)
        input[i] = loudness * (float)(2 * random_unit(seed, i) - 1);
    return input;
}

static inline const float *run_program(struct program *program, const struct step *step, const float *input)
{
    assert_ok(program_submit(program, &(struct submission){step, input, .downloads = true}) &&
              finish(program));
    return program_output(program);
}

static inline void run_pair(const struct pair *pair, const struct step *step, uint64_t seed, float loudness)
{
    float *input = random_input(&pair->part, step->rows, seed, loudness);
    for (size_t side = 0; side < SIDES; side++)
        run_program(pair->programs[side], step, input);
    free(input);
}

/* The length of the difference over that of what is expected, for the worst row. A NaN makes it infinite. */
static inline double worst_error(const float *expected, const float *found, size_t rows, size_t width)
{
    double worst = 0, total = 0;
    for (size_t row = 0; row < rows; row++) {
        double error = 0, size = 0;
        for (size_t i = row * width; i < (row + 1) * width; i++) {
            error += pow(expected[i] - found[i], 2);
            size += pow(expected[i], 2);
        }
        worst = isnan(error) ? INFINITY : error > 0 ? fmax(worst, sqrt(error / size)) : worst;
        total += size;
    }
    assert_true(total > 0);
    return worst;
}

static inline double error_of(const struct pair *pair, const struct step *step, uint64_t seed)
{
    run_pair(pair, step, seed, 1);
    return worst_error(program_output(pair->programs[ORACLE]), program_output(pair->programs[TESTED]),
                       step->rows, shape_items(&pair->part.output->shape));
}

static inline yoke_array *input_of(struct graph *graph, size_t width)
{
    return graph_record(graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, width)});
}

static inline yoke_array *heads_of(yoke_array *x, size_t first, size_t heads, size_t width)
{
    return yoke_reshape(yoke_slice(x, first, heads * width), SHAPE(DIM_TOKENS, heads, width));
}

static inline yoke_array *side_by_side(yoke_array *const *arrays, size_t count)
{
    yoke_array *all = yoke_flatten(arrays[0]);
    for (size_t i = 1; i < count; i++)
        all = yoke_join(all, yoke_flatten(arrays[i]));
    return all;
}

#define SIDE_BY_SIDE(...)                                                                                    \
    side_by_side((yoke_array *[]){__VA_ARGS__}, sizeof((yoke_array *[]){__VA_ARGS__}) / sizeof(yoke_array *))

static inline yoke_array *random_constant(struct graph *graph, struct shape shape)
{
    float *numbers = arena_allocate(&graph->arena, shape_items(&shape), sizeof *numbers);
    for (size_t i = 0; i < shape_items(&shape); i++)
        numbers[i] = (float)random_unit(graph->count, i) - 0.5f;
    return yoke_numbers(graph, shape, numbers);
}

/* With random codes. */
static inline struct weight *random_weight(struct graph *graph, struct format format, size_t stack,
                                           size_t rows, size_t columns)
{
    struct weight *weight = arena_allocate(&graph->arena, 1, sizeof *weight);
    *weight = (struct weight){format_name(&format), stack, rows, columns, format, .stored_rows = rows};
    return weight;
}

static inline struct format format_named(const char *name, enum dtype scale)
{
    struct format format;
    assert_ok(format_parse(name, &format));
    format.scale = format.scale ? format.scale : scale;
    return format;
}
