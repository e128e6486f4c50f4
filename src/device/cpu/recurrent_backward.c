/* The gradients of the convolution and the delta rule.
 *
 * The delta rule needs each token's state, last first. So it keeps the state before every range of tokens,
 * and computes a range's states again from that. */
#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

enum { RANGE_TOKENS = 32 };
enum { Q, K, V, GATES, GRADIENT };

/* A state is [key width][value width]. */
struct sizes {
    size_t key_heads, heads, key_dim, width, state;
};

/* What one head reads of a token, and where its gradients go. */
struct token {
    const float *q, *k, *v, *g;
    float decay, beta;
    float *to_q, *to_k, *to_v, *to_decay, *to_beta;
};

static struct sizes sizes_of(const yoke_array *array)
{
    return (struct sizes){array->inputs[K]->shape.sizes[1], array->inputs[V]->shape.sizes[1],
                          input_width(array, K), input_width(array, V),
                          input_width(array, K) * input_width(array, V)};
}

struct needs recurrent_back_needs(const yoke_array *array, size_t rows)
{
    if (array->operation == OP_CONV1D_BACKWARD)
        return (struct needs){0};
    struct sizes sizes = sizes_of(array);
    size_t states = 1 + divide_up(rows, RANGE_TOKENS) + RANGE_TOKENS + 1;
    return (struct needs){.own = (states * sizes.state + 2 * sizes.width) * sizeof(float)};
}

static void convolve_rows(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    const struct seq_chunk *chunk = job->machine->step->chunks;
    size_t channels = input_width(instruction->array, 0), taps = input_width(instruction->array, 1);
    for (size_t row = first, run_end = chunk->count; row < end; row++) {
        while (row >= run_end)
            run_end += (++chunk)->count;
        float *out = memset(instruction->out + row * channels, 0, channels * sizeof *out);
        for (size_t later = 0; later < smaller(taps, run_end - row); later++) {
            const float *g = instruction->inputs[0] + (row + later) * channels;
            for (size_t channel = 0; channel < channels; channel++)
                out[channel] += g[channel] * instruction->inputs[1][channel * taps + taps - 1 - later];
        }
    }
}

static struct token token_at(const struct instruction *instruction, struct sizes sizes, size_t row,
                             size_t head)
{
    const float *const *inputs = instruction->inputs;
    size_t keys = sizes.key_heads * sizes.key_dim, values = sizes.heads * sizes.width;
    size_t key = head / (sizes.heads / sizes.key_heads) * sizes.key_dim, value = head * sizes.width;
    const float *gates = inputs[GATES] + row * 2 * sizes.heads + head;
    float *out = instruction->out + row * shape_items(&instruction->array->shape),
          *to_gates = out + 2 * keys + values + head;
    return (struct token){inputs[Q] + row * keys + key,
                          inputs[K] + row * keys + key,
                          inputs[V] + row * values + value,
                          inputs[GRADIENT] + row * values + value,
                          gates[0],
                          gates[sizes.heads],
                          out + key,
                          out + keys + key,
                          out + 2 * keys + value,
                          to_gates,
                          to_gates + sizes.heads};
}

static void add_scaled(float *restrict sum, const float *restrict x, float factor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sum[i] += factor * x[i];
}

/* By how much the decayed state misses the token's value. */
static void find_error(struct sizes sizes, const struct token *token, const float *before, float *error)
{
    memcpy(error, token->v, sizes.width * sizeof *error);
    for (size_t i = 0; i < sizes.key_dim; i++)
        add_scaled(error, before + i * sizes.width, -token->decay * token->k[i], sizes.width);
}

/* `after` may be `before`. */
static void step_forth(struct sizes sizes, const struct token *token, const float *before, float *after,
                       float *error)
{
    find_error(sizes, token, before, error);
    for (size_t i = 0; i < sizes.key_dim; i++, before += sizes.width, after += sizes.width) {
        float decay = token->decay, share = token->beta * token->k[i];
        for (size_t j = 0; j < sizes.width; j++)
            after[j] = decay * before[j] + share * error[j];
    }
}

