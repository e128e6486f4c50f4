#include "weights/fused_dtype.h"

#include <math.h>
#include <stdlib.h>

/* Rounding may cost an adapted matrix so much of what the adapter adds, in their root mean squares. */
static const double MOST_ROUNDING = 0.25;

/* The first rows of a matrix with its adapter folded in, and sums of squares over them. */
struct fusion_sample {
    enum dtype dtype;
    float *fused, *row;
    double added, rounding;
};

static bool keep_fused(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    (void)matrix, (void)first_row;
    const struct fusion_sample *sample = context;
    for (size_t row = 0; row < rows->count; row++)
        rows_decode(rows, row, sample->fused + row * rows->columns);
    return true;
}

static bool compare_with_fused(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    (void)matrix, (void)first_row;
    struct fusion_sample *sample = context;
    const float *fused = sample->fused;
    for (size_t row = 0; row < rows->count; row++) {
        rows_decode(rows, row, sample->row);
        for (size_t i = 0; i < rows->columns; i++, fused++) {
            float rounded;
            dtype_store(sample->dtype, &rounded, 0, *fused);
            sample->added += pow(*fused - sample->row[i], 2);
            sample->rounding += pow(*fused - dtype_load(sample->dtype, &rounded, 0), 2);
        }
    }
    return true;
}

bool widen_for_adapter(struct weight *weight, struct pool *pool, enum dtype *dtype)
{
    struct fusion_sample sample = {*dtype, allocate(BATCH_ROWS * weight->columns, sizeof(float)),
                                   .row = allocate(weight->columns, sizeof(float))};
    bool ok = sample.fused && sample.row && weight_fold(weight, pool);
    struct weight first = *weight;
    first.stack = 0;
    first.rows = smaller(weight->rows, BATCH_ROWS);
    first.format = format_of_floats(DTYPE_F32);
    ok = ok && weight_stream(&first, pool, keep_fused, &sample);
    first.low_rank = (struct low_rank){0};
    ok = ok && weight_stream(&first, pool, compare_with_fused, &sample);
    if (sample.added > 0 && sample.rounding > pow(MOST_ROUNDING, 2) * sample.added)
        *dtype = DTYPE_F32;
    weight_unfold(weight);
    free(sample.fused);
    free(sample.row);
    return ok;
}
