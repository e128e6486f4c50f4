/* Products of many tokens with one matrix, transposed, as gradients need them.
 *
 * The two sides change places. The tokens are turned once, to be the lanes of strips, and the matrix's
 * columns are then the lines, just as they expand. Against codes of 8 bits or less, both are rounded to BF16.
 */
#include <stdalign.h>

#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

enum { MOST_BATCHES = 4 };             /* of STRIP tokens, which share the work of expanding */
enum { LINE_FLOATS = 2 * STRIP - 16 }; /* room for a line in any form */

struct matmul_backward_job {
    const struct cpu_context *machine;
    const struct instruction *instruction;
    enum form form;
    struct weight_layout layout; /* of the turned tokens: [batches][strips][STRIP rows][STRIP tokens] */
    size_t lines, batches, together;
};

static struct matmul_backward_job work_of(const struct cpu_context *machine, const yoke_array *array, size_t rows)
{
    bool rounded = !machine->precise && array->weight->format.bits <= 8;
    struct format format = format_of_floats(rounded ? DTYPE_BF16 : DTYPE_F32);
    size_t lines = lines_of(array, rows);
    return (struct matmul_backward_job){machine,
                         NULL,
                         rounded ? FORM_ROUNDED : FORM_FLOATS,
                         layout_of(&format),
                         lines,
                         divide_up(lines, STRIP),
                         1};
}

struct needs matmul_back_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows)
{
    struct matmul_backward_job work = work_of(machine, array, rows);
    return (struct needs){.shared =
                              work.batches * strip_bytes(&work.layout, round_up(array->weight->rows, STRIP))};
}

static uint8_t *turned_at(const struct matmul_backward_job *work, size_t batch, size_t strip)
{
    return work->machine->shared +
           (batch * work->instruction->matrix->strips + strip) * strip_bytes(&work->layout, STRIP);
}

/* An item is a batch's part for one of the matrix's strips, which takes that one's factors. */
static void turn_tokens(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct matmul_backward_job *work = context;
    const struct kernels *kernels = work->machine->kernels;
    const struct matrix *matrix = work->instruction->matrix;
    size_t width = matrix->weight->rows;
    alignas(LINE) float lines[STRIP][LINE_FLOATS], scaled[STRIP];
    for (size_t item = first; item < end; item++) {
        size_t batch = item / matrix->strips, strip = item % matrix->strips, row = strip * STRIP;
        size_t rows = smaller(STRIP, width - row), tokens = smaller(STRIP, work->lines - batch * STRIP);
        bool rounded = work->form == FORM_ROUNDED;
        for (size_t i = 0; i < tokens; i++) {
            const float *line = work->instruction->inputs[0] + (batch * STRIP + i) * width + row;
            for (size_t j = STRIP; j < smaller(2 * (size_t)STRIP, width - row); j += LINE / sizeof *line)
                __builtin_prefetch(line + j); /* for the next item */
            kernels->combine(OP_MULTIPLY, line, true, matrix->factors + row, true, rows,
                             rounded ? scaled : lines[i]);
            in_form(kernels, work->form, scaled, rows, lines[i]);
        }
        memset(lines + tokens, 0, (STRIP - tokens) * sizeof *lines);
        dense_transpose((struct strided_rows){lines[0] + (rounded ? round_up(rows, 2) : 0), LINE_FLOATS, STRIP},
                        rounded ? divide_up(rows, 2) : rows, (float *)turned_at(work, batch, strip), STRIP);
    }
}

static void fetch_block(const struct weight_layout *layout, const uint8_t *strip, size_t column)
{
    const uint8_t *segment = strip + column / layout->span * layout->segment_bytes,
                  *block = segment + layout->head_bytes + column % layout->span / BLOCK * layout->block_bytes;
    for (size_t i = 0; i < layout->head_bytes; i += LINE)
        __builtin_prefetch(segment + i);
    for (size_t i = 0; i < layout->block_bytes; i += LINE)
        __builtin_prefetch(block + i);
}

static void multiply_block(const struct matmul_backward_job *work, size_t column, size_t first_batch, size_t batches)
{
    const struct kernels *kernels = work->machine->kernels;
    const struct matrix *matrix = work->instruction->matrix;
    size_t width = matrix->weight->columns, columns = smaller(BLOCK, width - column);
    alignas(LINE) float values[BLOCK][STRIP], room[BLOCK][LINE_FLOATS], sums[MOST_BATCHES][BLOCK * STRIP];
    const void *lines[BLOCK];
    memset(sums, 0, batches * sizeof *sums);
    for (size_t strip = 0; strip < matrix->strips; strip++) {
        size_t rows = smaller(STRIP, matrix->weight->rows - strip * STRIP);
        const uint8_t *codes = matrix->data + strip * matrix->strip_bytes;
        kernels->expand(&matrix->layout, codes, column, values[0]);
        if (strip + 1 < matrix->strips)
            fetch_block(&matrix->layout, codes + matrix->strip_bytes, column);
        for (size_t i = 0; i < columns; i++)
            lines[i] = in_form(kernels, work->form, values[i], rows, room[i]);
        for (size_t i = 0; i < batches; i++) {
            const uint8_t *tokens = turned_at(work, first_batch + i, strip),
                          *next = turned_at(work, first_batch + (i + 1) % batches,
                                            smaller(strip + (i + 1) / batches, matrix->strips - 1));
            kernels->multiply[work->form](
                &(struct strip){&work->layout, tokens, rows, .ahead = next - tokens}, lines, columns,
                sums[i]);
        }
    }
    for (size_t i = 0, line = first_batch * STRIP; i < batches; i++, line += STRIP)
        dense_transpose((struct strided_rows){sums[i], STRIP, columns}, smaller(STRIP, work->lines - line),
                        work->instruction->out + line * width + column, width);
    vigil_advance(work->machine->vigil);
}

static void multiply_blocks(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct matmul_backward_job *work = context;
    size_t blocks = divide_up(work->instruction->array->weight->columns, BLOCK);
    for (size_t item = first; item < end; item++) {
        size_t batch = item / blocks * work->together;
        multiply_block(work, item % blocks * BLOCK, batch, smaller(work->together, work->batches - batch));
    }
}

void run_matmul_back(const struct cpu_context *machine, const struct instruction *instruction)
{
    struct matmul_backward_job work = work_of(machine, instruction->array, machine->step->rows);
    size_t blocks = divide_up(instruction->array->weight->columns, BLOCK);
    work.instruction = instruction;
    if (blocks >= machine->threads)
        work.together = divide_up(work.batches, divide_up(work.batches, MOST_BATCHES));
    pool_run(machine->pool, work.batches * instruction->matrix->strips, 2, turn_tokens, &work);
    pool_run(machine->pool, divide_up(work.batches, work.together) * blocks, 1, multiply_blocks, &work);
}
