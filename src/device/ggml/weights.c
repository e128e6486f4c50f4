/* Streams weights into the device. Each batch is repacked on its way, so the host never holds a matrix. */
#include <pthread.h>
#include <stdlib.h>

#include "device/ggml/backend_device.h"

/* What one call of device_load was asked for. */
struct weight_buffer {
    struct weight_buffer *next;
    struct tensor_context tensor_contexts[2]; /* on the device, and on the host */
    size_t count;
    struct tensor_location {
        const yoke_array *array;
        const struct held *held; /* `own`, or an earlier one's */
        struct held own;
    } places[];
};

struct upload_job {
    struct backend_device *unit;
    pthread_mutex_t *lock; /* for the device and the loss */
    const struct held *held;
    uint8_t *staged; /* all of a transposed weight */
};

static const struct tensor_location *find_place(const struct backend_device *unit, const yoke_array *array,
                                                const struct held *like)
{
    for (const struct weight_buffer *weight_buffer = unit->weight_buffers; weight_buffer;
         weight_buffer = weight_buffer->next)
        for (const struct tensor_location *place = weight_buffer->places;
             place < weight_buffer->places + weight_buffer->count; place++)
            if (like ? place->held->weight == like->weight && place->held->transposed == like->transposed &&
                           place->held->on_host == like->on_host
                     : place->array == array)
                return place;
    return NULL;
}

const struct held *weights_find(const struct backend_device *unit, const yoke_array *array)
{
    return find_place(unit, array, NULL)->held;
}

static tensor *new_matrix(struct ggml_context *context, const struct held *held)
{
    return ggml.new_tensor_4d(context, TYPE_INFO[held->form.type].number, (int64_t)held->form.columns,
                              (int64_t)held->form.rows, (int64_t)weight_matrices(held->weight), 1);
}

/* A weight stays on the host if its operation must run there, as when it is too large for the device. */
static bool choose_home(const struct backend_device *unit, const yoke_array *array, struct held *held)
{
    struct tensor_context trial;
    if (!tensor_context_open(&trial, 4, 0))
        return false;
    struct ggml_context *context = trial.context;
    bool chosen = array->inputs[1];
    tensor *matrix = new_matrix(context, held),
           *place = ggml.new_tensor_4d(context, GGML_TYPE_I32, 1, 1, 1, 1);
    tensor *x = ggml.new_tensor_4d(context, GGML_TYPE_F32, matrix->ne[0], 1, chosen ? 1 : matrix->ne[2], 1);
    held->on_host = !unit_takes(unit, array->operation == OP_EMBED ? ggml.get_rows(context, matrix, place)
                                      : chosen ? ggml.mul_mat_id(context, matrix, x, place)
                                               : ggml.mul_mat(context, matrix, x));
    tensor_context_close(&trial);
    return true;
}

static bool add_place(struct backend_device *unit, struct weight_buffer *weight_buffer,
                      const yoke_array *array)
{
    struct tensor_location *place = &weight_buffer->places[weight_buffer->count];
    struct held *held = &place->own;
    *held = (struct held){array->weight, matrix_form_of(array, unit->refused),
                          .transposed = array->operation == OP_MATMUL && array->transposed};
    if (!choose_home(unit, array, held))
        return false;
    const struct tensor_location *same = find_place(unit, NULL, held);
    place->array = array;
    place->held = same ? same->held : held;
    weight_buffer->count++;
    if (same)
        return true;
    held->matrix = new_matrix(weight_buffer->tensor_contexts[held->on_host].context, held);
    if (held->form.factored)
        held->factors = ggml.new_tensor_4d(weight_buffer->tensor_contexts[0].context, GGML_TYPE_F32,
                                           held->matrix->ne[1], held->matrix->ne[2], 1, 1);
    unit->device.info.added_bytes += growth_of(held->weight, held->form.bytes);
    return true;
}

static void hand_over(const struct upload_job *filling, size_t matrix, size_t first_row,
                      const struct rows *rows, const uint8_t *packed)
{
    const struct held *held = filling->held;
    size_t line = matrix * held->form.rows + first_row, bytes = held->matrix->nb[1];
    ggml.backend_tensor_set(held->matrix, packed, line * bytes, rows->count * bytes);
    if (held->factors)
        ggml.backend_tensor_set(held->factors, rows->factors, line * sizeof(float),
                                rows->count * sizeof(float));
}

static void stage_transposed(const struct upload_job *filling, size_t matrix, size_t first_row,
                             const struct rows *rows, const uint8_t *packed)
{
    const size_t *strides = filling->held->matrix->nb;
    uint8_t *corner = filling->staged + matrix * strides[2] + first_row * strides[0];
    for (size_t row = 0; row < rows->count; row++)
        for (size_t column = 0; column < rows->columns; column++, packed += strides[0])
            memcpy(corner + column * strides[1] + row * strides[0], packed, strides[0]);
}

