#include "weights/weight.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "weights/awq_gptq.h"
#include "weights/random.h"
#include "weights/slice.h"

/* Matrices go in waves of at least this many batches for each thread: enough to keep all busy, and so few
 * that the system still has in memory what must be read twice. The disk is asked as far ahead. */
enum { WAVE_BATCHES = 32 };

/* A format with a factor needs a matrix's largest magnitude before any of it is quantised. */
enum quantize_pass { PASS_MEASURE, PASS_HAND_ON, PASSES };

/* One matrix of a weight. */
struct matrix_task {
    const struct weight_stream *stream;
    size_t matrix;
    size_t starts[PASSES];    /* how many batches the tasks before it have */
    _Atomic uint32_t largest; /* the bits of a magnitude */
};

/* A thread's own, for the weight that it last worked on. */
struct workspace {
    const struct weight *weight;
    struct arena arena;
    struct rows stored[PACKED_BATCHES]; /* one read's batches, as wide as the whole weight */
    struct rows cropped, recoded;
    float *values;            /* [columns] */
    size_t matrix, first_row; /* of the batch that was last read */
};

struct loading {
    struct matrix_task *tasks; /* [count + 1], the last only for its starts */
    size_t count;
    struct workspace *spaces; /* [threads] */
    size_t wave;              /* batches */
    enum quantize_pass pass;
    size_t first; /* the batch at which the pass under way begins */
};

size_t weight_matrix_bytes(const struct weight *weight)
{
    const struct format *format = &weight->format;
    size_t scale_rows = format->shared_scales ? divide_up(weight->rows, BATCH_ROWS) : weight->rows;
    return weight->rows *
               (format_code_bytes(format, weight->columns) + format_offset_bytes(format, weight->columns)) +
           scale_rows * format_scale_bytes(format, weight->columns);
}

static size_t batches_of(const struct weight *weight)
{
    return divide_up(weight->rows, BATCH_ROWS);
}

static const struct weight *whole_of(const struct weight *weight)
{
    return weight->whole ? weight->whole : weight;
}

static bool is_recoded(const struct weight *weight)
{
    return weight->low_rank.up_values ||
           !format_equal(weight_stored_format(whole_of(weight)), &whole_of(weight)->format);
}

bool weight_is_measured(const struct weight *weight)
{
    return is_recoded(weight) && weight->format.factored;
}

/* Whether streaming has to measure it first. */
static bool is_measured(const struct weight *weight)
{
    return weight_is_measured(weight) && !whole_of(weight)->largest;
}

static struct extent columns_of(const struct weight *weight)
{
    return (struct extent){weight->origin.column, weight->origin.column + weight->columns};
}

/* Gives the source that holds a matrix, and changes `row` from the matrix's into the source's. */
static const struct quant_source *locate(const struct weight *weight, size_t matrix, size_t *row)
{
    bool apart = weight->source_count > 1;
    *row += (apart ? 0 : matrix * weight->stored_rows) + weight->first_row;
    return &weight->sources[apart ? matrix : 0];
}

/* How many batches one read brings. One thread takes all of those, in order. */
static size_t batches_at_once(const struct weight *weight)
{
    const struct weight *whole = whole_of(weight);
    bool packed = !whole->parameter && whole->source_count && whole->sources[0].layout != LAYOUT_ROWS;
    return packed ? PACKED_BATCHES : 1;
}

/* A batch of a weight or a slice that has sources, as wide as the whole weight. */
static const struct rows *read_stored(const struct weight *weight, size_t matrix, size_t batch,
                                      struct workspace *space)
{
    size_t row = weight->origin.row + batch * BATCH_ROWS, left = weight->rows - batch * BATCH_ROWS;
    const struct quant_source *source = locate(whole_of(weight), weight->origin.matrix + matrix, &row);
    if (source->layout == LAYOUT_ROWS) {
        space->stored->count = smaller(BATCH_ROWS, left);
        return source_read(source, row, columns_of(weight), space->stored) ? space->stored : NULL;
    }
    struct extent rows = {row, row + smaller((size_t)PACKED_BATCHES * BATCH_ROWS, left)};
    if (batch % PACKED_BATCHES == 0 && !awq_gptq_read(source, rows, columns_of(weight), space->stored))
        return NULL;
    return &space->stored[batch % PACKED_BATCHES];
}

