/* A model's parameters: where their bytes are, and the format that they run in. Nothing is read until asked.
 */
#pragma once

#include "base/pool.h"
#include "weights/dialect.h"

/* One matrix, or a stack of them, such as one for each expert or head. */
struct weight {
    const char *name; /* "layers.0.mlp.up_proj" */
    size_t stack;     /* 0 for a lone matrix */
    size_t rows, columns;
    struct format format;
    bool sensitive; /* a router, which is not quantised */

    /* One source holds every matrix, or each has its own. Without any, the weights are random. */
    const struct source *sources;
    size_t source_count;
    size_t stored_rows, first_row; /* each matrix is a part of `stored_rows` rows in its source */
    const char *mlx_name;          /* NULL if MLX has no tensor for just this part */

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
    return weight->source_count ? &weight->sources[0].format : &weight->format;
}

static inline size_t weight_matrices(const struct weight *weight)
{
    return larger(weight->stack, 1);
}

/* The bytes of one matrix. */
size_t weight_matrix_bytes(const struct weight *weight);

/* Appends the parts of files that streaming it reads, if a slice needs no measuring of its whole. */
bool weight_want(const struct weight *weight, struct patches *wanted);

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

/* A small parameter that is used as F32, such as a norm's gains or a bias. */
struct vector {
    const char *name; /* "norm.weight" */
    struct shape shape;
    const struct tensor *tensor; /* NULL for random values near `typical` */
    float typical;
    struct vector *next;
};

bool vector_read(const struct vector *vector, float *values);
