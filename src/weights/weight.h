/* A model's parameters: where their bytes are, and the format that they run in. Nothing is read until asked.
 */
#pragma once

#include "base/pool.h"
#include "weights/quant_layout.h"

/* Floats in memory that training changes: [stack][rows][columns]. */
struct parameter {
    const char *name; /* "layers.0.mlp.up_proj.lora_a" */
    size_t layer, stack, rows, columns;
    enum { FACTOR_DOWN, FACTOR_UP, WHOLE_MATRIX, WHOLE_VECTOR } role; /* a vector is one row */
    size_t interleaved, interleaved_rows; /* files have so many of the first rows as interleaved_row says */
    float *values, *gradient;             /* NULL on ranks that do not have the layer */
    struct parameter *next;
};

static inline size_t parameter_items(const struct parameter *parameter)
{
    return larger(parameter->stack, 1) * parameter->rows * parameter->columns;
}

/* What an adapter adds to a matrix: scale * up * down. It is zeroed if nothing. */
struct low_rank {
    const struct weight *down, *up;
    float scale;
    /* If these are set, streaming adds it in: [matrices, rank, columns] and [matrices, rows, rank]. */
    float *down_values, *up_values;
};

/* One matrix, or a stack of them, such as one for each expert or head. */
struct weight {
    const char *name; /* "layers.0.mlp.up_proj" */
    size_t stack;     /* 0 for a lone matrix */
    size_t rows, columns;
    struct format format;
    bool sensitive; /* a router or an adapter's factor, which is not quantised */

    /* One source holds every matrix, or each has its own. Without any, the weights are random. */
    const struct quant_source *sources;
    size_t source_count;
    size_t stored_rows, first_row; /* each matrix is a part of `stored_rows` rows in its source */
    const char *mlx_name;          /* NULL if MLX has no tensor for just this part */
    bool transposed;               /* the source has floats, with a row for each column */
    size_t interleaved;            /* the width for interleaved_row in a source of floats or MX blocks */

    const struct parameter *parameter; /* has the values, from `parameter_row` on, whatever the sources do */
    size_t parameter_row;

    struct low_rank low_rank;
    const struct weight *adapted; /* if the adapter has its bytes: the weight that it adds to, or itself */

    /* A slice has no sources of its own, and starts at `origin` in the whole weight. */
    const struct weight *whole;
    struct {
        size_t matrix, row, column;
    } origin;

    /* [matrices]: the bits of each one's largest magnitude, if ranks measure it together. Not in a slice. */
    _Atomic uint32_t *largest;

    struct weight *next;
};

/* What the files hold, before any quantising. */
static inline const struct format *weight_stored_format(const struct weight *weight)
{
    static const struct format floats = {.code = CODE_F32, .bits = 32};
    return weight->parameter ? &floats : weight->source_count ? &weight->sources[0].format : &weight->format;
}

static inline size_t weight_matrices(const struct weight *weight)
{
    return larger(weight->stack, 1);
}

/* Where a row of a weight starts in its parameter. */
static inline size_t parameter_offset(const struct weight *weight, size_t matrix, size_t row)
{
    return (matrix * weight->parameter->rows + weight->parameter_row + row) * weight->columns;
}

/* The bytes of one matrix. */
size_t weight_matrix_bytes(const struct weight *weight);

/* Appends the parts of files that streaming it reads, if a slice needs no measuring of its whole. */
bool weight_want(const struct weight *weight, struct byte_regions *wanted);

/* Reads one row of a lone matrix that stays on disk. `stored` has room for a row in its format. */
bool weight_read_row(const struct weight *weight, size_t row, struct rows *stored, float *values);

/* Whether quantising it needs the largest magnitude of each matrix. */
bool weight_is_measured(const struct weight *weight);

/* Raises the whole weight's `largest` to what this one holds. */
bool weight_measure(const struct weight *weight, struct pool *pool);

/* Called from any of the pool's threads, once for each batch, with rows in the weight's format. */
typedef bool rows_sink(void *context, size_t matrix, size_t first_row, const struct rows *rows);

struct weight_stream {
    const struct weight *weight;
    rows_sink *sink;
    void *context;
};

/* Reads weights batch by batch, quantising those whose format is not the stored one. The threads share the
 * batches of neighbouring weights, so a list keeps more of them busy than its weights would one by one. */
bool weights_stream(const struct weight_stream *streams, size_t count, struct pool *pool);

static inline bool weight_stream(const struct weight *weight, struct pool *pool, rows_sink *sink,
                                 void *context)
{
    return weights_stream(&(struct weight_stream){weight, sink, context}, 1, pool);
}

/* Between these, a weight streams with its low_rank added in. The first may fail halfway. */
bool weight_fold(struct weight *weight, struct pool *pool);
void weight_unfold(struct weight *weight);

/* A small parameter that is used as F32, such as a norm's weights or a bias. */
struct vector {
    const char *name; /* "norm.weight" */
    struct shape shape;
    const struct tensor *tensor; /* NULL for random values near `typical` */
    float typical;
    size_t index_limit; /* if it holds whole numbers, they are below this */
    size_t parts, part; /* if `parts` is not 0, the tensor interleaves so many vectors */
    float stored_less;  /* the file's values are this much below those that the model uses */
    /* Where an adapter has it, one of these has the values, with `offset` added. */
    const struct tensor *substitute;
    const struct parameter *parameter;
    float offset;
    struct vector *next;
};

bool vector_read(const struct vector *vector, float *values);

/* These give a parameter the values that the model's files have. */
bool weight_seed_parameter(const struct weight *weight, struct pool *pool);
bool vector_seed_parameter(const struct vector *vector);
