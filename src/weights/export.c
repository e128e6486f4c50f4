#include "weights/export.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "hub/hub.h"
#include "weights/fused_dtype.h"

static const uint64_t SHARD_BYTES = (uint64_t)5 << 30;

static const size_t MTP_SHARD = SIZE_MAX;

enum { CODES, SCALES, BIASES, FACTORS, PARTS, LONGEST_NAME = 512 };

/* A vector, or a matrix with its companions. Two weights fill one matrix if each is a part of its rows. */
struct item {
    const struct vector *vector;
    struct weight *weights[2];
    char name[LONGEST_NAME];
    size_t rows;  /* of each matrix */
    size_t shard; /* or MTP_SHARD */
    uint64_t size, offsets[PARTS];
    uint64_t stride; /* from expert to expert, if each has its own tensors */
};

struct exporter {
    const struct export_settings *settings;
    struct checkpoint *checkpoint;
    struct item *items;
    size_t count, capacity, shards;
    bool has_mtp_file;
    uint64_t done, total;
    struct safetensors_writer writer;
    json_t *index;
    char file[64];
    const struct item *item; /* these two are being written */
    const struct weight *weight;
};

static bool is_end(const struct weight *weight)
{
    return strcmp(weight->name, "embed_tokens") == 0 || strcmp(weight->name, "lm_head") == 0;
}

static bool dialect_holds(const struct export_settings *settings, const struct weight *weight)
{
    const struct format *format = &weight->format;
    if (!weight->mlx_name)
        return false;
    if (settings->modelopt)
        return format->group == 16 && format->factored && !is_end(weight);
    if (format->code == CODE_UNSIGNED)
        return format->offset != OFFSET_POINT && dtype_is_float(format->scale) &&
               (format->group == 32 || format->group == 64 || format->group == 128) &&
               weight->columns % format->group == 0;
    if (format->code == CODE_E2M1 && format->group == 16) /* only MLX's experts take a tensor scale */
        return format->scale == DTYPE_E4M3 && (!format->factored || weight->stack);
    return format->group == 32 && format->scale == DTYPE_E8M0 && !format->factored && !format->shared_scales;
}

/* An adapted matrix is quantised only if that is asked for, since the rounding may outweigh the adapter. */
static bool choose_format(const struct exporter *exporter, struct weight *weight)
{
    const struct export_settings *settings = exporter->settings;
    struct checkpoint *checkpoint = exporter->checkpoint;
    const struct format *stored = &weight->sources[0].format;
    enum dtype floats = format_dtype(stored), dtype = settings->dtype;
    if (!dtype || (floats == DTYPE_F32 && weight->sensitive))
        dtype = floats ? floats : checkpoint->dtype;
    weight->format = *stored;
    bool may_stay =
        !floats && !settings->dequantize && !weight->low_rank.down && dialect_holds(settings, weight);
    struct format unchanged = weight->format = may_stay ? *stored : format_of_floats(dtype);
    quant_policy_apply(&checkpoint->policy, weight, dtype);
    if (!format_equal(&weight->format, &unchanged))
        weight->format.factored &= settings->modelopt;
    if (!dialect_holds(settings, weight))
        weight->format = unchanged;
    if (!weight->low_rank.down || !format_dtype(&weight->format) || settings->dtype)
        return true;
    bool ok = widen_for_adapter(weight, settings->pool, &dtype);
    weight->format = format_of_floats(dtype);
    return ok;
}

static void name_item(const struct exporter *exporter, struct item *item, const struct tensor *source,
                      const char *key)
{
    const char *root = exporter->settings->mlx_root;
    int length = (int)strlen(root);
    if (exporter->settings->modelopt) {
        root = source->name;
        length = (int)(tensor_key(source->name) - source->name);
    } else if (text_starts_with(key, "lm_head")) {
        length = text_starts_with(root, "model.") ? 0 : length - (int)strlen("model.");
    }
    snprintf(item->name, sizeof item->name, "%.*s%s", length, root, key);
}

static struct item *add_item(struct exporter *exporter)
{
    if (!reserve(&exporter->items, &exporter->capacity, exporter->count + 1, sizeof *exporter->items))
        return NULL;
    return memset(&exporter->items[exporter->count++], 0, sizeof *exporter->items);
}

/* An MTP layer asks for the final norm again. */
static bool is_repeated(const struct vector *vector)
{
    const struct vector *earlier = vector->next;
    while (earlier && earlier->tensor != vector->tensor)
        earlier = earlier->next;
    return earlier;
}

static struct item *find_other_part(const struct exporter *exporter, const struct weight *weight)
{
    for (size_t i = exporter->count; weight->rows < weight->stored_rows && i-- > 0;)
        if (strcmp(exporter->items[i].weights[0]->name, weight->name) == 0)
            return &exporter->items[i];
    return NULL;
}

