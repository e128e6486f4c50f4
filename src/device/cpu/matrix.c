#include "device/cpu/matrix.h"

#include <stdlib.h>

#include "weights/block_types.h"

#define SPECIALISED static inline __attribute__((always_inline))

size_t matrix_describe(struct matrix *matrix, const struct weight *weight)
{
    *matrix = (struct matrix){.weight = weight, .layout = layout_of(&weight->format)};
    matrix->panels = divide_up(weight->rows, PANEL);
    matrix->panel_bytes = panel_bytes(&matrix->layout, weight->columns);
    return weight_matrices(weight) * matrix->panels * (matrix->panel_bytes + PANEL * sizeof(float));
}

/* Writes `count` items of each row, `size` bytes each, as [count][PANEL]. */
SPECIALISED void transpose_sized(const uint8_t *from, size_t stride, size_t rows, size_t count, size_t size,
                                 uint8_t *to)
{
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < count; i++)
            memcpy(to + (i * PANEL + row) * size, from + row * stride + i * size, size);
}

static void transpose(const uint8_t *from, size_t stride, size_t rows, size_t count, size_t size, uint8_t *to)
{
    if (size == 1)
        transpose_sized(from, stride, rows, count, 1, to);
    else if (size == 2)
        transpose_sized(from, stride, rows, count, 2, to);
    else
        transpose_sized(from, stride, rows, count, 4, to);
}

SPECIALISED void pack_pairs(const uint8_t *from, size_t stride, size_t rows, size_t count, size_t size,
                            uint8_t *to)
{
    for (size_t row = 0; row < rows; row++, from += stride, to += 2 * size) {
        for (size_t i = 0; i < count; i += 2)
            memcpy(to + (i * PANEL + 1) * size, from + i * size, size);
        for (size_t i = 1; i < count; i += 2)
            memcpy(to + (i - 1) * PANEL * size, from + i * size, size);
    }
}

/* The four codes that start at bit `first`, one in each byte. */
SPECIALISED uint32_t spread_quad(const uint8_t *stream, size_t first, size_t bits)
{
    uint64_t window;
    memcpy(&window, stream + first / 8, sizeof window);
    window >>= first % 8;
    uint32_t pair = (1u << 2 * bits) - 1, singles = ((1u << bits) - 1) * 0x10001;
    uint32_t pairs = (window & pair) | (window >> 2 * bits & pair) << 16;
    return (pairs & singles) | (pairs >> bits & singles) << 8;
}

SPECIALISED void pack_planes(const uint8_t *from, size_t stride, size_t rows, size_t size, size_t bits,
                             uint8_t *to)
{
    for (size_t row = 0; row < rows; row++) {
        uint8_t stream[BLOCK + sizeof(uint64_t)] = {0};
        uint32_t words[8] = {0};
        if (size == BLOCK * bits / 8)
            memcpy(stream, from + row * stride, BLOCK * bits / 8);
        else
            memcpy(stream, from + row * stride, size);
#pragma GCC unroll 8
        for (size_t quad = 0; quad < QUADS; quad++) {
            uint32_t codes = spread_quad(stream, 4 * bits * quad, bits);
            for (size_t width = 8, done = 0; width > 0; done += bits & width, width /= 2)
                if (bits & width)
                    words[done + quad * width / 8] |= (codes >> done & ((1u << width) - 1) * 0x01010101)
                                                      << quad * width % 8;
        }
        for (size_t word = 0; word < bits; word++)
            memcpy(to + (word * PANEL + row) * sizeof *words, &words[word], sizeof *words);
    }
}

static void pack_block(const struct rows *rows, size_t column, uint8_t *to)
{
    size_t bits = rows->format.bits, stride = format_code_bytes(&rows->format, rows->columns);
    size_t count = smaller(BLOCK, rows->columns - column);
    const uint8_t *from = rows->codes + column * bits / 8;
    if (has_paired_codes(&rows->format) && bits == 8)
        pack_pairs(from, stride, rows->count, count, 1, to);
    else if (has_paired_codes(&rows->format))
        pack_pairs(from, stride, rows->count, count, 2, to);
    else if (has_float_codes(&rows->format))
        transpose(from, stride, rows->count, count, bits / 8, to);
    else if (bits == 4)
        pack_planes(from, stride, rows->count, divide_up(count * 4, 8), 4, to);
    else if (bits == 8)
        pack_planes(from, stride, rows->count, count, 8, to);
    else
        pack_planes(from, stride, rows->count, divide_up(count * bits, 8), bits, to);
}

