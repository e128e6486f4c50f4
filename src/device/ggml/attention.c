/* Lowers attention. */
#include "device/ggml/lowering.h"

static tensor *scrambled(struct lowering *l, const struct cache_form *form, tensor *x)
{
    if (!form->scrambled)
        return x;
    tensor *y = ggml.mul_mat(l->context, l->constants->hadamard[form->scrambled == 64],
                             reshaped(l, x, form->scrambled, 0, 1, 1));
    return reshaped(l, y, (size_t)x->ne[0], (size_t)x->ne[1], 0, 1);
}

static tensor *heads_of(struct lowering *l, const struct cache_form *form, const yoke_array *input,
                        size_t width)
{
    return scrambled(l, form, padded(l, lower(l, input), width));
}

/* The table with the step's keys or values in it. */
static tensor *written(struct lowering *l, const struct bin *bin, size_t table)
{
    size_t rows = l->outline->rows;
    tensor *x = heads_of(l, &bin->form, bin->array->inputs[1 + table], bin->form.widths[table]);
    return ggml.set_rows(l->context, bin->tables[table], reshaped(l, x, 0, rows, 1, 1),
                         feed_of(l, FEED_LINES, reach_of(bin->array), rows, 1));
}

/* (width, lines, heads) */
static tensor *lines_of(struct lowering *l, tensor *table, size_t heads, size_t width, struct range lines)
{
    return ggml.view_4d(l->context, table, (int64_t)width, (int64_t)range_size(lines), (int64_t)heads, 1,
                        table->nb[1], table->nb[1] / heads, table->nb[2], lines.first * table->nb[1]);
}

tensor *lower_attention(struct lowering *l, const yoke_array *array)
{
    const struct bin *bin = cache_bin(l->cache, array);
    const struct cache_form *form = &bin->form;
    struct range lines = l->outline->lines[reach_of(array)];
    tensor *q = heads_of(l, form, array->inputs[0], form->widths[0]);
    tensor *keys = written(l, bin, 0), *values = bin->tables[1] ? written(l, bin, 1) : keys;
    tensor *y = ggml.flash_attn_ext(
        l->context, swapped(l, q, 1), lines_of(l, keys, form->heads, form->widths[0], lines),
        lines_of(l, values, form->heads, form->value_width, lines),
        feed_of(l, FEED_MASK, array->attention.window, range_size(lines), l->outline->rows),
        array->attention.scale, 0, 0);
    y->op_params[3] = GGML_PREC_F32;
    add_root(l, y);
    return narrowed(l, scrambled(l, form, y), 0, 0, array->attention.value_width);
}