/* A batch of a whole weight that is being trained, or is random. */
static void make_batch(const struct weight *weight, size_t matrix, size_t batch, struct rows *rows)
{
    size_t first = batch * BATCH_ROWS;
    rows->count = smaller(BATCH_ROWS, weight->rows - first);
    if (weight->parameter) {
        memcpy(rows->codes, weight->parameter->values + parameter_offset(weight, matrix, first),
               rows->count * rows->columns * sizeof(float));
    } else {
        random_rows(weight->name, matrix * batches_of(weight) + batch, rows);
    }
}

/* Gives the source of some rows of a weight or a slice, and what they take of its tensors. */
static const struct quant_source *find_regions(const struct weight *weight, size_t matrix, size_t first,
                                               size_t count,
                                               struct byte_region regions[static SOURCE_TENSORS])
{
    first += weight->origin.row;
    const struct quant_source *source = locate(whole_of(weight), weight->origin.matrix + matrix, &first);
    source_locate(source, (struct extent){first, first + count}, columns_of(weight), regions);
    return source;
}

bool weight_want(const struct weight *weight, struct byte_regions *wanted)
{
    for (size_t matrix = 0; matrix < weight_matrices(weight); matrix++) {
        struct byte_region regions[SOURCE_TENSORS];
        find_regions(weight, matrix, 0, weight->rows, regions);
        for (size_t i = 0; i < SOURCE_TENSORS; i++)
            if (!regions_add(wanted, &regions[i]))
                return false;
    }
    return true;
}

static bool read_cropped(const struct weight *slice, size_t matrix, size_t batch, struct workspace *space)
{
    size_t count = space->cropped.count = smaller(BATCH_ROWS, slice->rows - batch * BATCH_ROWS);
    if (slice->whole->source_count) {
        const struct rows *stored = read_stored(slice, matrix, batch, space);
        if (stored)
            rows_crop(stored, 0, slice->origin.column, count, &space->cropped, 0);
        return stored;
    }
    /* Random rows come only by the whole weight's batches, and a slice's lies in one or two of those. */
    for (size_t done = 0, some; done < count; done += some) {
        size_t row = slice->origin.row + batch * BATCH_ROWS + done;
        some = smaller(count - done, BATCH_ROWS - row % BATCH_ROWS);
        make_batch(slice->whole, slice->origin.matrix + matrix, row / BATCH_ROWS, space->stored);
        rows_crop(space->stored, row % BATCH_ROWS, slice->origin.column, some, &space->cropped, done);
    }
    return true;
}

static void add_low_rank(struct workspace *space, size_t row)
{
    const struct weight *weight = space->weight;
    const struct low_rank *low_rank = &weight->low_rank;
    size_t rank = low_rank->down->rows, columns = weight->columns;
    const float *up = low_rank->up_values + (space->matrix * weight->rows + space->first_row + row) * rank;
    const float *down = low_rank->down_values + space->matrix * rank * columns;
    for (size_t i = 0; i < rank; i++, down += columns) {
        float factor = low_rank->scale * up[i];
        for (size_t column = 0; column < columns; column++)
            space->values[column] += factor * down[column];
    }
}

/* Compared as integers, which vectorises and puts NaN above every number. Raises `largest` to the row's. */
static bool decode_finite(struct workspace *space, const struct rows *rows, size_t row, uint32_t *largest)
{
    rows_decode(rows, row, space->values);
    if (space->weight->low_rank.up_values)
        add_low_rank(space, row);
    int32_t most = (int32_t)*largest;
    for (size_t i = 0; i < rows->columns; i++) {
        int32_t magnitude = (int32_t)(float_bits(space->values[i]) & 0x7fffffff);
        most = magnitude > most ? magnitude : most;
    }
    *largest = most;
    return float_from_bits(most) < 0x1p60f ||
           failure("%s holds NaN, infinity or a value above 1e18, so the file is damaged",
                   space->weight->name);
}

/* A batch of a weight or a slice, as stored. */
static const struct rows *read_own(const struct weight *weight, size_t matrix, size_t batch,
                                   struct workspace *space)
{
    space->matrix = matrix;
    space->first_row = batch * BATCH_ROWS;
    if (weight->whole)
        return read_cropped(weight, matrix, batch, space) ? &space->cropped : NULL;
    if (weight->source_count && !weight->parameter)
        return read_stored(weight, matrix, batch, space);
    make_batch(weight, matrix, batch, space->stored);
    return space->stored;
}