static bool list_items(struct exporter *exporter)
{
    const struct export_settings *settings = exporter->settings;
    struct item *item = NULL;
    size_t shard = settings->modelopt ? 0 : MTP_SHARD;
    for (struct weight *weight = exporter->checkpoint->weights; weight; weight = weight->next) {
        shard = weight == settings->last_weight ? 0 : shard;
        if (!choose_format(exporter, weight))
            return false;
        bool as_stored = (exporter->settings->modelopt && !weight->transposed && !weight->interleaved) ||
                         !weight->mlx_name;
        if (as_stored && (item = find_other_part(exporter, weight))) {
            item->weights[1] = weight;
            if (weight->format.bits > item->weights[0]->format.bits)
                item->weights[0]->format = weight->format;
            weight->format = item->weights[0]->format;
            continue;
        }
        if (!(item = add_item(exporter)))
            return false;
        item->shard = shard;
        item->weights[0] = weight;
        item->rows = as_stored ? weight->stored_rows : weight->rows;
        item->size = weight_matrices(weight) * weight_matrix_bytes(weight) / weight->rows * item->rows;
        name_item(exporter, item, weight->sources[0].codes, as_stored ? weight->name : weight->mlx_name);
    }
    shard = MTP_SHARD;
    for (const struct vector *vector = exporter->checkpoint->vectors; vector; vector = vector->next) {
        shard = vector == settings->last_vector ? 0 : shard;
        if (shard && is_repeated(vector))
            continue;
        if (!(item = add_item(exporter)))
            return false;
        item->shard = settings->modelopt ? 0 : shard;
        item->vector = vector;
        item->size = vector->tensor->size;
        name_item(exporter, item, vector->tensor, vector->name);
    }
    uint64_t filled = 0;
    exporter->shards = 1;
    for (size_t i = exporter->count; i-- > 0;) { /* the lists are latest first */
        item = &exporter->items[i];
        exporter->total += item->size;
        exporter->has_mtp_file |= item->shard == MTP_SHARD;
        if (item->shard == MTP_SHARD)
            continue;
        if (filled > 0 && filled + item->size > SHARD_BYTES) {
            exporter->shards++;
            filled = 0;
        }
        item->shard = exporter->shards - 1;
        filled += item->size;
    }
    return true;
}

static bool declare(struct exporter *exporter, const char *name, const char *suffix, enum dtype dtype,
                    struct shape shape, uint64_t *offset)
{
    char full[LONGEST_NAME + 32];
    snprintf(full, sizeof full, "%s%s", name, suffix);
    json_object_set_new(exporter->index, full, json_of_text(exporter->file));
    return safetensors_declare(&exporter->writer, full, dtype, &shape, offset);
}

/* Declares the tensors of a lone matrix, or of a whole stack if `stack` is not 0. */
static bool declare_parts(struct exporter *exporter, const struct item *item, const char *name, size_t stack,
                          size_t rows, uint64_t offsets[PARTS])
{
    static const char *const mlx[] = {".weight", ".scales", ".biases", ".global_scale"};
    static const char *const modelopt[] = {".weight", ".weight_scale", "", ".weight_scale_2"};
    static const char *const modelopt_stack[] = {"", "_weight_scale", "", "_weight_scale_2"};
    const struct weight *weight = item->weights[0];
    const struct format *format = &weight->format;
    bool foreign = exporter->settings->modelopt;
    const char *const *suffixes = !foreign ? mlx : stack ? modelopt_stack : modelopt;
    enum dtype codes = format_dtype(format) ? format_dtype(format) : foreign ? DTYPE_U8 : DTYPE_U32;
    enum dtype scales = foreign || dtype_is_float(format->scale) ? format->scale : DTYPE_U8;
    size_t width = format_code_bytes(format, weight->columns) / dtype_size(codes),
           groups = format_groups(format, weight->columns);
    struct shape grouped = stack ? SHAPE(stack, rows, groups) : SHAPE(rows, groups);
    struct shape factors = !stack ? (struct shape){0} : item->weights[1] ? SHAPE(stack, 2) : SHAPE(stack);
    bool bare = weight->sensitive && strcmp(weight->sources[0].codes->key, weight->name) == 0;
    return declare(exporter, name, bare ? "" : suffixes[CODES], codes,
                   stack ? SHAPE(stack, rows, width) : SHAPE(rows, width), &offsets[CODES]) &&
           (!groups || declare(exporter, name, suffixes[SCALES], scales, grouped, &offsets[SCALES])) &&
           (!format->offset ||
            declare(exporter, name, suffixes[BIASES], scales, grouped, &offsets[BIASES])) &&
           (!format->factored ||
            declare(exporter, name, suffixes[FACTORS], DTYPE_F32, factors, &offsets[FACTORS]));
}

