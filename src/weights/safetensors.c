#include "weights/safetensors.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"

enum { LENGTH_BYTES = 8, OPENING_BYTES = 64, LARGEST_HEADER = 100 << 20 };

static bool read_sizes(const json_t *list, size_t most, size_t *sizes)
{
    if (!json_is_array(list) || json_array_size(list) > most)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *size = json_array_get(list, i);
        if (!json_is_integer(size) || json_integer_value(size) < 0)
            return false;
        sizes[i] = json_integer_value(size);
    }
    return true;
}

static bool read_entry(struct tensor *tensor, const json_t *entry, uint64_t start, uint64_t file_size)
{
    json_t *shape = json_get(entry, "shape"), *offsets = json_get(entry, "data_offsets");
    size_t ends[2] = {0};
    if (!read_sizes(shape, MOST_AXES, tensor->shape.sizes) || json_array_size(offsets) != 2 ||
        !read_sizes(offsets, 2, ends) || ends[1] < ends[0])
        return failure("%s: tensor %s has no valid shape and offsets", tensor->path, tensor->name);
    tensor->shape.axes = json_array_size(shape);
    tensor->dtype = dtype_named(tensor->type);
    tensor->offset = start + ends[0];
    tensor->size = ends[1] - ends[0];
    if (start + ends[1] > file_size)
        return failure("%s is cut off: it has %" PRIu64 " bytes, but tensor %s ends at byte %" PRIu64
                       "; download or save it again",
                       tensor->path, file_size, tensor->name, start + ends[1]);
    if (tensor->dtype && shape_items(&tensor->shape) * dtype_size(tensor->dtype) != tensor->size)
        return failure("%s: tensor %s has %" PRIu64 " bytes, which does not fit %s %s", tensor->path,
                       tensor->name, tensor->size, tensor->type, shape_text(&tensor->shape).text);
    return true;
}

/* The start of a file: enough to tell the header's length, or a Git LFS pointer. */
static struct byte_region opening_of(const struct shard *shard)
{
    return shard_bytes(shard, (struct extent){0, smaller(OPENING_BYTES, shard->size)});
}

static bool find_header(const struct shard *shard, struct byte_region *header)
{
    uint8_t first[OPENING_BYTES] = {0};
    struct byte_region opening = opening_of(shard);
    size_t seen = region_size(&opening);
    if (!shard_read(shard, &opening, first, 0) || !file_refuse_pointer(shard->path, first, seen))
        return false;
    uint64_t length;
    memcpy(&length, first, LENGTH_BYTES);
    if (seen > LENGTH_BYTES && first[LENGTH_BYTES] != '{')
        return failure("%s is not a safetensors file", shard->path);
    if (seen > LENGTH_BYTES && length > LARGEST_HEADER)
        return failure("%s is not a safetensors file, or its header is larger than the limit of %d bytes",
                       shard->path, LARGEST_HEADER);
    if (seen <= LENGTH_BYTES || LENGTH_BYTES + length > shard->size)
        return failure("%s is cut off: its %" PRIu64
                       " bytes end within the header; download or save it again",
                       shard->path, shard->size);
    *header = shard_bytes(shard, (struct extent){LENGTH_BYTES, LENGTH_BYTES + length});
    return true;
}

static json_t *read_header(const struct shard *shard, uint64_t *start)
{
    struct byte_region region;
    if (!find_header(shard, &region))
        return NULL;
    *start = region.bytes.end;
    char *text = allocate(region_size(&region), 1);
    json_t *header = NULL;
    if (text && shard_read(shard, &region, text, 0))
        header = json_parse(shard->path, text, region_size(&region));
    free(text);
    return header;
}

static bool open_file(struct shard *shard, const char *path)
{
    *shard = (struct shard){.path = path};
    bool ok = shard_pin(shard, false);
    shard->size = shard->file.status.st_size;
    return ok;
}

json_t *safetensors_metadata(const char *path)
{
    struct shard shard;
    uint64_t start;
    json_t *header = open_file(&shard, path) ? read_header(&shard, &start) : NULL;
    json_t *metadata = json_member(header, "__metadata__");
    metadata = metadata || !header ? json_incref(metadata) : json_new_object();
    json_decref(header);
    return metadata;
}

static const char *keep_text(struct arena *arena, const char *text)
{
    return arena_copy(arena, text, strlen(text));
}

