/* Lowers attention. */
#include "device/ggml/lowering.h"

static tensor *rotated(struct graph_lowering *l, const struct cache_form *form, tensor *x)
{
    if (!form->rotated)
        return x;
    tensor *y = ggml.mul_mat(l->context, l->constants->hadamard[form->rotated == 64],
                             reshaped(l, x, form->rotated, 0, 1, 1));
    return reshaped(l, y, (size_t)x->ne[0], (size_t)x->ne[1], 0, 1);
}

static tensor *heads_of(struct graph_lowering *l, const struct cache_form *form, const yoke_array *input,
                        size_t width)
{
    return rotated(l, form, padded(l, lower(l, input), width));
}

/* The table with the step's keys or values in it. */
static tensor *written(struct graph_lowering *l, const struct layer_cache *bin, size_t table)
{
    size_t rows = l->graph_key->rows;
    tensor *x = heads_of(l, &bin->form, bin->array->inputs[table], bin->form.widths[table]);
    return ggml.set_rows(l->context, bin->tables[table], reshaped(l, x, 0, rows, 1, 1),
                         graph_input_of(l, GRAPH_INPUT_LINES, cache_group_of(bin->array), rows, 1));
}

/* The table of keys stands for the cache. That of values is kept beside it. */
tensor *lower_kv_write(struct graph_lowering *l, const yoke_array *array)
{
    const struct layer_cache *bin = cache_bin(l->cache, array);
    tensor *keys = written(l, bin, 0);
    l->values[array->index] = bin->tables[1] ? written(l, bin, 1) : keys;
    return keys;
}

/* (width, lines, heads) */
static tensor *lines_of(struct graph_lowering *l, const yoke_array *array, tensor *table, size_t width)
{
    const yoke_array *cache = array->inputs[ATTENTION_CACHE];
    struct range lines = l->graph_key->lines[cache_group_of(cache)];
    size_t head_bytes = table->nb[1] / larger(cache_heads(cache), 1);
    return ggml.view_4d(l->context, table, (int64_t)width, (int64_t)range_size(lines),
                        (int64_t)array->attention.kv_heads, 1, table->nb[1], head_bytes, table->nb[2],
                        lines.first * table->nb[1] + array->attention.first_kv_head * head_bytes);
}

tensor *lower_attention(struct graph_lowering *l, const yoke_array *array)
{
    const yoke_array *cache = array->inputs[ATTENTION_CACHE];
    const struct cache_form *form = &cache_bin(l->cache, cache)->form;
    struct range lines = l->graph_key->lines[cache_group_of(cache)];
    tensor *q = heads_of(l, form, array->inputs[ATTENTION_QUERIES], form->widths[0]);
    tensor *keys = lower(l, cache), *values = l->values[cache->index];
    tensor *y = ggml.flash_attn_ext(
        l->context, swapped(l, q, 1), lines_of(l, array, keys, form->widths[0]),
        lines_of(l, array, values, form->value_dim),
        graph_input_of(l, GRAPH_INPUT_MASK, cache->kv_cache.window, range_size(lines), l->graph_key->rows),
        array->attention.scale, 0, 0);
    y->op_params[3] = GGML_PREC_F32;
    add_root(l, y);
    return narrowed(l, rotated(l, form, y), 0, 0, cache->kv_cache.value_dim);
}