/* Some vectors steer exponentials or choices, and stay in F32 as they do in mlx-lm. */
static enum dtype vector_dtype(const struct exporter *exporter, const struct vector *vector)
{
    bool delicate = strstr(vector->name, "A_log") || strstr(vector->name, "correction_bias") ||
                    strstr(vector->name, "residual_gate");
    if (vector->index_limit)
        return DTYPE_I32;
    return exporter->settings->dtype && !delicate ? exporter->settings->dtype : vector->tensor->dtype;
}

static struct shape vector_shape(const struct exporter *exporter, const struct vector *vector)
{
    if (exporter->settings->shifts_norms && strstr(vector->name, "conv1d.weight"))
        return SHAPE(vector->shape.sizes[0], vector->shape.sizes[1], 1);
    return vector->parts ? vector->shape : vector->tensor->shape;
}

static bool declare_item(struct exporter *exporter, struct item *item)
{
    if (item->vector)
        return declare(exporter, item->name, "", vector_dtype(exporter, item->vector),
                       vector_shape(exporter, item->vector), item->offsets);
    const struct weight *weight = item->weights[0];
    const char *star = strchr(item->name, '*');
    if (!star && !weight->mlx_name)
        return declare_parts(exporter, item, item->name, 0, weight_matrices(weight) * item->rows,
                             item->offsets);
    if (!star)
        return declare_parts(exporter, item, item->name, weight->stack, item->rows, item->offsets);
    for (size_t expert = 0; expert < weight->stack; expert++) {
        char name[LONGEST_NAME];
        uint64_t later[PARTS], before = exporter->writer.size;
        snprintf(name, sizeof name, "%.*s%zu%s", (int)(star - item->name), item->name, expert, star + 1);
        if (!declare_parts(exporter, item, name, 0, item->rows, expert ? later : item->offsets))
            return false;
        item->stride = exporter->writer.size - before;
    }
    return true;
}

/* Writes `count` of a part's entries from entry `first` of a matrix on, where each matrix has `entries`. */
static bool write_part(const struct exporter *exporter, size_t part, size_t matrix, size_t entries,
                       size_t first, size_t count, size_t size, const void *data)
{
    const struct item *item = exporter->item;
    uint64_t start = item->offsets[part] + matrix * (item->stride ? item->stride : entries * size);
    return safetensors_write(&exporter->writer, start + first * size, data, count * size);
}

/* MLX has no symmetric integers, but a power of two times a scale is an exact bias. */
static uint8_t *biases_of_middle(const struct rows *rows)
{
    const struct format *format = &rows->format;
    size_t count = rows->count * format_groups(format, rows->columns);
    uint8_t *biases = allocate(count, dtype_size(format->scale));
    for (size_t i = 0; biases && i < count; i++)
        dtype_store(format->scale, biases, i,
                    -dtype_load(format->scale, rows->scales, i) * (float)(1 << (format->bits - 1)));
    return biases;
}

static bool write_rows(void *context, size_t matrix, size_t first, const struct rows *rows)
{
    const struct exporter *exporter = context;
    const struct item *item = exporter->item;
    const struct format *format = &rows->format;
    size_t row = first + (item->weights[1] ? exporter->weight->first_row : 0),
           halves = item->weights[1] ? 2 : 1;
    size_t scale_bytes = format_scale_bytes(format, rows->columns);
    float factor = rows->factors[0] * (exporter->settings->modelopt ? 1 : 1 / nvfp4_factor(1));
    uint8_t *made = format->offset == OFFSET_MIDDLE ? biases_of_middle(rows) : NULL;
    bool ok = (made || format->offset != OFFSET_MIDDLE) &&
              write_part(exporter, CODES, matrix, item->rows, row, rows->count,
                         format_code_bytes(format, rows->columns), rows->codes) &&
              write_part(exporter, SCALES, matrix, item->rows, row, rows->count, scale_bytes, rows->scales) &&
              write_part(exporter, BIASES, matrix, item->rows, row, rows->count,
                         format->offset ? scale_bytes : 0, made ? made : rows->offsets) &&
              (first > 0 || !format->factored ||
               write_part(exporter, FACTORS, matrix, halves, row > 0, 1, sizeof factor, &factor));
    free(made);
    return ok;
}

static bool write_vector(const struct exporter *exporter, const struct item *item)
{
    enum dtype dtype = vector_dtype(exporter, item->vector);
    size_t count = shape_items(&item->vector->shape);
    float *values = allocate(count, sizeof *values);
    bool ok = values && vector_read(item->vector, values);
    for (size_t i = 0; ok && i < count; i++) {
        if (dtype == DTYPE_I32)
            memcpy(&values[i], &(int32_t){(int32_t)values[i]}, sizeof *values);
        else
            dtype_store(dtype, values, i,
                        exporter->settings->shifts_norms ? values[i] + item->vector->stored_less : values[i]);
    }
    ok = ok && safetensors_write(&exporter->writer, item->offsets[0], values, count * dtype_size(dtype));
    free(values);
    return ok;
}

