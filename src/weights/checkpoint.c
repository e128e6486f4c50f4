#include "weights/checkpoint.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "hub/hub.h"
#include "weights/gguf.h"
#include "weights/quant_config.h"

static const size_t MOST_WEIGHTS = (size_t)1 << 40;
static const char INDEX[] = "model.safetensors.index.json";

/* An index is stale if it names files that are absent, while files that it does not name are there. */
static bool is_stale(const char *folder, const json_t *indexed, const json_t *present)
{
    bool lacking = false, unnamed = false;
    for (json_entry *entry = json_first(indexed); entry && !lacking; entry = json_next(entry)) {
        char *path = format_text("%s/%s", folder, json_key(entry));
        lacking = path && !file_exists(path);
        free(path);
    }
    for (json_entry *entry = json_first(present); entry; entry = json_next(entry))
        unnamed = unnamed || !json_get(indexed, json_key(entry));
    return lacking && unnamed;
}

/* `names` is used as a set. The index is followed where there is one, because some folders hold the weights
 * twice. But converters copy it unchanged beside files of their own, and then those count. */
static bool find_files(const char *folder, json_t *names)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return system_failure("cannot open the folder %s", folder);
    for (struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch("model*.safetensors", entry->d_name, 0) == 0)
            json_object_set_new(names, entry->d_name, json_true());
    closedir(listing);
    if (json_get(names, "model.safetensors")) {
        json_clear(names);
        return json_object_set_new(names, "model.safetensors", json_true()) == 0;
    }
    json_t *index = json_read_object(folder, INDEX, false), *map = json_member(index, "weight_map"), *file;
    bool ok = index;
    const char *tensor;
    json_t *indexed = json_new_object();
    json_object_foreach(map, tensor, file)
    {
        const char *name = json_string_value(file);
        if (!name || *name == '/' || strstr(name, ".."))
            ok = failure("%s/%s: the file of tensor %s is not a name in that folder", folder, INDEX, tensor);
        else
            json_object_set_new(indexed, name, json_true());
    }
    if (ok && map && !is_stale(folder, indexed, names)) {
        json_clear(names);
        json_object_update(names, indexed);
    }
    json_decref(indexed);
    json_decref(index);
    return ok &&
           (json_object_size(names) > 0 ||
            failure("%s has no model.safetensors or %s; --random-weights runs without them", folder, INDEX));
}

static bool add_side_file(const char *folder, const char *name, json_t *names)
{
    return !file_exists_in(folder, name) || json_object_set_new(names, name, json_true()) == 0;
}

bool checkpoint_open(struct checkpoint *checkpoint)
{
    if (checkpoint->random)
        return true;
    json_t *names = json_new_object();
    if (!checkpoint->store && find_files(checkpoint->folder, names) &&
        add_side_file(checkpoint->folder, HUB_MTP_FILE, names) &&
        add_side_file(checkpoint->folder, HUB_VISION_FILE, names))
        checkpoint->store = store_of_folder(checkpoint->folder, names);
    json_decref(names);
    struct store *store = checkpoint->store;
    return store &&
           (store->is_gguf ? gguf_list_store(store, &checkpoint->arena, &checkpoint->tensors, NULL)
                           : safetensors_list_store(store, &checkpoint->arena, &checkpoint->tensors)) &&
           tensors_sort(&checkpoint->tensors);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    store_close(checkpoint->store);
    free(checkpoint->tensors.items);
    arena_free(&checkpoint->arena);
    *checkpoint = (struct checkpoint){0};
}

bool checkpoint_rename(struct checkpoint *checkpoint, const char *const *pairs)
{
    for (; pairs && *pairs; pairs += 2)
        if (!tensors_rename(&checkpoint->tensors, &checkpoint->arena, pairs[0], pairs[1]))
            return false;
    return true;
}

const struct tensor *checkpoint_peek(const struct checkpoint *checkpoint, const char *name)
{
    return source_codes(&checkpoint->tensors, name);
}