static void pack_head(const struct weight_layout *layout, const struct rows *rows, size_t column, uint8_t *to)
{
    const struct format *format = &layout->format;
    size_t groups = format_groups(format, rows->columns), first = column / format->group;
    size_t count = smaller(layout->span / format->group, groups - first);
    size_t scale = dtype_size(format->scale), offset = format_offset_bytes(format, 1);
    transpose(rows->scales + first * scale, groups * scale, format->shared_scales ? 1 : rows->count, count,
              scale, to);
    if (offset)
        transpose(rows->offsets + first * offset, groups * offset, rows->count, count, offset,
                  to + layout->scale_bytes);
}

void pack_panel(const struct weight_layout *layout, const struct rows *rows, uint8_t *panel)
{
    const struct format *format = &layout->format;
    for (size_t column = 0; format->superblocks && column < rows->columns; column += layout->span)
        for (size_t row = 0, stride = format_code_bytes(format, rows->columns); row < rows->count;
             row += SUPERBLOCK_ROWS)
            superblocks_transpose(format->superblocks,
                                  rows->codes + row * stride + format_code_bytes(format, column), stride,
                                  smaller(SUPERBLOCK_ROWS, rows->count - row), SUPERBLOCK_ROWS,
                                  panel + column / layout->span * layout->segment_bytes +
                                      row * (layout->segment_bytes / PANEL));
    for (size_t column = 0; !format->superblocks && column < rows->columns; column += BLOCK) {
        uint8_t *segment = panel + column / layout->span * layout->segment_bytes;
        if (layout->head_bytes && column % layout->span == 0)
            pack_head(layout, rows, column, segment);
        pack_block(rows, column,
                   segment + layout->head_bytes + column % layout->span / BLOCK * layout->block_bytes);
    }
}

struct repack_job {
    struct matrix *matrix;
    struct watchdog *watchdog;
};

static bool take_batch(void *context, size_t index, size_t first_row, const struct rows *rows)
{
    const struct repack_job *filling = context;
    struct matrix *matrix = filling->matrix;
    size_t panel = index * matrix->panels + first_row / PANEL;
    pack_panel(&matrix->layout, rows, matrix->data + panel * matrix->panel_bytes);
    for (size_t row = 0; row < rows->count; row++)
        matrix->factors[panel * PANEL + row] =
            (rows->format.factored ? rows->factors[row] : 1) * layout_unit(&rows->format);
    return watchdog_advance(filling->watchdog);
}

static bool fill(struct matrix *matrices, size_t count, bool all, struct pool *pool,
                 struct watchdog *watchdog)
{
    struct weight_stream *streams = allocate(count, sizeof *streams);
    struct repack_job *fillings = allocate(count, sizeof *fillings);
    size_t chosen = 0;
    for (size_t i = 0; streams && fillings && i < count; i++) {
        fillings[i] = (struct repack_job){&matrices[i], watchdog};
        if (all || matrices[i].weight->parameter)
            streams[chosen++] = (struct weight_stream){matrices[i].weight, take_batch, &fillings[i]};
    }
    bool ok = streams && fillings && weights_stream(streams, chosen, pool);
    free(fillings);
    free(streams);
    return ok;
}

bool matrices_load(struct matrix *matrices, size_t count, uint8_t *memory, struct pool *pool,
                   struct watchdog *watchdog)
{
    for (struct matrix *matrix = matrices; matrix < matrices + count; matrix++) {
        size_t size = matrix_describe(matrix, matrix->weight);
        matrix->data = memory;
        matrix->factors =
            (float *)(memory + weight_matrices(matrix->weight) * matrix->panels * matrix->panel_bytes);
        memory += size;
    }
    return fill(matrices, count, true, pool, watchdog);
}

bool matrices_refresh(struct matrix *matrices, size_t count, struct pool *pool, struct watchdog *watchdog)
{
    return fill(matrices, count, false, pool, watchdog);
}
