/* Products with one matrix, with one for each head, or with chosen experts. They are the same work: lines are
 * sorted by matrix and cut into batches, and threads share the matmuls of batches with panels. */
#include <stdalign.h>

#include "device/cpu/instruction.h"

enum { BLOCK_BATCHES = 8 };

/* The lines that a kernel takes at once. */
struct row_batch {
    uint32_t matrix, first, count; /* places in the sorted order */
};

/* The machine's shared scratch holds the prepared input, and then the three lists. */
struct matmul_job {
    const struct cpu_context *machine;
    const struct instruction *instructions; /* the fused operations */
    size_t panels;                          /* of all of them */
    size_t width, repeats;                  /* of the input's lines */
    const uint8_t *input;                   /* in its form */
    size_t line_bytes;
    uint32_t *order, *ends; /* the result's lines, and where each matrix's end among them */
    struct row_batch *batches;
    size_t batch_count;
};

enum form matmul_form(const struct cpu_context *machine, const yoke_array *array)
{
    const struct weight *weight = array->weight;
    return machine->precise || array->transposed || weight->sensitive ? FORM_FLOATS
                                                                      : form_for(&weight->format);
}

static size_t prepared_bytes(enum form form, const yoke_array *array, size_t rows)
{
    return lines_of(array->inputs[0], rows) * form_bytes(form, input_width(array, 0));
}

struct needs matmul_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows)
{
    if (array->transposed && !array->weight->stack)
        return matmul_back_needs(machine, array, rows);
    size_t lines = lines_of(array, rows), matrices = weight_matrices(array->weight);
    return (struct needs){
        .shared = prepared_bytes(matmul_form(machine, array), array, rows) +
                  (lines + matrices) * sizeof(uint32_t) +
                  (matrices + lines / MOST_KERNEL_TOKENS) * sizeof(struct row_batch),
        .own = array->transposed
                   ? MOST_KERNEL_TOKENS * round_up(array->weight->columns, PANEL) * sizeof(float)
                   : 0,
    };
}

bool matmuls_are_fuseds(const struct instruction *first, const struct instruction *next)
{
    const yoke_array *a = first->array, *b = next->array;
    return a->operation == OP_MATMUL && b->operation == OP_MATMUL && a->inputs[0] == b->inputs[0] &&
           a->inputs[1] == b->inputs[1] && a->weight->stack == b->weight->stack &&
           first->form == next->form && a->weight->origin.matrix == b->weight->origin.matrix &&
           !a->transposed && !b->transposed;
}

void prepare_matmul(const struct cpu_context *machine, const struct instruction *instruction, size_t first,
                    size_t end)
{
    size_t lines = lines_of(instruction->array->inputs[0], 1), width = input_width(instruction->array, 0);
    for (size_t line = first * lines; line < end * lines; line++)
        in_form(machine->kernels, instruction->form, instruction->inputs[0] + line * width, width,
                machine->shared + line * form_bytes(instruction->form, width));
}

static void prepare_rows(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct matmul_job *product = context;
    prepare_matmul(product->machine, product->instructions, first, end);
}

/* It is beyond the stack for an expert that another rank has. */
static size_t matrix_of(const struct instruction *instruction, size_t line)
{
    const struct weight *weight = instruction->array->weight;
    return instruction->inputs[1] ? (size_t)indices_of(instruction, 1)[line] - weight->origin.matrix
                                  : line % weight_matrices(weight);
}

static void clear_line(const struct matmul_job *product, size_t line)
{
    for (size_t i = 0; i <= product->instructions->fuseds; i++) {
        size_t rows = product->instructions[i].array->weight->rows;
        memset(product->instructions[i].out + line * rows, 0, rows * sizeof(float));
    }
}

static void make_batches(struct matmul_job *product, size_t lines)
{
    size_t matrices = weight_matrices(product->instructions->array->weight);
    uint32_t *ends = memset(product->ends, 0, matrices * sizeof *ends);
    for (size_t line = 0; line < lines; line++) {
        size_t matrix = matrix_of(product->instructions, line);
        if (matrix < matrices)
            ends[matrix]++;
        else
            clear_line(product, line);
    }
    for (size_t matrix = 0, first = 0; matrix < matrices; matrix++) {
        size_t end = first + ends[matrix];
        for (ends[matrix] = first; first < end; first += product->batches[product->batch_count++].count)
            product->batches[product->batch_count] =
                (struct row_batch){matrix, first, smaller(MOST_KERNEL_TOKENS, end - first)};
    }
    for (size_t line = 0; line < lines; line++) {
        size_t matrix = matrix_of(product->instructions, line);
        if (matrix < matrices)
            product->order[ends[matrix]++] = line;
    }
}

static const void *input_line(const struct matmul_job *product, size_t place)
{
    return product->input + product->order[place] / (uint32_t)product->repeats * product->line_bytes;
}

static struct panel panel_of(const struct matrix *matrix, size_t index)
{
    return (struct panel){&matrix->layout, matrix->data + index * matrix->panel_bytes,
                          matrix->weight->columns, .ahead = USUALLY_AHEAD};
}