static bool find_source(struct checkpoint *checkpoint, const struct weight *weight, size_t index,
                        struct quant_source *source)
{
    const char *star = strchr(weight->name, '*');
    char *name = star ? format_text("%.*s%zu%s", (int)(star - weight->name), weight->name, index, star + 1)
                      : format_text("%s", weight->name);
    if (!name)
        return false;
    size_t slabs = star ? 1 : weight_matrices(weight);
    const struct tensor *codes = checkpoint_peek(checkpoint, name);
    struct shape shape = !star && weight->stack && !(codes && codes->shape.axes == 2)
                             ? SHAPE(slabs, weight->stored_rows, weight->columns)
                             : SHAPE(slabs * weight->stored_rows, weight->columns);
    if (weight->transposed)
        shape = weight->stack ? SHAPE(slabs, weight->columns, weight->stored_rows)
                              : SHAPE(weight->columns, weight->stored_rows);
    if (weight->adapted && (!codes || !dtype_is_float(codes->dtype))) {
        error_set(codes ? "tensor %s does not hold floats" : "tensor %s is missing", name);
        free(name);
        return false;
    }
    bool ok = source_find(&checkpoint->tensors, checkpoint->quantization, name, &shape, source);
    bool has_rows =
        source->layout == LAYOUT_ROWS && source->block_rows == 1 && !source->offsets && !source->factors;
    if (ok && (weight->transposed ? !format_dtype(&source->format) : weight->interleaved && !has_rows))
        ok = failure("%s is transposed or interleaved, which is not supported in %s", name,
                     format_name(&source->format));
    source->transposed = weight->transposed;
    source->interleaved = weight->interleaved ? weight->interleaved : ok ? source->codes->interleaved : 0;
    source->format.shared_scales =
        ok && source->block_rows % BATCH_ROWS == 0 && weight->first_row % BATCH_ROWS == 0 &&
        (source->slab_rows == weight->stored_rows || weight->stored_rows % BATCH_ROWS == 0);
    if (ok && index > 0 &&
        (!format_equal(&source->format, &weight->sources[0].format) ||
         source->layout != weight->sources[0].layout))
        ok = failure("%s is not in the format of the experts before it", name);
    free(name);
    return ok;
}

static bool find_sources(struct checkpoint *checkpoint, struct weight *weight)
{
    weight->source_count = strchr(weight->name, '*') ? weight->stack : 1;
    struct quant_source *sources = arena_allocate(&checkpoint->arena, weight->source_count, sizeof *sources);
    if (!(weight->sources = sources))
        return false;
    for (size_t i = 0; i < weight->source_count; i++)
        if (!find_source(checkpoint, weight, i, &sources[i]))
            return false;
    weight->format = sources[0].format;
    return true;
}

static bool choose_random_format(struct checkpoint *checkpoint, struct weight *weight)
{
    if (checkpoint->fp4_experts && strchr(weight->name, '*'))
        return format_parse("mxfp4", &weight->format);
    return weight->sensitive || quant_config_format(checkpoint->quantization, weight);
}

static const char *keep_name(struct checkpoint *checkpoint, const char *name)
{
    return arena_copy(&checkpoint->arena, name, strlen(name));
}

struct weight *checkpoint_weight(struct checkpoint *checkpoint, const struct weight *wanted)
{
    struct shape shape =
        SHAPE(weight_matrices(wanted), larger(wanted->rows, wanted->stored_rows), wanted->columns);
    if (shape_items(&shape) > MOST_WEIGHTS) {
        error_set("%s would have shape %s, which is beyond the limit of 2^40 weights", wanted->name,
                  shape_text(&shape).text);
        return NULL;
    }
    struct weight *weight = arena_allocate(&checkpoint->arena, 1, sizeof *weight);
    if (!weight)
        return NULL;
    *weight = *wanted;
    weight->stored_rows = larger(weight->stored_rows, weight->rows);
    weight->format = format_of_floats(checkpoint->dtype);
    if (!(weight->name = keep_name(checkpoint, wanted->name)) ||
        (wanted->mlx_name && !(weight->mlx_name = keep_name(checkpoint, wanted->mlx_name))))
        return NULL;
    if (!(checkpoint->random ? choose_random_format : find_sources)(checkpoint, weight))
        return NULL;
    quant_policy_apply(&checkpoint->policy, weight, checkpoint->dtype);
    weight->next = checkpoint->weights;
    return checkpoint->weights = weight;
}