static bool write_item(struct exporter *exporter, const struct item *item)
{
    const struct export_settings *settings = exporter->settings;
    bool ok = item->vector ? write_vector(exporter, item)
                           : settings->progress(settings->context, exporter->done, exporter->total);
    exporter->item = item;
    for (size_t i = 0; ok && i < COUNT_OF(item->weights) && (exporter->weight = item->weights[i]); i++) {
        ok = weight_fold(item->weights[i], settings->pool) &&
             weight_stream(exporter->weight, settings->pool, write_rows, exporter);
        weight_unfold(item->weights[i]);
    }
    exporter->done += item->size;
    return ok;
}

static bool write_shard(struct exporter *exporter, size_t shard, uint64_t *size)
{
    if (shard == MTP_SHARD)
        snprintf(exporter->file, sizeof exporter->file, HUB_MTP_FILE);
    else if (exporter->shards == 1)
        snprintf(exporter->file, sizeof exporter->file, "model.safetensors");
    else
        snprintf(exporter->file, sizeof exporter->file, "model-%05zu-of-%05zu.safetensors", shard + 1,
                 exporter->shards);
    char *path = format_text("%s/%s", exporter->settings->folder, exporter->file);
    bool ok = path;
    for (size_t i = exporter->count; ok && i-- > 0;)
        ok = exporter->items[i].shard != shard || declare_item(exporter, &exporter->items[i]);
    ok = ok && safetensors_begin(&exporter->writer, path, exporter->settings->modelopt ? "pt" : "mlx");
    for (size_t i = exporter->count; ok && i-- > 0;)
        ok = exporter->items[i].shard != shard || write_item(exporter, &exporter->items[i]);
    *size += exporter->writer.size;
    free(path);
    return safetensors_close(&exporter->writer, ok);
}

static json_t *mlx_scheme(const struct format *format)
{
    return json_pack("{s:I, s:I, s:s}", "group_size", (json_int_t)format->group, "bits",
                     (json_int_t)format->bits, "mode",
                     format->code == CODE_UNSIGNED ? "affine" : format_name(format));
}

/* The largest quantised matrix gives the general scheme, and others that differ are listed. */
static void describe(const struct exporter *exporter, json_t *quantization)
{
    const struct item *largest = NULL;
    for (const struct item *item = exporter->items; item < exporter->items + exporter->count; item++)
        if (!item->vector && !format_dtype(&item->weights[0]->format) &&
            (!largest || is_end(largest->weights[0]) ||
             (item->size > largest->size && !is_end(item->weights[0]))))
            largest = item;
    if (!largest)
        return;
    bool modelopt = exporter->settings->modelopt;
    json_t *general = modelopt ? json_pack("{s:s, s:s, s:i, s:[]}", "quant_method", "modelopt", "quant_algo",
                                           "NVFP4", "group_size", 16, "ignore")
                               : mlx_scheme(&largest->weights[0]->format);
    json_object_update(quantization, general);
    for (size_t i = exporter->count; i-- > 0;) {
        const struct item *item = &exporter->items[i];
        const struct format *format = item->vector ? NULL : &item->weights[0]->format;
        json_t *scheme = format && !modelopt && !format_dtype(format) ? mlx_scheme(format) : NULL;
        if (format && modelopt && format_dtype(format))
            json_array_append_new(json_get(quantization, "ignore"), json_of_text(item->name));
        if (scheme && format->factored)
            json_object_set_new(scheme, "global_scale", json_true());
        if (scheme && !json_equal(scheme, general))
            json_object_set(quantization, item->name, scheme);
        json_decref(scheme);
    }
    json_decref(general);
}

bool export_checkpoint(struct checkpoint *checkpoint, const struct export_settings *settings,
                       json_t *quantization)
{
    struct exporter exporter = {.settings = settings, .checkpoint = checkpoint, .index = json_new_object()};
    uint64_t size = 0;
    bool ok = list_items(&exporter);
    for (size_t shard = 0; ok && shard < exporter.shards; shard++)
        ok = write_shard(&exporter, shard, &size);
    if (ok) {
        describe(&exporter, quantization);
        json_t *index = json_pack("{s:{s:I}, s:O}", "metadata", "total_size", (json_int_t)size, "weight_map",
                                  exporter.index);
        ok = json_write(settings->folder, "model.safetensors.index.json", index);
        json_decref(index);
    }
    ok = ok && (!exporter.has_mtp_file || write_shard(&exporter, MTP_SHARD, &size));
    json_decref(exporter.index);
    free(exporter.items);
    return ok;
}