/* `rows` may be NULL after a failure. */
static bool measure_rows(struct workspace *space, const struct rows *rows, _Atomic uint32_t *so_far)
{
    uint32_t largest = 0;
    bool ok = rows;
    for (size_t row = 0; ok && row < rows->count; row++)
        ok = decode_finite(space, rows, row, &largest);
    for (uint32_t seen = 0; seen < largest && !atomic_compare_exchange_weak(so_far, &seen, largest);)
        continue;
    return ok;
}

/* A slice is measured by its whole matrix, so that it is quantised to the same values on any split. */
static bool measure_batch(struct matrix_task *task, size_t batch, struct workspace *space)
{
    const struct weight *weight = task->stream->weight;
    return measure_rows(space, read_own(whole_of(weight), weight->origin.matrix + task->matrix, batch, space),
                        &task->largest);
}

static bool hand_on_batch(struct matrix_task *task, size_t batch, struct workspace *space)
{
    const struct weight_stream *stream = task->stream;
    const struct weight *weight = stream->weight;
    const struct rows *read = read_own(weight, task->matrix, batch, space);
    if (!read)
        return false;
    bool recode = is_recoded(weight), ok = true;
    _Atomic uint32_t *agreed = whole_of(weight)->largest;
    float largest = float_from_bits(agreed ? agreed[weight->origin.matrix + task->matrix] : task->largest);
    uint32_t in_batch = 0;
    space->recoded.count = read->count;
    for (size_t row = 0; ok && recode && row < read->count; row++) {
        space->recoded.factors[row] = largest > 0x1p-80f ? nvfp4_factor(largest) : 1;
        if ((ok = decode_finite(space, read, row, &in_batch)))
            rows_encode(&space->recoded, row, space->values);
    }
    return ok &&
           stream->sink(stream->context, task->matrix, batch * BATCH_ROWS, recode ? &space->recoded : read);
}

static bool prepare(struct workspace *space, const struct weight *weight)
{
    if (space->weight == weight)
        return true;
    const struct weight *whole = whole_of(weight);
    const struct format *stored = weight_stored_format(whole);
    struct arena *arena = &space->arena;
    bool recode = is_recoded(weight);
    arena_free(arena);
    bool ok = true;
    for (size_t i = 0; ok && i < batches_at_once(weight); i++)
        ok = rows_allocate(&space->stored[i], arena, stored, whole->columns);
    ok = ok &&
         (!weight->whole ||
          rows_allocate(&space->cropped, arena, recode ? stored : &weight->format, weight->columns)) &&
         (!recode || rows_allocate(&space->recoded, arena, &weight->format, weight->columns)) &&
         (space->values = arena_allocate(arena, whole->columns, sizeof(float)));
    space->weight = ok ? weight : NULL;
    return ok;
}

/* Gives the task with a batch of the pass, and changes `batch` into that task's own number. */
static struct matrix_task *find_task(const struct loading *loading, size_t *batch)
{
    struct matrix_task *task = loading->tasks;
    for (size_t count = loading->count; count > 1; count -= count / 2)
        task += task[count / 2].starts[loading->pass] <= *batch ? count / 2 : 0;
    *batch -= task->starts[loading->pass];
    return task;
}

/* The system's own reading ahead sees no pattern in many threads' reads, nor beyond a tensor's end. */
static void read_ahead(const struct loading *loading, size_t batch)
{
    if (batch >= loading->tasks[loading->count].starts[loading->pass])
        return;
    const struct matrix_task *task = find_task(loading, &batch);
    const struct weight *weight = task->stream->weight, *whole = whole_of(weight);
    bool measuring = loading->pass == PASS_MEASURE;
    if (whole->source_count == 0 || measuring != is_measured(weight) || batch % batches_at_once(weight))
        return;
    const struct weight *read = measuring ? whole : weight;
    size_t row = batch * BATCH_ROWS, matrix = task->matrix + (measuring ? weight->origin.matrix : 0);
    struct byte_region regions[SOURCE_TENSORS];
    const struct quant_source *source =
        find_regions(read, matrix, row, smaller(BATCH_ROWS, read->rows - row), regions);
    for (size_t i = 0; i < SOURCE_FACTORS; i++)
        if (source_tensor(source, i))
            shard_read_ahead(source_tensor(source, i)->shard, &regions[i]);
}