static struct shape without_ones(const struct shape *shape)
{
    struct shape kept = {0};
    for (size_t axis = 0; axis < shape->axes; axis++)
        if (shape->sizes[axis] != 1)
            kept.sizes[kept.axes++] = shape->sizes[axis];
    return kept;
}

static bool check_vector(struct tensor *tensor, const char *name, const struct vector *vector)
{
    if (!tensor)
        return failure("tensor %s is missing", name);
    tensor->used = true;
    struct shape shape = vector->shape;
    if (vector->parts)
        shape.sizes[shape.axes - 1] *= vector->parts;
    struct shape found = without_ones(&tensor->shape), wanted = without_ones(&shape);
    bool typed = vector->index_limit ? tensor->dtype == DTYPE_I32 || tensor->dtype == DTYPE_I64
                                     : dtype_is_float(tensor->dtype);
    return (shape_equal(&found, &wanted) && typed) ||
           failure("%s: tensor %s is %s %s, but config.json describes %s of shape %s", tensor->path,
                   tensor->name, tensor->type, shape_text(&tensor->shape).text,
                   vector->index_limit ? "integers" : "floats", shape_text(&shape).text);
}

struct vector *checkpoint_vector(struct checkpoint *checkpoint, const char *stored,
                                 const struct vector *wanted)
{
    struct tensor *tensor = tensors_find(&checkpoint->tensors, stored);
    struct vector *vector = arena_allocate(&checkpoint->arena, 1, sizeof *vector);
    if (!vector || (!checkpoint->random && !check_vector(tensor, stored, wanted)))
        return NULL;
    *vector = *wanted;
    vector->tensor = tensor;
    vector->next = checkpoint->vectors;
    return (vector->name = keep_name(checkpoint, wanted->name)) ? checkpoint->vectors = vector : NULL;
}

bool checkpoint_copies(struct checkpoint *checkpoint, const char *name, const char *other)
{
    const struct tensor *a = checkpoint_peek(checkpoint, name), *b = checkpoint_peek(checkpoint, other);
    char first[1 << 14], second[sizeof first];
    size_t size = a && b && a->size == b->size ? smaller(a->size, sizeof first) : 0;
    if (size == 0)
        return false;
    struct byte_regions wanted = {0};
    bool ok = tensor_want(a, 0, size, &wanted) && tensor_want(b, 0, size, &wanted) &&
              store_obtain(checkpoint->store, &wanted) && tensor_read(a, 0, first, size) &&
              tensor_read(b, 0, second, size);
    free(wanted.items);
    if (!ok)
        error_copy(checkpoint->unread);
    return ok && memcmp(first, second, size) == 0;
}

void checkpoint_skip(struct checkpoint *checkpoint, const char *pattern)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        struct tensor *tensor = &checkpoint->tensors.items[i];
        tensor->used = tensor->used || fnmatch(pattern, tensor->key, 0) == 0;
    }
}

bool checkpoint_check_used(const struct checkpoint *checkpoint)
{
    if (*checkpoint->unread)
        return failure("%s", checkpoint->unread);
    const struct tensor *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        if (!checkpoint->tensors.items[i].used && count++ == 0)
            first = &checkpoint->tensors.items[i];
    if (first)
        return failure("%s: tensor %s has no place in the model that config.json describes (%zu in all)",
                       first->path, first->name, count);
    return checkpoint->borrowed_policy || quant_policy_check(&checkpoint->policy);
}
