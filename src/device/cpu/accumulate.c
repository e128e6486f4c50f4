/* Adds to a weight's gradient: for each line, the product of its result's gradient with its input. The
 * narrower of the two is turned, and the wider taken in strips. */
#include <stdalign.h>

#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

enum { DEPTH = 128 }; /* lines at once */

/* The gradient's or the input's lines, of which one may serve several. */
struct side {
    const float *lines;
    size_t width, repeats;
    size_t stride; /* of its items in the weight's gradient */
};

struct work {
    const struct machine *machine;
    const struct instruction *instruction;
    struct side wide, narrow;
    size_t lines;
};

static size_t lines_in_row(const yoke_array *array, size_t input)
{
    return shape_items(&array->inputs[input]->shape) / input_width(array, input);
}

struct needs accumulate_needs(const yoke_array *array, size_t rows)
{
    return (struct needs){.own = rows * lines_in_row(array, 0) * sizeof(uint32_t)};
}

static struct lines line_at(const struct side *side, uint32_t line, size_t first)
{
    return (struct lines){side->lines + line / (uint32_t)side->repeats * side->width + first, 0, 1};
}

/* Adds to at most STRIP by STRIP items of a gradient. */
static void add_block(const struct work *work, const uint32_t *order, size_t count, size_t wide,
                      size_t narrow, float *gradient)
{
    alignas(LINE) float strip[DEPTH * STRIP], turned[STRIP * DEPTH], sums[STRIP * STRIP];
    size_t across = smaller(STRIP, work->wide.width - wide),
           down = smaller(STRIP, work->narrow.width - narrow);
    memset(sums, 0, down * STRIP * sizeof *sums);
    for (size_t first = 0, depth; first < count; first += depth) {
        depth = smaller(DEPTH, count - first);
        for (size_t i = 0; i < depth; i++) {
            dense_pack(line_at(&work->wide, order[first + i], wide), across, strip + i * STRIP);
            dense_transpose(line_at(&work->narrow, order[first + i], narrow), down, 1, turned + i, DEPTH);
        }
        dense_multiply(work->machine->kernels, (struct lines){turned, DEPTH, down}, strip, depth, sums);
    }
    for (size_t i = 0; i < down; i++)
        for (size_t j = 0; j < across; j++)
            gradient[(narrow + i) * work->narrow.stride + (wide + j) * work->wide.stride] +=
                sums[i * STRIP + j];
}

/* An item is a strip of a matrix. */
static void add_strips(void *context, size_t first, size_t end, size_t thread)
{
    const struct work *work = context;
    const struct weight *weight = work->instruction->array->weight;
    const float *places = work->instruction->inputs[2];
    uint32_t *order = own_scratch(work->machine, thread);
    size_t strips = divide_up(work->wide.width, STRIP), count = 0;
    for (size_t item = first; item < end; item++) {
        size_t matrix = item / strips;
        if (item == first || item % strips == 0) {
            count = 0;
            for (size_t line = 0; line < work->lines; line++)
                if ((places ? (size_t)places[line] : line % weight_matrices(weight)) == matrix)
                    order[count++] = (uint32_t)line;
        }
        for (size_t narrow = 0; count && narrow < work->narrow.width; narrow += STRIP)
            add_block(work, order, count, item % strips * STRIP, narrow,
                      weight->parameter->gradient + parameter_offset(weight, matrix, 0));
    }
}

void run_accumulate(const struct machine *machine, const struct instruction *instruction)
{
    const yoke_array *array = instruction->array;
    const struct weight *weight = array->weight;
    struct side result = {instruction->inputs[0], weight->rows, 1, weight->columns},
                input = {instruction->inputs[1], weight->columns,
                         lines_in_row(array, 0) / lines_in_row(array, 1), 1};
    bool tall = weight->rows > weight->columns;
    struct work work = {machine, instruction, tall ? result : input, tall ? input : result,
                        machine->step->rows * lines_in_row(array, 0)};
    pool_run(machine->pool, weight_matrices(weight) * divide_up(work.wide.width, STRIP), 1, add_strips,
             &work);
}
