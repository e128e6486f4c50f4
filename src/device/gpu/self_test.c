/* Compares a small model that has every kind of kernel with the CPU. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/system.h"
#include "device/gpu/weights.h"
#include "graph/operations.h"

enum {
    WIDTH = 256,
    HEADS = 4,
    HEAD_DIM = WIDTH / HEADS,
    EXPERTS = 4,
    PREFILL_ROWS = 70,
    PAGES = 2,
    DRAFT_ROWS = 12,
    PIECES = 7
};

/* Of a piece's length. Rounding costs under 1%, and a kernel that is wrong nearly all of it. */
static const double MOST_ERROR = 0.03, STEP_SECONDS = 60;

static const char *const PIECE_NAMES[PIECES] = {"matmul",      "experts",    "transposed matmul", "attention",
                                                "convolution", "delta rule", "embedding"};

static const struct weight *random_weight(struct graph *graph, const char *format_name, size_t stack,
                                          size_t rows, size_t columns)
{
    struct weight *weight = arena_allocate(&graph->arena, 1, sizeof *weight);
    static const struct weight none = {.name = "none"};
    if (!weight) {
        graph_fail(graph);
        return &none;
    }
    *weight = (struct weight){format_name, stack, rows, columns, .stored_rows = rows};
    format_parse(format_name, &weight->format);
    weight->format.scale = weight->format.scale ? weight->format.scale : DTYPE_BF16;
    return weight;
}

/* The pieces side by side, each WIDTH wide. */
static yoke_array *record_pieces(yoke_array *x)
{
    struct graph *graph = x->graph;
    float taps[WIDTH * 4];
    for (size_t i = 0; i < COUNT_OF(taps); i++)
        taps[i] = (float)random_unit(1, i) - 0.5f;
    yoke_array *heads = yoke_reshape(yoke_rms_norm(x, NULL, 1e-6f), SHAPE(DIM_TOKENS, HEADS, HEAD_DIM)),
               *keys = yoke_scale(heads, 0.1f);
    yoke_array *picks = yoke_choose(yoke_slice(x, 0, EXPERTS), (struct top_k){2, 1, 1});
    yoke_array *gates = yoke_apply(OP_SIGMOID, yoke_slice(x, 0, HEADS));
    yoke_array *pieces[PIECES] = {
        yoke_matmul(x, random_weight(graph, "nvfp4", 0, WIDTH, WIDTH)),
        yoke_matmul_chosen(x, random_weight(graph, "affine4", EXPERTS, WIDTH / 2, WIDTH), picks),
        yoke_matmul_transposed(heads, random_weight(graph, "mxfp8", HEADS, HEAD_DIM, HEAD_DIM)),
        yoke_attention(heads, keys, heads, 0.25f, (struct kv_cache){0}),
        yoke_convolve(x, yoke_numbers(graph, SHAPE(WIDTH, 4), taps)),
        yoke_delta_rule(heads, keys, heads, gates, gates),
        yoke_embed(graph, random_weight(graph, "affine8", 0, PREFILL_ROWS, WIDTH)),
    };
    yoke_array *all = yoke_flatten(pieces[0]);
    for (size_t i = 1; i < PIECES; i++)
        all = yoke_join(all, yoke_flatten(pieces[i]));
    return all;
}

static bool finish(struct program *program)
{
    bool done;
    return program_wait(program, clock_now() + STEP_SECONDS, &done) &&
           (done || failure("a step has not ended in %g s", STEP_SECONDS));
}

static bool compare(const float *expected, const float *found, size_t rows)
{
    for (size_t piece = 0; piece < PIECES; piece++) {
        double error = 0, size = 0;
        for (size_t i = 0; i < rows * WIDTH; i++) {
            size_t place = (i / WIDTH * PIECES + piece) * WIDTH + i % WIDTH;
            error += pow(expected[place] - found[place], 2);
            size += pow(expected[place], 2);
        }
        if (!(sqrt(error / size) <= MOST_ERROR))
            return failure("%s of %zu tokens is off by %.2g%%", PIECE_NAMES[piece], rows,
                           100 * sqrt(error / size));
    }
    return true;
}

static bool check_sampling(struct program *program)
{
    static const struct sampling greedy = {0};
    const float *logits = program_output(program);
    size_t count = 1, best = 0;
    for (size_t i = 1; i < PIECES * WIDTH; i++)
        best = logits[i] > logits[best] ? i : best;
    struct sample_request request = {.vocabulary = PIECES * WIDTH, .sampling = &greedy};
    return program_sample(program, &request, &count) && finish(program) &&
           ((size_t)program_samples(program)->token == best ||
            failure("sampling does not find the likeliest token"));
}

/* A prefill, a few tokens, and then single tokens until one has been replayed. */
static bool run_steps(struct program *const programs[2])
{
    static const uint32_t pages[PAGES] = {1, 0};
    float *input = allocate(PREFILL_ROWS * WIDTH, sizeof *input);
    struct seq_chunk chunk = {.count = PREFILL_ROWS, .tables[CACHE_GROUP_FULL] = {0, PAGES, pages}};
    bool ok = input;
    int32_t tokens[PREFILL_ROWS];
    for (size_t i = 0; i < PREFILL_ROWS; i++)
        tokens[i] = (int32_t)(random_bits(2, i) % PREFILL_ROWS);
    while (ok && chunk.position < PREFILL_ROWS + DRAFT_ROWS + 3) {
        for (size_t i = 0; i < chunk.count * WIDTH; i++)
            input[i] = (float)(2 * random_unit(chunk.position, i) - 1);
        const struct submission submission = {&(struct step){chunk.count, tokens, 1, .chunks = &chunk}, input,
                                              .downloads = true};
        for (size_t side = 0; ok && side < 2; side++)
            ok = program_submit(programs[side], &submission) && finish(programs[side]);
        ok = ok && compare(program_output(programs[0]), program_output(programs[1]), chunk.count);
        chunk.position += chunk.count;
        chunk.count = chunk.position == PREFILL_ROWS ? DRAFT_ROWS : 1;
    }
    free(input);
    return ok && check_sampling(programs[1]);
}

bool gpu_self_test(struct gpu *gpu)
{
    const struct program_settings settings = {.capacity = {PREFILL_ROWS, 1, {PAGES}},
                                              .vocabulary = PIECES * WIDTH};
    struct graph *graph = graph_create();
    struct device *devices[2] = {device_create(&(struct device_settings){.threads = 1, .precise = true}),
                                 &gpu->device};
    struct program *programs[2] = {0};
    struct subgraph part = {0};
    bool ok = graph && devices[0];
    if (ok) {
        yoke_array *input =
            graph_record(graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, WIDTH)});
        yoke_array *output = record_pieces(input);
        ok = graph_check(graph) && subgraph_trace(&part, input, output);
    }
    for (size_t side = 0; ok && side < 2; side++)
        ok = device_load(devices[side], &part) &&
             (programs[side] = program_create(devices[side], &part, &settings));
    ok = ok && run_steps(programs);
    program_free(programs[0]);
    program_free(programs[1]);
    gpu_weights_free(gpu);
    device_free(devices[0]);
    subgraph_free(&part);
    graph_free(graph);
    return ok;
}
