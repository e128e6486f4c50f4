/* The forms in which a GPU holds weights and caches, and so what they take. This needs no ggml either. */
#pragma once

#include "device/backend.h"
#include "device/ggml/types.h"

/* The weight of an operation. A transposed one is held transposed, so that it too is a plain matmul. */
struct matrix_form {
    enum storage_type type;
    size_t columns, rows; /* the first are padded */
    bool factored;        /* with an F32 for each row beside it */
    size_t bytes;         /* of all its matrices */
};

struct matrix_form matrix_form_of(const yoke_array *array, unsigned refused);

/* An operation's cache is one or two tables. Attention has a line for each token, and the others one for each
 * sequence or snapshot. */
struct cache_form {
    enum storage_type type;
    size_t heads;
    size_t widths[2]; /* of a head in each table. The second is 0 unless attention has values of its own */
    size_t value_dim; /* of attention's and the delta rule's result, padded */
    size_t rotated;   /* as in struct page_layout */
};

struct cache_form cache_form_of(const yoke_array *array, size_t cache_bits);

static inline size_t cache_line_bytes(const struct cache_form *form, size_t table)
{
    return type_row_bytes(form->type, form->heads * form->widths[table]);
}

/* Steps of up to so many rows have so many graphs kept for them, beside one for all larger steps. */
enum { FEW_ROWS = 16, SMALL_GRAPHS = 3 };

bool ggml_device_footprint(const struct device_traits *traits, const struct subgraph *part, size_t rows,
                           struct footprint *footprint);

/* What device_info would give as `weight_error` for the graph's formats, from made-up weights. */
bool ggml_device_expected_error(enum device_kind kind, const struct graph *graph, double *error);
