/* Operations that make each line of their result, a run along its last axis, on its own. */
#include <math.h>

#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

struct needs rowwise_needs(const yoke_array *array)
{
    return (struct needs){.own = array->operation == OP_TOP_K ? input_width(array, 0) * sizeof(float) : 0};
}

/* Where a line of the result starts in an input that is broadcast to it. */
static size_t broadcast_start(const struct shape *result, const struct shape *input, size_t line)
{
    size_t start = 0, stride = shape_back(input, 1);
    for (size_t place = 2; place <= input->axes; place++) {
        size_t size = shape_back(result, place);
        if (shape_back(input, place) != 1) {
            start += line % size * stride;
            stride *= size;
        }
        line /= size;
    }
    return start;
}

static void combine_lines(const struct thread_job *job, size_t first, size_t end)
{
    const struct instruction *instruction = job->instruction;
    const yoke_array *array = instruction->array;
    const struct shape *a = &array->inputs[0]->shape, *b = &array->inputs[1]->shape;
    size_t width = shape_back(&array->shape, 1), together = shape_equal(a, b) ? end - first : 1;
    for (size_t line = first; line < end; line += together)
        job->machine->kernels->combine(
            array->operation, instruction->inputs[0] + broadcast_start(&array->shape, a, line),
            shape_back(a, 1) == width, instruction->inputs[1] + broadcast_start(&array->shape, b, line),
            shape_back(b, 1) == width, together * width, instruction->out + line * width);
}

/* Takes the earliest of the best scores out of the running, which NaN marks. */
static size_t take_best(float *scores, size_t count)
{
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (scores[i] > scores[best] || (isnan(scores[best]) && !isnan(scores[i])))
            best = i;
    scores[best] = NAN;
    return best;
}

static void choose(const struct top_k *choice, const float *given, size_t width, float *scores,
                   int32_t *places)
{
    size_t size = width / choice->groups;
    float merits[MOST_CHOICE_GROUPS];
    for (size_t group = 0; group < choice->groups; group++) {
        float best = -INFINITY, second = size > 1 ? -INFINITY : 0;
        for (size_t i = group * size; i < (group + 1) * size; i++) {
            float lesser = given[i] > best ? best : given[i];
            second = lesser > second ? lesser : second;
            best = given[i] > best ? given[i] : best;
            scores[i] = NAN;
        }
        merits[group] = best + second;
    }
    for (size_t i = 0; i < choice->kept_groups; i++) {
        size_t group = take_best(merits, choice->groups);
        memcpy(scores + group * size, given + group * size, size * sizeof *scores);
    }
    for (size_t i = 0; i < choice->count; i++)
        places[i] = (int32_t)take_best(scores, width);
}

static void sum_line(const yoke_array *array, const float *x, size_t line, size_t width, float *out)
{
    const struct shape *shape = &array->inputs[0]->shape;
    size_t terms = shape_back(shape, array->place), stride = 1;
    for (size_t place = 1; place < array->place; place++)
        stride *= shape_back(shape, place);
    x += line * width / stride * stride * terms + line * width % stride;
    if (array->place == 1 && terms > PARTS) {
        *out = dense_sum(x, terms);
        return;
    }
    memset(out, 0, width * sizeof *out);
    for (size_t term = 0; term < terms; term++)
        for (size_t i = 0; i < width; i++)
            out[i] += x[term * stride + i];
}

static void embed(const struct kernels *kernels, const struct matrix *matrix, size_t token, float *out)
{
    size_t columns = matrix->weight->columns;
    token -= matrix->weight->origin.row;
    if (token >= matrix->weight->rows) { /* another rank has it */
        memset(out, 0, columns * sizeof *out);
        return;
    }
    float values[BLOCK * PANEL];
    for (size_t column = 0; column < columns; column += BLOCK) {
        kernels->expand(&matrix->layout, matrix->data + token / PANEL * matrix->panel_bytes, column, values);
        for (size_t i = 0; i < smaller(BLOCK, columns - column); i++)
            out[column + i] = values[i * PANEL + token % PANEL] * matrix->factors[token];
    }
}

static void write_positions(const yoke_array *array, const struct step *step, size_t row, float *out)
{
    size_t position;
    chunk_of_row(step, row, &position);
    for (size_t pair = 0; pair < shape_items(&array->shape); pair++)
        out[pair] = (float)(step->multimodal && is_mrope(array)
                                ? step->multimodal[row].position_ids[mrope_axis(&array->mrope, pair)]
                                : position);
}

static void write_embedding(const struct step *step, size_t row, const float *own, size_t width, float *out)
{
    const float *given = input_embedding_of(step, row);
    memmove(out, given ? given : own, width * sizeof *out);
}
static void rotate_line(const struct thread_job *job, size_t line, size_t width)
{
    const struct instruction *instruction = job->instruction;
    const yoke_array *array = instruction->array;
    size_t pairs = input_width(array, 1), angles = line / array->shape.sizes[1] * pairs;
    float *out = instruction->out + line * width;
    if (instruction->out != instruction->inputs[0])
        memcpy(out, instruction->inputs[0] + line * width, width * sizeof *out);
    job->machine->kernels->rotate(out, instruction->inputs[1] + angles, instruction->inputs[2] + angles,
                                  pairs, array->adjacent);
}

static void cast_items(const yoke_array *array, const float *x, size_t count, float *out)
{
    for (size_t i = 0; i < count; i++) {
        if (array->type == ITEM_F32)
            out[i] = (float)((const int32_t *)x)[i];
        else
            ((int32_t *)out)[i] = (int32_t)fminf(fmaxf(x[i], 0), (float)(array->index_limit - 1));
    }
}

