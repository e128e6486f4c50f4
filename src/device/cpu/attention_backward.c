/* The gradients of attention. Threads share the sequences' KV heads. A tile of queries gets its weights
 * again, so no tokens-by-tokens matrix is held, and all five products run on the float kernel. */
#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

enum { TILE = PANEL, SQUARE = TILE * PANEL };

/* One KV head of one sequence, in blocks of PANEL tokens. */
struct head {
    const struct kernels *kernels;
    float scale;
    size_t window;
    size_t tokens, width, value_dim;
    float *keys, *key_gradients;     /* [blocks][width][PANEL]; the keys are scaled */
    float *values, *value_gradients; /* [blocks][value width][PANEL] */
    float *key_panels;               /* [panels of the width][tokens][PANEL] */
    float *weights, *slopes;         /* [blocks][TILE][PANEL]: a tile's, and the gradients of its scores */
    float *turned;      /* [width + value width][TILE]: its queries, and its results' gradients */
    float *line, *sums; /* [blocks * PANEL] with room for a sink, and [TILE][PANEL] */
};

/* A tile's queries, results and results' gradients, and where its own gradients go. */
struct gradient_tile {
    size_t first;
    struct strided_rows q, y, g;
    float *out;
    size_t out_pitch;
    const float *sink; /* or NULL */
};

/* Returns the floats that it takes. `memory` may be NULL, to count them. */
static size_t lay_out(struct head *head, const yoke_array *array, size_t tokens, float *memory)
{
    *head = (struct head){.scale = array->attention_back.scale,
                          .window = array->attention_back.cache.window,
                          .tokens = tokens,
                          .width = input_width(array, 0),
                          .value_dim = array->attention_back.cache.value_dim};
    size_t padded = round_up(tokens, PANEL), taken = 0;
    const struct {
        float **place;
        size_t size;
    } parts[] = {
        {&head->keys, padded * head->width},
        {&head->key_gradients, padded * head->width},
        {&head->values, padded * head->value_dim},
        {&head->value_gradients, padded * head->value_dim},
        {&head->key_panels, padded * round_up(head->width, PANEL)},
        {&head->weights, padded * TILE},
        {&head->slopes, padded * TILE},
        {&head->turned, (head->width + head->value_dim) * TILE},
        {&head->line, padded + PANEL},
        {&head->sums, SQUARE},
    };
    for (size_t i = 0; i < COUNT_OF(parts); taken += parts[i++].size)
        *parts[i].place = memory ? memory + taken : NULL;
    return taken;
}

struct needs attention_back_needs(const yoke_array *array, size_t rows)
{
    return (struct needs){.own = lay_out(&(struct head){0}, array, rows, NULL) * sizeof(float)};
}

static struct strided_rows some_of(struct strided_rows lines, size_t first, size_t most)
{
    return (struct strided_rows){lines.first + first * lines.pitch, lines.pitch,
                                 smaller(most, lines.count - first)};
}

static void take_keys(const struct head *head, struct strided_rows keys, struct strided_rows values)
{
    memset(head->keys, 0, (size_t)(head->key_panels - head->keys) * sizeof(float));
    for (size_t first = 0; first < head->tokens; first += PANEL) {
        dense_transpose(some_of(keys, first, PANEL), head->width, head->keys + first * head->width, PANEL);
        dense_transpose(some_of(values, first, PANEL), head->value_dim,
                        head->values + first * head->value_dim, PANEL);
    }
    head->kernels->combine(OP_MULTIPLY, head->keys, true, &head->scale, false,
                           round_up(head->tokens, PANEL) * head->width, head->keys);
    for (size_t column = 0; column < head->width; column += PANEL)
        dense_pack((struct strided_rows){keys.first + column, keys.pitch, keys.count}, head->width - column,
                   head->key_panels + column * head->tokens);
}

/* Turns a query's scores into weights, and the gradients of its weights into those of its scores. */
static void weigh_query(const struct head *head, const struct gradient_tile *tile, size_t query, size_t start,
                        size_t end)
{
    size_t position = tile->first + query, earliest = window_start(position, head->window);
    float mean = dense_dot(tile->y.first + query * tile->y.pitch, tile->g.first + query * tile->g.pitch,
                           head->value_dim),
          scale = head->scale;
    float *restrict line = head->line;
    for (size_t key = start; key < end; key += PANEL)
        memcpy(line + key, head->weights + key * TILE + query * PANEL, PANEL * sizeof *line);
    line[position + 1] = tile->sink ? *tile->sink : 0;
    head->kernels->softmax(line + earliest, position + 1 - earliest + (tile->sink != NULL), line + earliest);
    memset(line + start, 0, (earliest - start) * sizeof *line);
    memset(line + position + 1, 0, (end - position - 1) * sizeof *line);
    for (size_t key = start; key < end; key += PANEL) {
        float *restrict slopes = head->slopes + key * TILE + query * PANEL;
        memcpy(head->weights + key * TILE + query * PANEL, line + key, PANEL * sizeof *line);
        for (size_t i = 0; i < PANEL; i++)
            slopes[i] = line[key + i] * (slopes[i] - mean) * scale;
    }
}

