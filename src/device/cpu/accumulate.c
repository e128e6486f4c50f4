/* Adds to a weight's gradient: for each line, the product of its result's gradient with its input. The
 * narrower of the two is turned, and the wider taken in panels. */
#include <stdalign.h>

#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

/* So many lines go at once, each with so many neighbouring panels of the wider side. */
enum { DEPTH = 32, PANELS = 4, BAND = PANELS * PANEL };
enum { AHEAD = 4 }; /* lines, since they lie too far apart for the processor to foresee */

/* The gradient's or the input's lines, of which one may serve several. */
struct outer_operand {
    const float *lines;
    size_t width, repeats;
    size_t stride; /* of its items in the weight's gradient */
};

struct accumulate_job {
    const struct cpu_context *machine;
    const struct instruction *instruction;
    struct outer_operand wide, narrow;
    size_t lines;
};

struct needs accumulate_needs(const yoke_array *array, size_t rows)
{
    return (struct needs){.own = lines_of(array->inputs[0], rows) * sizeof(uint32_t)};
}

static const float *line_at(const struct outer_operand *side, uint32_t line)
{
    return side->lines + line / (uint32_t)side->repeats * side->width;
}

/* Adds to at most PANEL by BAND items of a gradient. */
static void add_block(const struct accumulate_job *work, const uint32_t *order, size_t count, size_t wide,
                      size_t narrow, float *gradient)
{
    alignas(LINE) float panels[PANELS][DEPTH * PANEL], turned[PANEL * DEPTH], sums[PANELS][PANEL * PANEL];
    size_t across = smaller(BAND, work->wide.width - wide),
           down = smaller(PANEL, work->narrow.width - narrow);
    for (size_t panel = 0; panel < PANELS; panel++)
        memset(sums[panel], 0, down * PANEL * sizeof(float));
    for (size_t first = 0, depth; first < count; first += depth) {
        depth = smaller(DEPTH, count - first);
        for (size_t i = 0; i < depth; i++) {
            const float *line = line_at(&work->wide, order[first + i]) + wide,
                        *later = line_at(&work->wide, order[smaller(first + i + AHEAD, count - 1)]) + wide;
            for (size_t column = 0; column < across; column += LINE / sizeof *later)
                __builtin_prefetch(later + column);
            for (size_t column = 0; column < across; column += PANEL)
                dense_pack((struct strided_rows){line + column, 0, 1}, across - column,
                           panels[column / PANEL] + i * PANEL);
            line = line_at(&work->narrow, order[first + i]) + narrow;
            for (size_t j = 0; j < down; j++)
                turned[j * DEPTH + i] = line[j];
        }
        for (size_t panel = 0; panel * PANEL < across; panel++)
            dense_multiply(work->machine->kernels, (struct strided_rows){turned, DEPTH, down}, panels[panel],
                           depth, sums[panel]);
    }
    for (size_t i = 0; i < down; i++)
        for (size_t j = 0; j < across; j++)
            gradient[(narrow + i) * work->narrow.stride + (wide + j) * work->wide.stride] +=
                sums[j / PANEL][i * PANEL + j % PANEL];
}

/* An item is a band of a matrix. */
static void add_bands(void *context, size_t first, size_t end, size_t thread)
{
    const struct accumulate_job *work = context;
    const struct weight *weight = work->instruction->array->weight;
    const int32_t *places = indices_of(work->instruction, 2);
    uint32_t *order = own_scratch(work->machine, thread);
    size_t bands = divide_up(work->wide.width, BAND), count = 0;
    for (size_t item = first; item < end; item++) {
        size_t matrix = item / bands;
        if (item == first || item % bands == 0) {
            count = 0;
            for (size_t line = 0; line < work->lines; line++)
                if ((places ? (size_t)places[line] : line % weight_matrices(weight)) == matrix)
                    order[count++] = (uint32_t)line;
        }
        for (size_t narrow = 0; count && narrow < work->narrow.width; narrow += PANEL)
            add_block(work, order, count, item % bands * BAND, narrow,
                      weight->parameter->gradient + parameter_offset(weight, matrix, 0));
    }
}

void run_accumulate(const struct cpu_context *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    const struct weight *weight = array->weight;
    if (!weight) {
        float *sum = array->vector->parameter->gradient;
        size_t width = input_width(array, 0);
        for (size_t row = 0; row < machine->step->rows; row++)
            machine->kernels->combine(OP_ADD, sum, true, instruction->inputs[0] + row * width, true, width,
                                      sum);
        return;
    }
    struct outer_operand result = {instruction->inputs[0], weight->rows, 1, weight->columns},
                         input = {instruction->inputs[1], weight->columns,
                                  lines_of(array->inputs[0], 1) / lines_of(array->inputs[1], 1), 1};
    bool tall = weight->rows > weight->columns;
    struct accumulate_job work = {machine, instruction, tall ? result : input, tall ? input : result,
                                  lines_of(array->inputs[0], machine->step->rows)};
    pool_run(machine->pool, weight_matrices(weight) * divide_up(work.wide.width, BAND), 1, add_bands, &work);
}