/* Lines start `pitch` apart, and their items are `step` apart. */
static void normalise_lines(const struct sinkhorn *settings, float *matrix, size_t pitch, size_t step)
{
    for (size_t line = 0; line < settings->size; line++, matrix += pitch) {
        float sum = 0;
        for (size_t i = 0; i < settings->size; i++)
            sum += matrix[i * step];
        float factor = 1 / (sum + settings->epsilon);
        for (size_t i = 0; i < settings->size; i++)
            matrix[i * step] *= factor;
    }
}

static void sinkhorn(const struct sinkhorn *settings, float *matrix)
{
    for (size_t iteration = 0; iteration < settings->iterations; iteration++) {
        if (iteration > 0)
            normalise_lines(settings, matrix, settings->size, 1);
        normalise_lines(settings, matrix, 1, settings->size);
    }
}

/* Returns how many lines it has made, of those up to `end`. */
static size_t make_line(const struct thread_job *job, size_t line, size_t end, size_t thread)
{
    const struct kernels *kernels = job->machine->kernels;
    const yoke_array *array = job->instruction->array;
    const float *const *inputs = job->instruction->inputs;
    const int32_t *indices = indices_of(job->instruction, 1);
    size_t width = shape_back(&array->shape, 1), given;
    float *out = job->instruction->out + line * width;
    switch (array->operation) {
    case ANY_UNARY:
        kernels->apply(array->operation, inputs[0] + line * width, (end - line) * width, out);
        return end - line;
    case ANY_BINARY:
        combine_lines(job, line, end);
        return end - line;
    case OP_ZEROS:
        memset(out, 0, width * sizeof *out);
        break;
    case OP_POSITIONS:
        write_positions(array, job->machine->step, line, out);
        break;
    case OP_INPUT_EMBEDS:
        write_embedding(job->machine->step, line, inputs[0] + line * width, width, out);
        break;
    case OP_TOKENS:
        *(int32_t *)out = job->machine->step->tokens[line];
        break;
    case OP_EMBED:
        embed(kernels, job->instruction->matrix, job->machine->step->tokens[line], out);
        break;
    case OP_CAST:
        cast_items(array, inputs[0] + line * width, width, out);
        break;
    case OP_SLICE:
        given = input_width(array, 0);
        memcpy(out, inputs[0] + line * given + array->first, width * sizeof *out);
        break;
    case OP_CONCAT:
        given = input_width(array, 0);
        memcpy(out, inputs[0] + line * given, given * sizeof *out);
        memcpy(out + given, inputs[1] + line * (width - given), (width - given) * sizeof *out);
        break;
    case OP_SUM:
        sum_line(array, inputs[0], line, width, out);
        break;
    case OP_SOFTMAX:
        kernels->softmax(inputs[0] + line * width, width, out);
        break;
    case OP_RMS_NORM:
        kernels->rms_norm(inputs[0] + line * width, inputs[1], array->epsilon, width, out);
        break;
    case OP_ROPE:
        rotate_line(job, line, width);
        break;
    case OP_TOP_K:
        given = input_width(array, 0);
        choose(&array->choice, inputs[0] + line * given, given, own_scratch(job->machine, thread),
               (int32_t *)out);
        break;
    case OP_GATHER:
        given = input_width(array, 0);
        for (size_t i = 0; i < width; i++)
            out[i] = inputs[0][line * given + (size_t)indices[line * width + i]];
        break;
    case OP_GATHER_ROWS:
        memcpy(out, inputs[0] + (size_t)indices[line] * width, width * sizeof *out);
        break;
    case OP_SINKHORN:
        sinkhorn(&array->sinkhorn, memcpy(out, inputs[0] + line * width, width * sizeof *out));
        break;
    case OP_SCATTER:
        given = input_width(array, 0);
        memset(out, 0, width * sizeof *out);
        for (size_t i = line * given; i < (line + 1) * given; i++)
            out[indices[i]] += inputs[0][i];
        break;
    case OP_FAILED: /* none of these is an instruction of a chain */
    case ANY_CONSTANT:
    case OP_RESHAPE:
    case ANY_NOT_ROWWISE:
        break;
    }
    return 1;
}

struct rowwise_chain {
    const struct cpu_context *machine;
    const struct instruction *first, *end, *matmul;
};

static void make_rows(void *context, size_t first, size_t end, size_t thread)
{
    const struct rowwise_chain *chain = context;
    for (size_t row = first; row < end; row++) {
        for (struct thread_job job = {chain->machine, chain->first}; job.instruction < chain->end;
             job.instruction++) {
            const struct shape *shape = &job.instruction->array->shape;
            size_t lines = shape_items(shape) / shape_back(shape, 1);
            for (size_t line = row * lines; line < (row + 1) * lines;)
                line += make_line(&job, line, (row + 1) * lines, thread);
        }
        if (chain->matmul)
            prepare_matmul(chain->machine, chain->matmul, row, row + 1);
    }
}

void run_rowwise(const struct cpu_context *machine, const struct instruction *instruction,
                 const struct instruction *matmul)
{
    struct rowwise_chain chain = {machine, instruction, instruction + 1 + instruction->fuseds, matmul};
    size_t rows = shape_varies(&instruction->array->shape) ? machine->step->rows : 1, items = 0;
    for (; instruction < chain.end; instruction++)
        items += shape_items(&instruction->array->shape);
    pool_run(machine->pool, rows, ITEMS_WORTH_SHARING / larger(items, 1), make_rows, &chain);
}