/* Gives the end of the batches that come with this one: none, unless a read starts at it. */
static size_t end_of_read(const struct weight *weight, size_t batch)
{
    return batch % batches_at_once(weight) ? batch
                                           : smaller(batch + batches_at_once(weight), batches_of(weight));
}

static bool do_batch(void *context, size_t item, size_t thread)
{
    const struct loading *loading = context;
    struct workspace *space = &loading->spaces[thread];
    size_t batch = loading->first + item;
    read_ahead(loading, batch + loading->wave);
    struct matrix_task *task = find_task(loading, &batch);
    const struct weight *weight = task->stream->weight;
    bool measuring = loading->pass == PASS_MEASURE, ok = true;
    for (size_t end = end_of_read(measuring ? whole_of(weight) : weight, batch); ok && batch < end; batch++)
        ok = prepare(space, weight) && (measuring ? measure_batch : hand_on_batch)(task, batch, space);
    return ok;
}

static bool list_tasks(struct loading *loading, const struct weight_stream *streams, size_t count)
{
    for (size_t i = 0; i < count; i++)
        loading->count += weight_matrices(streams[i].weight);
    struct matrix_task *task = loading->tasks = allocate(loading->count + 1, sizeof *task);
    for (size_t i = 0; task && i < count; i++) {
        const struct weight *weight = streams[i].weight;
        size_t measured = is_measured(weight) ? batches_of(whole_of(weight)) : 0;
        for (size_t matrix = 0; matrix < weight_matrices(weight); matrix++, task++) {
            task->stream = &streams[i];
            task->matrix = matrix;
            task[1].starts[PASS_MEASURE] = task->starts[PASS_MEASURE] + measured;
            task[1].starts[PASS_HAND_ON] = task->starts[PASS_HAND_ON] + batches_of(weight);
        }
    }
    return task;
}

static void free_spaces(struct workspace *spaces, size_t count)
{
    for (size_t thread = 0; spaces && thread < count; thread++)
        arena_free(&spaces[thread].arena);
    free(spaces);
}

bool weights_stream(const struct weight_stream *streams, size_t count, struct pool *pool)
{
    size_t threads = pool_threads(pool);
    struct loading loading = {.spaces = allocate(threads, sizeof *loading.spaces),
                              .wave = threads * WAVE_BATCHES};
    bool ok = loading.spaces && list_tasks(&loading, streams, count);
    for (size_t first = 0, end = 0; ok && first < loading.count; first = end) {
        const struct matrix_task *tasks = loading.tasks;
        while (end < loading.count &&
               tasks[end].starts[PASS_HAND_ON] < tasks[first].starts[PASS_HAND_ON] + loading.wave)
            end++;
        for (loading.pass = 0; ok && loading.pass < PASSES; loading.pass++) {
            loading.first = tasks[first].starts[loading.pass];
            size_t batches = tasks[end].starts[loading.pass] - loading.first;
            ok = pool_try(pool, batches, do_batch, &loading);
        }
    }
    free_spaces(loading.spaces, threads);
    free(loading.tasks);
    return ok;
}

struct measuring {
    const struct weight *weight;
    struct workspace *spaces; /* [threads] */
};

static bool measure_own(void *context, size_t item, size_t thread)
{
    const struct measuring *measuring = context;
    const struct weight *weight = measuring->weight;
    struct workspace *space = &measuring->spaces[thread];
    size_t matrix = item / batches_of(weight), batch = item % batches_of(weight);
    bool ok = true;
    for (size_t end = end_of_read(weight, batch); ok && batch < end; batch++)
        ok = prepare(space, weight) &&
             measure_rows(space, read_own(weight, matrix, batch, space),
                          &whole_of(weight)->largest[weight->origin.matrix + matrix]);
    return ok;
}

bool weight_measure(const struct weight *weight, struct pool *pool)
{
    struct measuring measuring = {weight, allocate(pool_threads(pool), sizeof *measuring.spaces)};
    bool ok = measuring.spaces &&
              pool_try(pool, weight_matrices(weight) * batches_of(weight), measure_own, &measuring);
    free_spaces(measuring.spaces, pool_threads(pool));
    return ok;
}

