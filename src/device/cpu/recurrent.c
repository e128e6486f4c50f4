/* The operations that carry a state of fixed size from token to token. */
#include <float.h>

#include "device/cpu/instruction.h"

enum { CHANNELS_WORTH_SHARING = 1024 };

static size_t state_floats(const yoke_array *array)
{
    if (array->operation == OP_CAUSAL_CONV1D) /* [channels][taps]: the latest inputs, oldest first */
        return shape_items(&array->inputs[1]->shape);
    if (array->operation == OP_TOKEN_POOL) /* [channels][halves] of struct running_mean */
        return array->shape.sizes[1] * pool_state_floats(array);
    /* [value heads][panels of the value width][key width][PANEL] */
    return array->shape.sizes[1] * round_up(input_width(array, 2), PANEL) * input_width(array, 0);
}

struct needs recurrent_needs(const yoke_array *array)
{
    return (struct needs){.cache = round_up(state_floats(array) * sizeof(float), LINE)};
}

static float *slot_at(const struct instruction *instruction, size_t slot)
{
    return (float *)(instruction->cache + slot * instruction->cache_stride);
}

void move_recurrent_cache(const struct instruction *instruction, const struct seq_chunk *chunk,
                          uint8_t *records, bool inwards)
{
    const yoke_array *array = instruction->array;
    float *state = slot_at(instruction, chunk->slot);
    if (array->operation != OP_DELTA_RULE) {
        move_bytes(state, records, state_floats(array) * sizeof *state, inwards);
        return;
    }
    size_t key_dim = input_width(array, 0), width = input_width(array, 2);
    for (size_t head = 0; head < array->shape.sizes[1]; head++)
        for (size_t column = 0; column < width; column += PANEL)
            for (size_t i = 0; i < key_dim; i++, state += PANEL)
                move_bytes(state, records + ((head * key_dim + i) * width + column) * sizeof *state,
                           smaller(PANEL, width - column) * sizeof *state, inwards);
}

/* Some floats of a chunk's state, from `first` on. */
static float *state_of(const struct instruction *instruction, const struct seq_chunk *chunk, size_t first,
                       size_t count)
{
    float *state = slot_at(instruction, chunk->slot) + first;
    if (chunk->restored)
        return memcpy(state, slot_at(instruction, chunk->restored) + first, count * sizeof *state);
    return chunk->position == 0 ? memset(state, 0, count * sizeof *state) : state;
}

static void take_snapshot(const struct instruction *instruction, const struct seq_chunk *chunk, size_t token,
                          size_t first, size_t count)
{
    size_t slot = snapshot_after(chunk, chunk->position + token);
    if (slot)
        memcpy(slot_at(instruction, slot) + first, slot_at(instruction, chunk->slot) + first,
               count * sizeof(float));
}

static void convolve_channels(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    const struct step *step = job->machine->step;
    size_t channels = input_width(instruction->array, 0), taps = input_width(instruction->array, 1), row = 0;
    for (const struct seq_chunk *chunk = step->chunks; chunk < step->chunks + step->chunk_count; chunk++) {
        float *state = state_of(instruction, chunk, first * taps, (end - first) * taps);
        for (size_t token = 0; token < chunk->count; token++, row++) {
            job->machine->kernels->convolve(state, instruction->inputs[1] + first * taps, taps,
                                            instruction->inputs[0] + row * channels + first, end - first,
                                            instruction->out + row * channels + first);
            take_snapshot(instruction, chunk, token, first * taps, (end - first) * taps);
        }
    }
}

/* A mean that is weighted by a softmax, over the tokens so far. */
struct running_mean {
    float largest, total, sum;
};

/* Adds a token's inputs, from item `first` on, to `count` means that are `step` apart. */
static void add_to_means(const struct thread_job *job, size_t row, size_t position, size_t first,
                         size_t count, struct running_mean *means, size_t step)
{
    const float *const *inputs = job->instruction->inputs;
    size_t width = input_width(job->instruction->array, 0),
           place = position % job->instruction->array->token_pool.stride;
    float factors[PANEL][2] = {0};
    for (size_t i = 0; i < count; i++) {
        struct running_mean *mean = &means[i * step];
        float logit = (inputs[1] ? inputs[1][row * width + first + i] : 0) +
                      (inputs[2] ? inputs[2][place * width + first + i] : 0);
        float largest = logit > mean->largest ? logit : mean->largest;
        factors[i][0] = mean->largest - largest;
        factors[i][1] = logit - largest;
        mean->largest = largest;
    }
    job->machine->kernels->apply(OP_EXP, (float *)factors, 2 * count, (float *)factors);
    for (size_t i = 0; i < count; i++) {
        struct running_mean *mean = &means[i * step];
        mean->total = mean->total * factors[i][0] + factors[i][1];
        mean->sum = mean->sum * factors[i][0] + inputs[0][row * width + first + i] * factors[i][1];
    }
}