static bool list_shard(const struct shard *shard, struct arena *arena, struct tensors *tensors)
{
    uint64_t start = 0;
    json_t *header = read_header(shard, &start), *entry;
    bool ok = header &&
              (tensors->count + json_object_size(header) <= MOST_TENSORS ||
               failure("%s brings the model beyond the limit of %d tensors", shard->path, MOST_TENSORS)) &&
              reserve(&tensors->items, &tensors->capacity, tensors->count + json_object_size(header),
                      sizeof *tensors->items);
    const char *name;
    json_object_foreach(header, name, entry)
    {
        if (!ok || strcmp(name, "__metadata__") == 0)
            continue;
        const char *type = json_text(entry, "dtype");
        struct tensor *tensor = &tensors->items[tensors->count++];
        *tensor = (struct tensor){.name = keep_text(arena, name),
                                  .path = shard->path,
                                  .shard = shard,
                                  .type = keep_text(arena, type ? type : "untyped")};
        ok = tensor->name && tensor->type && read_entry(tensor, entry, start, shard->size);
    }
    json_decref(header);
    return ok;
}

bool safetensors_list(const char *path, struct arena *arena, struct tensors *tensors)
{
    struct shard *shard = arena_allocate(arena, 1, sizeof *shard);
    return shard && (path = keep_text(arena, path)) && open_file(shard, path) &&
           list_shard(shard, arena, tensors);
}

/* In two waves, since a header's length is in its file. */
static bool obtain_headers(struct store *store)
{
    struct byte_regions wanted = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < store->count; i++) {
        struct byte_region opening = opening_of(&store->shards[i]);
        ok = regions_add(&wanted, &opening);
    }
    ok = ok && store_obtain(store, &wanted);
    for (size_t i = 0; ok && i < store->count; i++) {
        struct byte_region header;
        ok = store->shards[i].whole ||
             (find_header(&store->shards[i], &header) && regions_add(&wanted, &header));
    }
    ok = ok && store_obtain(store, &wanted);
    free(wanted.items);
    return ok;
}

bool safetensors_list_store(struct store *store, struct arena *arena, struct tensors *tensors)
{
    bool ok = obtain_headers(store);
    for (size_t i = 0; ok && i < store->count; i++)
        ok = list_shard(&store->shards[i], arena, tensors);
    return ok;
}

const char *tensor_key(const char *name)
{
    static const char *const prefixes[] = {"base_model.model.", "model.", "language_model.", "text_model.",
                                           "model."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (text_starts_with(name, prefixes[i]))
            name += strlen(prefixes[i]);
    return name;
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct tensor *)a)->key, ((const struct tensor *)b)->key);
}

bool tensors_sort_by_key(struct tensors *tensors)
{
    struct tensor *items = tensors->items;
    if (tensors->count)
        qsort(items, tensors->count, sizeof *items, compare_keys);
    for (size_t i = 1; i < tensors->count; i++)
        if (compare_keys(&items[i - 1], &items[i]) == 0)
            return failure("tensor %s is there twice: in %s and in %s", items[i].key, items[i - 1].path,
                           items[i].path);
    return true;
}

bool tensors_sort(struct tensors *tensors)
{
    for (size_t i = 0; i < tensors->count; i++)
        tensors->items[i].key = tensor_key(tensors->items[i].name);
    return tensors_sort_by_key(tensors);
}

bool tensors_rename(struct tensors *tensors, struct arena *arena, const char *from, const char *to)
{
    bool anchored = *from == '^', changed = false;
    from += anchored;
    for (size_t i = 0; i < tensors->count; i++) {
        const char *key = tensors->items[i].key, *found = strstr(key, from);
        if (!found || (anchored && found != key))
            continue;
        size_t size = strlen(key) + strlen(to) + 1;
        char *renamed = arena_allocate(arena, size, 1);
        if (!renamed)
            return false;
        snprintf(renamed, size, "%.*s%s%s", (int)(found - key), key, to, found + strlen(from));
        tensors->items[i].key = renamed;
        changed = true;
    }
    return !changed || tensors_sort_by_key(tensors);
}

struct tensor *tensors_find(const struct tensors *tensors, const char *key)
{
    struct tensor wanted = {.key = key};
    return tensors->count ? bsearch(&wanted, tensors->items, tensors->count, sizeof wanted, compare_keys)
                          : NULL;
}

struct byte_region tensor_region(const struct tensor *tensor)
{
    uint64_t stride =
        tensor->dtype ? shape_back(&tensor->shape, 1) * dtype_size(tensor->dtype) : tensor->size;
    return (struct byte_region){.shard = tensor->shard->number,
                                .start = tensor->offset,
                                .stride = stride,
                                .rows = {0, stride ? tensor->size / stride : 0},
                                .bytes = {0, stride}};
}

