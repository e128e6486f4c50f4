#include "device/ggml/footprint.h"

#include <stdlib.h>

#include "graph/memory.h"
#include "weights/random.h"

/* ggml keeps copies and padded forms beside our arrays, and its back ends convert a matmul's input. */
enum { SCRATCH_TIMES = 3 };

/* Routers are held in F32, as back ends round the input of any other type. */
struct matrix_form matrix_form_of(const yoke_array *array, unsigned refused)
{
    const struct weight *weight = array->weight;
    bool transposed = array->operation == OP_MATMUL && array->transposed;
    enum storage_type type = weight->sensitive ? TYPE_F32 : type_for(&weight->format, refused);
    if (transposed && type > TYPE_BF16)
        type = type_or_wider(TYPE_F16, refused);
    struct matrix_form form = {
        .type = type,
        .columns = type_columns(type, transposed ? weight->rows : weight->columns),
        .rows = transposed ? weight->columns : weight->rows,
        .factored = type_leaves_factor(type, &weight->format),
    };
    form.bytes = weight_matrices(weight) * form.rows *
                 (type_row_bytes(type, form.columns) + (form.factored ? sizeof(float) : 0));
    return form;
}

/* Metal and CUDA have kernels for only some widths of keys and values. */
static void pad_heads(struct cache_form *form, size_t key, size_t value)
{
    static const size_t kernels[][2] = {{64, 64},   {80, 80},   {96, 96},   {112, 112},
                                        {128, 128}, {256, 256}, {320, 256}, {576, 512}};
    for (size_t i = 0; i < COUNT_OF(kernels); i++)
        if (key <= kernels[i][0] && value <= kernels[i][1] &&
            kernels[i][0] % TYPE_INFO[form->type].items == 0) {
            form->widths[0] = kernels[i][0];
            form->value_dim = kernels[i][1];
            return;
        }
    form->widths[0] = form->value_dim = round_up(larger(key, value), 64);
}

struct cache_form cache_form_of(const yoke_array *array, size_t cache_bits)
{
    struct cache_form form = {TYPE_F32, .heads = cache_heads(array)};
    if (array->operation == OP_CAUSAL_CONV1D) {
        form.widths[0] = input_width(array, 1);
    } else if (array->operation == OP_DELTA_RULE) { /* its kernels take squares of 32, 64 or 128 */
        size_t width = larger(input_width(array, 1), input_width(array, 2));
        form.value_dim = round_up(width, width > 32 ? 64 : 32);
        form.widths[0] = form.value_dim * form.value_dim;
    } else {
        form.type = cache_bits == 4    ? TYPE_Q4_0
                    : cache_bits == 8  ? TYPE_Q8_0
                    : cache_bits == 16 ? TYPE_F16
                                       : TYPE_F32;
        pad_heads(&form, input_width(array, 0), array->kv_cache.value_dim);
        form.widths[1] = array->inputs[1] ? form.value_dim : 0;
        form.rotated = cache_bits >= 16 ? 0 : form.widths[0] % 64 ? 32 : 64;
    }
    return form;
}

static unsigned refused_by(enum device_kind kind)
{
    return kind == DEVICE_GGML_WITHOUT_NVFP4 ? 1u << TYPE_NVFP4 : 0;
}

bool ggml_device_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                           struct footprint *footprint)
{
    struct placement placement;
    bool ok = place_arrays(part, rows + SMALL_GRAPHS * smaller(rows, FEW_ROWS), &placement);
    *footprint = (struct footprint){.scratch = SCRATCH_TIMES * placement.size * sizeof(float)};
    free(placement.offsets);
    for (size_t i = 0; i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array != part->input && array->weight)
            footprint->padding +=
                growth_of(array->weight, matrix_form_of(array, refused_by(traits->kind)).bytes);
        if (array == part->input || !cache_heads(array))
            continue;
        struct cache_form form = cache_form_of(array, traits->cache_bits);
        *cache_share(footprint, array) += (cache_line_bytes(&form, 0) + cache_line_bytes(&form, 1)) *
                                          (array->operation == OP_KV_WRITE ? PAGE_TOKENS : 1);
    }
    return ok;
}

static bool sample_loss(enum storage_type type, const struct format *format, struct loss *loss)
{
    enum { COLUMNS = 1024 };
    struct arena arena = {0};
    struct rows rows;
    float values[2 * COLUMNS], packed[COLUMNS];
    bool ok = rows_allocate(&rows, &arena, format, COLUMNS);
    *loss = (struct loss){0};
    if (ok) {
        rows.count = 1;
        random_rows("sample", 0, &rows);
        type_pack_row(type, &rows, 0, values, (uint8_t *)packed);
        loss_add(loss, type, &rows, 0, (uint8_t *)packed, values);
    }
    arena_free(&arena);
    return ok;
}

bool ggml_device_expected_error(enum device_kind kind, const struct graph *graph, double *error)
{
    struct loss all = {0}, one;
    for (size_t i = 0; (kind == DEVICE_GGML || kind == DEVICE_GGML_WITHOUT_NVFP4) && i < graph->count; i++) {
        const struct weight *weight = graph->arrays[i]->weight;
        if (!weight)
            continue;
        if (!sample_loss(matrix_form_of(graph->arrays[i], refused_by(kind)).type, &weight->format, &one))
            return false;
        double items = (double)(weight_matrices(weight) * weight->rows * weight->columns);
        all = (struct loss){all.error + items * one.error / one.size, all.size + items};
    }
    *error = loss_ratio(&all);
    return true;
}
