/* Products of many tokens with one matrix, transposed, as gradients need them.
 *
 * The two sides change places. The tokens are turned once, to be the lanes of panels, and the matrix's
 * columns are then the lines, just as they expand. Against codes of 8 bits or less, both are rounded to BF16.
 */
#include <stdalign.h>

#include "device/cpu/dense.h"
#include "device/cpu/instruction.h"

enum { MOST_BATCHES = 4 };             /* of PANEL tokens, which share the work of expanding */
enum { LINE_FLOATS = 2 * PANEL - 16 }; /* room for a line in any form */

struct matmul_backward_job {
    const struct cpu_context *machine;
    const struct instruction *instruction;
    enum form form;
    struct weight_layout layout; /* of the turned tokens: [batches][panels][PANEL rows][PANEL tokens] */
    size_t lines, batches, together;
};

static struct matmul_backward_job work_of(const struct cpu_context *machine, const yoke_array *array,
                                          size_t rows)
{
    bool rounded = !machine->precise && array->weight->format.bits <= 8;
    struct format format = format_of_floats(rounded ? DTYPE_BF16 : DTYPE_F32);
    size_t lines = lines_of(array, rows);
    return (struct matmul_backward_job){machine,
                                        NULL,
                                        rounded ? FORM_ROUNDED : FORM_FLOATS,
                                        layout_of(&format),
                                        lines,
                                        divide_up(lines, PANEL),
                                        1};
}

struct needs matmul_back_needs(const struct cpu_context *machine, const yoke_array *array, size_t rows)
{
    struct matmul_backward_job work = work_of(machine, array, rows);
    return (struct needs){.shared =
                              work.batches * panel_bytes(&work.layout, round_up(array->weight->rows, PANEL))};
}

static uint8_t *turned_at(const struct matmul_backward_job *work, size_t batch, size_t panel)
{
    return work->machine->shared +
           (batch * work->instruction->matrix->panels + panel) * panel_bytes(&work->layout, PANEL);
}

/* An item is a batch's part for one of the matrix's panels, which takes that one's factors. */
static void turn_tokens(void *context, size_t first, size_t end, size_t thread)
{
    (void)thread;
    const struct matmul_backward_job *work = context;
    const struct kernels *kernels = work->machine->kernels;
    const struct matrix *matrix = work->instruction->matrix;
    size_t width = matrix->weight->rows;
    alignas(LINE) float lines[PANEL][LINE_FLOATS], scaled[PANEL];
    for (size_t item = first; item < end; item++) {
        size_t batch = item / matrix->panels, panel = item % matrix->panels, row = panel * PANEL;
        size_t rows = smaller(PANEL, width - row), tokens = smaller(PANEL, work->lines - batch * PANEL);
        bool rounded = work->form == FORM_ROUNDED;
        for (size_t i = 0; i < tokens; i++) {
            const float *line = work->instruction->inputs[0] + (batch * PANEL + i) * width + row;
            for (size_t j = PANEL; j < smaller(2 * (size_t)PANEL, width - row); j += LINE / sizeof *line)
                __builtin_prefetch(line + j); /* for the next item */
            kernels->combine(OP_MULTIPLY, line, true, matrix->factors + row, true, rows,
                             rounded ? scaled : lines[i]);
            in_form(kernels, work->form, scaled, rows, lines[i]);
        }
        memset(lines + tokens, 0, (PANEL - tokens) * sizeof *lines);
        dense_transpose(
            (struct strided_rows){lines[0] + (rounded ? round_up(rows, 2) : 0), LINE_FLOATS, PANEL},
            rounded ? divide_up(rows, 2) : rows, (float *)turned_at(work, batch, panel), PANEL);
    }
}

static void fetch_block(const struct weight_layout *layout, const uint8_t *panel, size_t column)
{
    const uint8_t *segment = panel + column / layout->span * layout->segment_bytes,
                  *block = segment + layout->head_bytes + column % layout->span / BLOCK * layout->block_bytes;
    for (size_t i = 0; i < layout->head_bytes; i += LINE)
        __builtin_prefetch(segment + i);
    for (size_t i = 0; i < layout->block_bytes; i += LINE)
        __builtin_prefetch(block + i);
}

static void multiply_block(const struct matmul_backward_job *work, size_t column, size_t first_batch,
                           size_t batches)
{
    const struct kernels *kernels = work->machine->kernels;
    const struct matrix *matrix = work->instruction->matrix;
    size_t width = matrix->weight->columns, columns = smaller(BLOCK, width - column);
    alignas(LINE) float values[BLOCK][PANEL], room[BLOCK][LINE_FLOATS], sums[MOST_BATCHES][BLOCK * PANEL];
    const void *lines[BLOCK];
    memset(sums, 0, batches * sizeof *sums);
    for (size_t panel = 0; panel < matrix->panels; panel++) {
        size_t rows = smaller(PANEL, matrix->weight->rows - panel * PANEL);
        const uint8_t *codes = matrix->data + panel * matrix->panel_bytes;
        kernels->expand(&matrix->layout, codes, column, values[0]);
        if (panel + 1 < matrix->panels)
            fetch_block(&matrix->layout, codes + matrix->panel_bytes, column);
        for (size_t i = 0; i < columns; i++)
            lines[i] = in_form(kernels, work->form, values[i], rows, room[i]);
        for (size_t i = 0; i < batches; i++) {
            const uint8_t *tokens = turned_at(work, first_batch + i, panel),
                          *next = turned_at(work, first_batch + (i + 1) % batches,
                                            smaller(panel + (i + 1) / batches, matrix->panels - 1));
            kernels->multiply[work->form](
                &(struct panel){&work->layout, tokens, rows, .ahead = next - tokens}, lines, columns,
                sums[i]);
        }
    }
    for (size_t i = 0, line = first_batch * PANEL; i < batches; i++, line += PANEL)
        dense_transpose((struct strided_rows){sums[i], PANEL, columns}, smaller(PANEL, work->lines - line),
                        work->instruction->out + line * width + column, width);
    watchdog_advance(work->machine->watchdog);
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
    pool_run(machine->pool, work.batches * instruction->matrix->panels, 2, turn_tokens, &work);
    pool_run(machine->pool, divide_up(work.batches, work.together) * blocks, 1, multiply_blocks, &work);
}