bool tensor_want(const struct tensor *tensor, uint64_t offset, size_t size, struct byte_regions *wanted)
{
    struct byte_region all = tensor_region(tensor);
    return regions_add_clipped(wanted, &all, (struct extent){all.start + offset, all.start + offset + size});
}

bool tensor_read(const struct tensor *tensor, uint64_t offset, void *data, size_t size)
{
    if (offset > tensor->size || size > tensor->size - offset)
        return failure("%s: a read goes beyond tensor %s", tensor->path, tensor->name);
    struct extent extent = {tensor->offset + offset, tensor->offset + offset + size};
    struct byte_region all = tensor_region(tensor), parts[CLIPPED_PARTS];
    bool ok = true;
    for (size_t i = 0, count = region_clip(&all, extent, parts); ok && i < count; i++)
        ok = shard_read(tensor->shard, &parts[i],
                        (char *)data + (region_hull(&parts[i]).first - extent.first), all.stride);
    return ok;
}

bool tensor_read_floats(const struct tensor *tensor, size_t first, size_t count, float *values)
{
    size_t size = dtype_size(tensor->dtype);
    if (!tensor_read(tensor, first * size, values, count * size))
        return false;
    for (size_t i = count; i-- > 0;) /* from the end, so that widening in place loses nothing */
        values[i] = dtype_load(tensor->dtype, values, i);
    for (size_t i = 0; tensor->change && i < count; i++)
        values[i] = tensor->change == STORED_PLUS_ONE ? values[i] - 1 : logf(-values[i]);
    return true;
}

bool safetensors_declare(struct safetensors_writer *writer, const char *name, enum dtype dtype,
                         const struct shape *shape, uint64_t *offset)
{
    writer->header = writer->header ? writer->header : json_new_object();
    if (json_get(writer->header, name))
        return failure("two tensors cannot both be named %s", name);
    *offset = writer->size;
    writer->size += shape_items(shape) * dtype_size(dtype);
    json_t *sizes = json_new_array();
    bool ok = true;
    for (size_t axis = 0; axis < shape->axes; axis++)
        ok = ok && json_array_append_new(sizes, json_integer((json_int_t)shape->sizes[axis])) == 0;
    json_t *entry = json_pack("{s:s, s:o, s:[I,I]}", "dtype", dtype_name(dtype), "shape", sizes,
                              "data_offsets", (json_int_t)*offset, (json_int_t)writer->size);
    return (json_object_set_new(writer->header, name, entry) == 0 && ok) ||
           failure("cannot describe tensor %s", name);
}

bool safetensors_annotate(struct safetensors_writer *writer, const char *key, const char *text)
{
    writer->metadata = writer->metadata ? writer->metadata : json_new_object();
    return json_object_set_new(writer->metadata, key, json_of_text(text)) == 0 ||
           failure("a header's \"%s\" must be valid UTF-8", key);
}

bool safetensors_begin(struct safetensors_writer *writer, const char *path, const char *maker)
{
    bool described = safetensors_annotate(writer, "format", maker) &&
                     json_object_set(writer->header, "__metadata__", writer->metadata) == 0;
    char *text = described ? json_dumps(writer->header, JSON_COMPACT) : NULL;
    if (!text)
        return failure("out of memory for the header of %s", path);
    uint64_t length = round_up(strlen(text), LENGTH_BYTES);
    writer->start = LENGTH_BYTES + length;
    bool ok = (writer->is_private ? temp_file_open_private : temp_file_open)(&writer->temp_file, path) &&
              temp_file_write(&writer->temp_file, &length, LENGTH_BYTES) &&
              temp_file_write(&writer->temp_file, text, strlen(text)) &&
              temp_file_write(&writer->temp_file, "        ", length - strlen(text));
    free(text);
    return ok;
}

bool safetensors_write(const struct safetensors_writer *writer, uint64_t offset, const void *data,
                       size_t size)
{
    for (size_t done = 0; done < size;) {
        size_t piece = smaller(size - done, 1 << 30); /* macOS refuses 2 GiB and more */
        ssize_t count = pwrite(writer->temp_file.file.descriptor, (const char *)data + done, piece,
                               (off_t)(writer->start + offset + done));
        if (count < 0 && errno != EINTR)
            return system_failure("cannot write %s", writer->temp_file.path);
        done += count > 0 ? count : 0;
    }
    return true;
}

bool safetensors_close(struct safetensors_writer *writer, bool keep)
{
    keep = writer->temp_file.path && temp_file_close(&writer->temp_file, keep);
    json_decref(writer->header);
    json_decref(writer->metadata);
    *writer = (struct safetensors_writer){0};
    return keep;
}