struct decoding {
    size_t rows; /* of each matrix */
    float *values;
};

static bool decode_rows(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    const struct decoding *decoding = context;
    for (size_t row = 0; row < rows->count; row++)
        rows_decode(rows, row,
                    decoding->values + (matrix * decoding->rows + first_row + row) * rows->columns);
    return true;
}

static bool decode_whole(const struct weight *weight, struct pool *pool, float **values)
{
    *values = allocate(weight_matrices(weight) * weight->rows * weight->columns, sizeof **values);
    return *values && weight_stream(weight, pool, decode_rows, &(struct decoding){weight->rows, *values});
}

bool weight_fold(struct weight *weight, struct pool *pool)
{
    struct low_rank *low_rank = &weight->low_rank;
    return !low_rank->down || (decode_whole(low_rank->down, pool, &low_rank->down_values) &&
                               decode_whole(low_rank->up, pool, &low_rank->up_values));
}

void weight_unfold(struct weight *weight)
{
    free(weight->low_rank.down_values);
    free(weight->low_rank.up_values);
    weight->low_rank.down_values = weight->low_rank.up_values = NULL;
}

bool weight_seed_parameter(const struct weight *weight, struct pool *pool)
{
    struct weight stored = *weight;
    stored.parameter = NULL;
    stored.format = *weight_stored_format(&stored);
    struct decoding decoding = {weight->parameter->rows,
                                weight->parameter->values + parameter_offset(weight, 0, 0)};
    return weight_stream(&stored, pool, decode_rows, &decoding);
}

static void shift(float *values, size_t count, float term)
{
    for (size_t i = 0; term != 0 && i < count; i++)
        values[i] += term;
}

static bool read_indices(const struct vector *vector, size_t count, float *values)
{
    size_t size = dtype_size(vector->tensor->dtype);
    uint8_t *stored = allocate(count, size);
    bool ok = stored && tensor_read(vector->tensor, 0, stored, count * size);
    for (size_t i = 0; ok && i < count; i++) {
        uint64_t index = 0;
        memcpy(&index, stored + i * size, size);
        values[i] = (float)index;
        ok = index < vector->index_limit ||
             failure("%s holds an index that is not below %zu, so the file is damaged", vector->name,
                     vector->index_limit);
    }
    free(stored);
    return ok;
}

static bool read_interleaved(const struct vector *vector, size_t count, float *values)
{
    size_t parts = larger(vector->parts, 1), part = vector->parts ? vector->part : 0;
    float *all = allocate(count * parts, sizeof *all);
    bool ok = all && tensor_read_floats(vector->tensor, 0, count * parts, all);
    for (size_t i = 0; ok && i < count; i++)
        values[i] = all[interleaved_row(i, vector->tensor->interleaved) * parts + part];
    free(all);
    return ok;
}

bool vector_read(const struct vector *vector, float *values)
{
    size_t count = shape_items(&vector->shape);
    const struct tensor *tensor = vector->substitute ? vector->substitute : vector->tensor;
    if (vector->parameter)
        memcpy(values, vector->parameter->values, count * sizeof *values);
    else if (!tensor && vector->index_limit)
        random_indices(vector->name, vector->index_limit, count, values);
    else if (vector->index_limit)
        return read_indices(vector, count, values);
    else if (tensor && !vector->substitute && (vector->parts || tensor->interleaved))
        return read_interleaved(vector, count, values);
    else if (!tensor)
        random_vector(vector->name, vector->typical, count, values);
    else if (!tensor_read_floats(tensor, 0, count, values))
        return false;
    shift(values, count, -vector->offset);
    return true;
}

bool vector_seed_parameter(const struct vector *vector)
{
    size_t count = shape_items(&vector->shape);
    if (!tensor_read_floats(vector->tensor, 0, count, vector->parameter->values))
        return false;
    shift(vector->parameter->values, count, vector->offset);
    return true;
}

bool weight_read_row(const struct weight *weight, size_t row, struct rows *stored, float *values)
{
    stored->count = 1;
    if (weight->source_count == 0)
        random_rows(weight->name, row, stored);
    else if (!source_read(weight->sources, row, (struct extent){0, weight->columns}, stored))
        return false;
    rows_decode(stored, 0, values);
    return true;
}