static void pass_tile(const struct head *head, const struct gradient_tile *tile)
{
    const struct kernels *kernels = head->kernels;
    size_t count = tile->q.count, width = head->width, value_dim = head->value_dim;
    size_t start = window_start(tile->first, head->window) / PANEL * PANEL, end = tile->first + TILE;
    memset(head->weights + start * TILE, 0, (end - start) * TILE * sizeof(float));
    memset(head->slopes + start * TILE, 0, (end - start) * TILE * sizeof(float));
    for (size_t key = start; key < end; key += PANEL) {
        dense_multiply(kernels, tile->q, head->keys + key * width, width, head->weights + key * TILE);
        dense_multiply(kernels, tile->g, head->values + key * value_dim, value_dim,
                       head->slopes + key * TILE);
    }
    for (size_t query = 0; query < count; query++)
        weigh_query(head, tile, query, start, end);

    struct strided_rows q = {head->turned, TILE, width}, g = {head->turned + width * TILE, TILE, value_dim};
    dense_transpose(tile->q, width, head->turned, TILE);
    dense_transpose(tile->g, value_dim, head->turned + width * TILE, TILE);
    for (size_t key = start; key < end; key += PANEL) {
        dense_multiply(kernels, q, head->slopes + key * TILE, count, head->key_gradients + key * width);
        dense_multiply(kernels, g, head->weights + key * TILE, count,
                       head->value_gradients + key * value_dim);
    }
    for (size_t column = 0; column < width; column += PANEL) {
        memset(head->sums, 0, SQUARE * sizeof(float));
        for (size_t key = start; key < end; key += PANEL)
            dense_multiply(kernels, (struct strided_rows){head->slopes + key * TILE, PANEL, count},
                           head->key_panels + column * head->tokens + key * PANEL,
                           smaller(PANEL, head->tokens - key), head->sums);
        for (size_t query = 0; query < count; query++)
            memcpy(tile->out + query * tile->out_pitch + column, head->sums + query * PANEL,
                   smaller(PANEL, width - column) * sizeof(float));
    }
}

/* One head of an input, for a sequence that starts at `row`. */
static struct strided_rows head_of(const struct instruction *instruction, size_t input, size_t index,
                                   size_t row, size_t tokens)
{
    size_t pitch = shape_items(&instruction->array->inputs[input]->shape);
    return (struct strided_rows){instruction->inputs[input] + row * pitch +
                                     index * input_width(instruction->array, input),
                                 pitch, tokens};
}

static void give_blocks(const float *blocks, size_t width, size_t tokens, float *out, size_t pitch)
{
    for (size_t first = 0; first < tokens; first += PANEL)
        dense_transpose((struct strided_rows){blocks + first * width, PANEL, width},
                        smaller(PANEL, tokens - first), out + first * pitch, pitch);
}

static void pass_heads(void *context, size_t first, size_t end, size_t thread)
{
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    const yoke_array *array = instruction->array;
    size_t heads = array->inputs[0]->shape.sizes[1], shared = array->inputs[1]->shape.sizes[1];
    const float *sinks = instruction->inputs[5];
    size_t group = heads / shared, pitch = shape_items(&array->shape);
    for (size_t item = first; item < end; item++) {
        size_t row, index = item % shared, tokens = run_at(job->machine->step, item / shared, &row)->count;
        float *out = instruction->out + row * pitch;
        struct head head;
        lay_out(&head, array, tokens, own_scratch(job->machine, thread));
        head.kernels = job->machine->kernels;
        take_keys(&head, head_of(instruction, 1, index, row, tokens),
                  head_of(instruction, array->inputs[2] ? 2 : 1, index, row, tokens));
        for (size_t member = index * group; member < (index + 1) * group; member++)
            for (size_t token = 0; token < tokens; token += TILE) {
                size_t count = smaller(TILE, tokens - token);
                pass_tile(&head,
                          &(struct gradient_tile){token, head_of(instruction, 0, member, row + token, count),
                                                  head_of(instruction, 3, member, row + token, count),
                                                  head_of(instruction, 4, member, row + token, count),
                                                  out + token * pitch + member * head.width, pitch,
                                                  sinks ? sinks + member : NULL});
                watchdog_advance(job->machine->watchdog);
            }
        give_blocks(head.key_gradients, head.width, tokens, out + (heads + index) * head.width, pitch);
        give_blocks(head.value_gradients, head.value_dim, tokens,
                    out + (heads + shared) * head.width + index * head.value_dim, pitch);
    }
}

void run_attention_back(const struct cpu_context *machine, const struct instruction *instruction)
{
    pool_run(machine->pool, machine->step->chunk_count * instruction->array->inputs[1]->shape.sizes[1], 1,
             pass_heads, &(struct thread_job){machine, instruction});
}