/* The batch's first row stands for all in the loss. */
static bool take_batch(void *context, size_t matrix, size_t first_row, const struct rows *rows)
{
    const struct upload_job *filling = context;
    struct backend_device *unit = filling->unit;
    enum storage_type type = filling->held->form.type;
    size_t bytes = type_row_bytes(type, rows->columns);
    float *values = allocate(2 * type_columns(type, rows->columns), sizeof *values);
    uint8_t *packed = values ? allocate(rows->count, bytes) : NULL;
    bool ok = packed;
    if (ok) {
        struct loss loss = {0};
        for (size_t row = 0; row < rows->count; row++)
            type_pack_row(type, rows, row, values, packed + row * bytes);
        loss_add(&loss, type, rows, 0, packed, values);
        pthread_mutex_lock(filling->lock);
        (filling->staged ? stage_transposed : hand_over)(filling, matrix, first_row, rows, packed);
        unit->loss = (struct loss){unit->loss.error + loss.error, unit->loss.size + loss.size};
        pthread_mutex_unlock(filling->lock);
    }
    free(packed);
    free(values);
    return ok && watchdog_advance(unit->watchdog);
}

/* Only MLA has such weights, and they are small. */
static bool load_transposed(struct upload_job filling)
{
    size_t size = ggml.nbytes(filling.held->matrix);
    bool ok = (filling.staged = allocate(size, 1)) &&
              weight_stream(filling.held->weight, filling.unit->pool, take_batch, &filling);
    if (ok)
        ggml.backend_tensor_set(filling.held->matrix, filling.staged, 0, size);
    free(filling.staged);
    return ok;
}

static bool fill(struct backend_device *unit, const struct weight_buffer *weight_buffer)
{
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct weight_stream *streams = allocate(weight_buffer->count, sizeof *streams);
    struct upload_job *fillings = allocate(weight_buffer->count, sizeof *fillings);
    size_t count = 0;
    bool ok = streams && fillings;
    for (size_t i = 0; ok && i < weight_buffer->count; i++) {
        const struct held *held = &weight_buffer->places[i].own;
        fillings[i] = (struct upload_job){unit, &lock, .held = held};
        if (held->matrix && held->transposed)
            ok = load_transposed(fillings[i]);
        else if (held->matrix)
            streams[count++] = (struct weight_stream){held->weight, take_batch, &fillings[i]};
    }
    ok = ok && weights_stream(streams, count, unit->pool);
    unit->device.info.weight_error = loss_ratio(&unit->loss);
    free(fillings);
    free(streams);
    return ok;
}

bool weights_load(struct device *device, const struct subgraph *part)
{
    struct backend_device *unit = (struct backend_device *)device;
    size_t count = 0;
    for (size_t i = 0; i < part->count; i++)
        count += part->arrays[i] != part->input && part->arrays[i]->weight &&
                 !find_place(unit, part->arrays[i], NULL);
    if (count == 0)
        return true;
    struct weight_buffer *weight_buffer =
        allocate(1, sizeof *weight_buffer + count * sizeof *weight_buffer->places);
    if (!weight_buffer)
        return false;
    weight_buffer->next = unit->weight_buffers;
    unit->weight_buffers = weight_buffer;
    bool ok = tensor_context_open(&weight_buffer->tensor_contexts[0], 2 * count, 0) &&
              tensor_context_open(&weight_buffer->tensor_contexts[1], count, 0);
    for (size_t i = 0; ok && i < part->count; i++) {
        const yoke_array *array = part->arrays[i];
        if (array != part->input && array->weight && !find_place(unit, array, NULL))
            ok = add_place(unit, weight_buffer, array);
    }
    for (size_t home = 0; ok && home < COUNT_OF(weight_buffer->tensor_contexts); home++)
        if ((ok = tensor_context_place(&weight_buffer->tensor_contexts[home],
                                       home ? unit->host : unit->backend, "weights")) &&
            weight_buffer->tensor_contexts[home].buffer)
            ggml.backend_buffer_set_usage(weight_buffer->tensor_contexts[home].buffer,
                                          GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return ok && fill(unit, weight_buffer);
}

void weights_free(struct backend_device *unit)
{
    for (struct weight_buffer *weight_buffer; (weight_buffer = unit->weight_buffers); free(weight_buffer)) {
        unit->weight_buffers = weight_buffer->next;
        tensor_context_close(&weight_buffer->tensor_contexts[0]);
        tensor_context_close(&weight_buffer->tensor_contexts[1]);
    }
}
