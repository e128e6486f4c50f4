/* The operations that only arrays of fixed shape have. */
#include <math.h>
#include <stdalign.h>

#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

/* A thread takes a panel of a product's columns for so many rows, and goes so deep at once. */
enum { PRODUCT_ROWS = 128, PRODUCT_DEPTH = 128 };

static void swap(const struct instruction *instruction)
{
    const size_t *sizes = instruction->array->inputs[0]->shape.sizes;
    size_t rows = sizes[1], between = sizes[2], columns = sizes[3], inner = sizes[4];
    for (size_t item = 0; item < sizes[0] * between; item++) {
        size_t start = item / between * rows * between * columns;
        const float *from = instruction->inputs[0] + (start + item % between * columns) * inner;
        float *to = instruction->out + (start + item % between * rows) * inner;
        if (inner == 1)
            dense_transpose((struct strided_rows){from, between * columns, rows}, columns, to,
                            between * rows);
        for (size_t i = 0; inner > 1 && i < rows; i++)
            for (size_t j = 0; j < columns; j++)
                memcpy(to + (j * between * rows + i) * inner, from + (i * between * columns + j) * inner,
                       inner * sizeof *to);
    }
}

static void multiply_pieces(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct thread_job *job = context;
    const struct instruction *instruction = job->instruction;
    size_t rows = instruction->array->shape.sizes[1], depth = input_width(instruction->array, 0),
           width = input_width(instruction->array, 1);
    size_t panels = divide_up(width, PANEL), pieces = panels * divide_up(rows, PRODUCT_ROWS);
    alignas(LINE) float panel[PRODUCT_DEPTH * PANEL], sums[PRODUCT_ROWS * PANEL];
    for (size_t item = first; item < end; item++) {
        size_t matrix = item / pieces, row = item % pieces / panels * PRODUCT_ROWS,
               column = item % panels * PANEL;
        size_t count = smaller(PRODUCT_ROWS, rows - row);
        const float *a = instruction->inputs[0] + (matrix * rows + row) * depth,
                    *b = instruction->inputs[1] + matrix * depth * width + column;
        memset(sums, 0, count * PANEL * sizeof *sums);
        for (size_t done = 0, some; done < depth; done += some) {
            some = smaller(PRODUCT_DEPTH, depth - done);
            dense_pack((struct strided_rows){b + done * width, width, some}, width - column, panel);
            dense_multiply(job->machine->kernels, (struct strided_rows){a + done, depth, count}, panel, some,
                           sums);
        }
        for (size_t i = 0; i < count; i++)
            memcpy(instruction->out + (matrix * rows + row + i) * width + column, sums + i * PANEL,
                   smaller(PANEL, width - column) * sizeof *sums);
    }
}

static bool pick(const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    bool spreads = array->operation == OP_INDEX_ADD;
    const size_t *sizes = (spreads ? array : array->inputs[0])->shape.sizes;
    size_t count = input_width(array, 1), indices = shape_items(&array->inputs[1]->shape), inner = sizes[2];
    memset(instruction->out, 0, shape_items(&array->shape) * sizeof(float));
    for (size_t i = 0; i < sizes[0] * count; i++) {
        float index = instruction->inputs[1][i % indices];
        if (!(index >= 0 && index < (float)sizes[1] && index == floorf(index)))
            return failure("%g is no index along an axis of %zu", index, sizes[1]);
        size_t place = i / count * sizes[1] + (size_t)index;
        const float *from = instruction->inputs[0] + (spreads ? i : place) * inner;
        float *to = instruction->out + (spreads ? place : i) * inner;
        for (size_t j = 0; j < inner; j++)
            to[j] += from[j];
    }
    return true;
}

bool run_fixed(const struct cpu_context *machine, const struct instruction *instruction)
{
    const size_t *sizes = instruction->array->shape.sizes;
    if (instruction->array->operation == OP_TRANSPOSE)
        swap(instruction);
    else if (instruction->array->operation == OP_BMM)
        pool_run(machine->pool, sizes[0] * divide_up(sizes[1], PRODUCT_ROWS) * divide_up(sizes[2], PANEL), 1,
                 multiply_pieces, &(struct thread_job){machine, instruction});
    else
        return pick(instruction);
    return true;
}