/* Changes `slope` from the gradient of the state after the token into that of the one before it. The two
 * states are neighbours, and `lines` has room for two. */
static void step_back(struct sizes sizes, const struct token *token, const float *before, float *slope,
                      float *lines)
{
    size_t width = sizes.width;
    float *error = lines, *written = memset(lines + width, 0, width * sizeof *lines);
    find_error(sizes, token, before, error);
    for (size_t i = 0; i < sizes.key_dim; i++) {
        float *row = slope + i * width;
        add_scaled(row, token->g, token->q[i], width);
        add_scaled(written, row, token->k[i], width);
        token->to_q[i] += dense_dot(before + sizes.state + i * width, token->g, width);
        token->to_k[i] += token->beta * dense_dot(row, error, width);
    }
    *token->to_beta = dense_dot(written, error, width);
    for (size_t j = 0; j < width; j++)
        token->to_v[j] = token->beta * written[j];
    for (size_t i = 0; i < sizes.key_dim; i++) {
        token->to_k[i] -= token->decay * dense_dot(before + i * width, token->to_v, width);
        add_scaled(slope + i * width, token->to_v, -token->k[i], width);
    }
    *token->to_decay = dense_dot(slope, before, sizes.state);
    for (size_t i = 0; i < sizes.state; i++)
        slope[i] *= token->decay;
}

static void pass_head(const struct thread_job *job, size_t row, size_t tokens, size_t head, float *slope)
{
    struct sizes sizes = sizes_of(job->instruction->array);
    size_t ranges = divide_up(tokens, RANGE_TOKENS), bytes = sizes.state * sizeof *slope;
    float *starts = slope + sizes.state, *states = starts + ranges * sizes.state,
          *lines = states + (RANGE_TOKENS + 1) * sizes.state;
    memset(slope, 0, 2 * bytes);
    for (size_t i = 0; i < (ranges - 1) * RANGE_TOKENS; i++) {
        struct token token = token_at(job->instruction, sizes, row + i, head);
        float *after = starts + (i / RANGE_TOKENS + 1) * sizes.state;
        step_forth(sizes, &token, i % RANGE_TOKENS ? after : after - sizes.state, after, lines);
    }
    for (size_t range = ranges; range-- > 0;) {
        size_t first = row + range * RANGE_TOKENS, count = smaller(RANGE_TOKENS, row + tokens - first);
        memcpy(states, starts + range * sizes.state, bytes);
        for (size_t i = 0; i < count; i++) {
            struct token token = token_at(job->instruction, sizes, first + i, head);
            step_forth(sizes, &token, states + i * sizes.state, states + (i + 1) * sizes.state, lines);
        }
        for (size_t i = count; i-- > 0;) {
            struct token token = token_at(job->instruction, sizes, first + i, head);
            step_back(sizes, &token, states + i * sizes.state, slope, lines);
        }
        watchdog_advance(job->machine->watchdog);
    }
}

/* An item is a key head of a sequence, since its value heads all add to its gradients. */
static void pass_key_heads(void *context, size_t first, size_t end, size_t thread)
{
    const struct thread_job *job = context;
    struct sizes sizes = sizes_of(job->instruction->array);
    size_t group = sizes.heads / sizes.key_heads;
    for (size_t item = first; item < end; item++) {
        size_t row, tokens = run_at(job->machine->step, item / sizes.key_heads, &row)->count;
        for (size_t member = 0; member < group; member++)
            pass_head(job, row, tokens, item % sizes.key_heads * group + member,
                      own_scratch(job->machine, thread));
    }
}

void run_recurrent_back(const struct cpu_context *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    struct thread_job job = {machine, instruction};
    size_t rows = machine->step->rows, items = shape_items(&array->shape);
    if (array->operation == OP_CONV1D_BACKWARD) {
        pool_run(machine->pool, rows, ITEMS_WORTH_SHARING / items, convolve_rows, &job);
        return;
    }
    memset(instruction->out, 0, rows * items * sizeof(float));
    pool_run(machine->pool, machine->step->chunk_count * sizes_of(array).key_heads, 1, pass_key_heads, &job);
}