/* The last half's mean is the result. With overlap, it starts from the first half's mean of the group before.
 */
static void pool_token(const struct thread_job *job, size_t row, size_t position, size_t first, size_t count,
                       struct running_mean *means)
{
    static const struct running_mean EMPTY = {.largest = -FLT_MAX};
    const yoke_array *array = job->instruction->array;
    size_t channels = array->shape.sizes[1], halves = 1 + array->token_pool.overlaps;
    for (size_t i = 0; position % array->token_pool.stride == 0 && i < count; i++) {
        means[(i + 1) * halves - 1] = position ? means[i * halves] : EMPTY;
        means[i * halves] = EMPTY;
    }
    for (size_t half = 0; half < halves; half++)
        add_to_means(job, row, position, half * channels + first, count, means + half, halves);
    for (size_t i = 0; i < count; i++) {
        const struct running_mean *mean = &means[(i + 1) * halves - 1];
        job->instruction->out[row * channels + first + i] = mean->sum / mean->total;
    }
}

/* An item is PANEL channels. */
static void pool_channels(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    const struct step *step = job->machine->step;
    size_t floats = pool_state_floats(instruction->array);
    for (size_t channel = first * PANEL; channel < end * PANEL; channel += PANEL) {
        size_t count = smaller(PANEL, instruction->array->shape.sizes[1] - channel), row = 0;
        for (const struct seq_chunk *chunk = step->chunks; chunk < step->chunks + step->chunk_count;
             chunk++) {
            float *state = state_of(instruction, chunk, channel * floats, count * floats);
            for (size_t token = 0; token < chunk->count; token++, row++) {
                pool_token(job, row, chunk->position + token, channel, count, (struct running_mean *)state);
                take_snapshot(instruction, chunk, token, channel * floats, count * floats);
            }
        }
    }
}

/* An item is one panel of one value head. */
static void update_panels(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    const yoke_array *array = instruction->array;
    const struct step *step = job->machine->step;
    const float *const *inputs = instruction->inputs;
    size_t heads = array->shape.sizes[1], key_heads = array->inputs[0]->shape.sizes[1];
    size_t key_dim = input_width(array, 0), width = input_width(array, 2), panels = divide_up(width, PANEL);
    bool by_row = array->inputs[3]->shape.axes > 2;
    for (size_t item = first; item < end; item++) {
        size_t head = item / panels, column = item % panels * PANEL, row = 0;
        size_t bytes = smaller(PANEL, width - column) * sizeof(float);
        for (const struct seq_chunk *chunk = step->chunks; chunk < step->chunks + step->chunk_count;
             chunk++) {
            float *state = state_of(instruction, chunk, item * key_dim * PANEL, key_dim * PANEL);
            for (size_t token = 0; token < chunk->count; token++, row++) {
                size_t line = row * heads + head, key = line / (heads / key_heads) * key_dim;
                float values[PANEL] = {0};
                memcpy(values, inputs[2] + line * width + column, bytes);
                job->machine->kernels->delta_rule(state, key_dim, inputs[0] + key, inputs[1] + key,
                                                  inputs[3] + line * (by_row ? key_dim : 1), by_row,
                                                  inputs[4][line], values);
                memcpy(instruction->out + line * width + column, values, bytes);
                take_snapshot(instruction, chunk, token, item * key_dim * PANEL, key_dim * PANEL);
            }
        }
    }
}

void run_recurrent(const struct cpu_context *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    struct thread_job job = {machine, instruction};
    if (array->operation == OP_CAUSAL_CONV1D)
        pool_run(machine->pool, input_width(array, 0), CHANNELS_WORTH_SHARING, convolve_channels, &job);
    else if (array->operation == OP_TOKEN_POOL)
        pool_run(machine->pool, divide_up(array->shape.sizes[1], PANEL),
                 divide_up(ITEMS_WORTH_SHARING / PANEL, machine->step->rows), pool_channels, &job);
    else
        pool_run(machine->pool, array->shape.sizes[1] * divide_up(input_width(array, 2), PANEL), 1,
                 update_panels, &job);
}

void run_token_shift(const struct cpu_context *machine, const struct instruction *instruction)
{
    size_t width = input_width(instruction->array, 0), first = 0;
    for (size_t i = 0; i < machine->step->chunk_count; i++) {
        size_t items = machine->step->chunks[i].count * width;
        memset(instruction->out + first, 0, width * sizeof(float));
        memcpy(instruction->out + first + width, instruction->inputs[0] + first,
               (items - width) * sizeof(float));
        first += items;
    }
}