/* `panel` counts through all the fused operations. */
static void multiply_panel(const struct matmul_job *product, const struct row_batch *batch, size_t panel)
{
    const struct kernels *kernels = product->machine->kernels;
    const struct instruction *instruction = product->instructions;
    for (; panel >= instruction->matrix->panels; instruction++)
        panel -= instruction->matrix->panels;
    const struct matrix *matrix = instruction->matrix;
    size_t rows = matrix->weight->rows, index = batch->matrix * matrix->panels + panel;
    const float *factors = matrix->factors + index * PANEL;
    alignas(LINE) float sums[MOST_KERNEL_TOKENS * PANEL];
    const void *x[MOST_KERNEL_TOKENS];
    float *out[MOST_KERNEL_TOKENS];
    for (size_t row = 0; row < PANEL; row += LINE / sizeof *factors)
        __builtin_prefetch(factors + row);
    for (size_t i = 0; i < batch->count; i++) {
        x[i] = input_line(product, batch->first + i);
        out[i] = instruction->out + product->order[batch->first + i] * rows + panel * PANEL;
    }
    memset(sums, 0, batch->count * PANEL * sizeof *sums);
    struct panel codes = panel_of(matrix, index);
    kernels->multiply[instruction->form](&codes, x, batch->count, sums);
    kernels->finish(sums, factors, smaller(PANEL, rows - panel * PANEL), batch->count, out);
    if (panel % 16 == 0 && batch->count == MOST_KERNEL_TOKENS) /* as in attention */
        watchdog_advance(product->machine->watchdog);
}

/* Either way, a thread's items are one range of memory. A long input passes the panels in blocks of batches,
 * so that it comes from the processor's caches. */
static void multiply_panels(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct matmul_job *product = context;
    size_t block = product->instructions->array->weight->stack ? 1 : BLOCK_BATCHES;
    for (size_t item = first; item < end; item++) {
        size_t start = item / (block * product->panels) * block, place = item - start * product->panels;
        size_t count = smaller(block, product->batch_count - start);
        multiply_panel(product, &product->batches[start + place % count], place / count);
    }
}

static void multiply_batch_transposed(const struct matmul_job *product, const struct row_batch *batch,
                                      float *sums)
{
    const struct kernels *kernels = product->machine->kernels;
    const struct matrix *matrix = product->instructions->matrix;
    size_t columns = matrix->weight->columns, count = batch->count;
    float scaled[MOST_KERNEL_TOKENS][PANEL];
    const void *x[MOST_KERNEL_TOKENS];
    memset(sums, 0, count * round_up(columns, PANEL) * sizeof *sums);
    for (size_t row = 0; row < product->width; row += PANEL) {
        size_t index = batch->matrix * matrix->panels + row / PANEL;
        for (size_t i = 0; i < count; i++) {
            x[i] = memset(scaled[i], 0, sizeof scaled[i]);
            kernels->combine(OP_MULTIPLY, (const float *)input_line(product, batch->first + i) + row, true,
                             matrix->factors + index * PANEL, true, smaller(PANEL, product->width - row),
                             scaled[i]);
        }
        struct panel codes = panel_of(matrix, index);
        kernels->multiply_transposed(&codes, x, count, sums);
    }
    for (size_t column = 0; column < columns; column += PANEL)
        for (size_t i = 0; i < count; i++)
            memcpy(product->instructions->out + product->order[batch->first + i] * columns + column,
                   sums + column * count + i * PANEL, smaller(PANEL, columns - column) * sizeof *sums);
}

static void multiply_batches_transposed(void *context, size_t first, size_t end, size_t thread)
{
    const struct matmul_job *product = context;
    for (size_t i = first; i < end; i++)
        multiply_batch_transposed(product, &product->batches[i], own_scratch(product->machine, thread));
}

/* Fused operations' matrices lie one after another. Which experts a later matmul will read is not known yet.
 */
static void foresee(const struct cpu_context *machine, const struct instruction *later)
{
    size_t size = 0;
    for (size_t i = 0; later && !later->inputs[1] && i <= later->fuseds; i++)
        size +=
            weight_matrices(later[i].matrix->weight) * later[i].matrix->panels * later[i].matrix->panel_bytes;
    pool_foresee(machine->pool, size ? later->matrix->data : NULL, size);
}

void run_matmul(const struct cpu_context *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    if (array->transposed && !array->weight->stack) {
        run_matmul_back(machine, instruction);
        return;
    }
    size_t rows = machine->step->rows, lines = lines_of(array, rows), width = input_width(array, 0);
    bool floats = instruction->form == FORM_FLOATS;
    struct matmul_job product = {
        .machine = machine,
        .instructions = instruction,
        .width = width,
        .repeats = lines_of(array, 1) / lines_of(array->inputs[0], 1),
        .input = floats ? (const uint8_t *)instruction->inputs[0] : machine->shared,
        .line_bytes = floats ? width * sizeof(float) : form_bytes(instruction->form, width),
        .order = (uint32_t *)(machine->shared + prepared_bytes(instruction->form, array, rows)),
    };
    product.ends = product.order + lines;
    product.batches = (struct row_batch *)(product.ends + weight_matrices(array->weight));
    if (!floats && !instruction->prepared)
        pool_run(machine->pool, rows, ITEMS_WORTH_SHARING / shape_items(&array->inputs[0]->shape),
                 prepare_rows, &product);
    make_batches(&product, lines);
    foresee(machine, instruction->later);
    for (size_t i = 0; i <= instruction->fuseds; i++)
        product.panels += instruction[i].matrix->panels;
    if (array->transposed)
        pool_run(machine->pool, product.batch_count, 1, multiply_batches_transposed, &product);
    else
        pool_run(machine->pool, product.batch_count * product.panels, 1, multiply_panels, &product);
}
