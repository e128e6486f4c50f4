#include "weights/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"

enum { LENGTH_BYTES = 8, LARGEST_HEADER = 100 << 20 };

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
    json_t *shape = json_object_get(entry, "shape"), *offsets = json_object_get(entry, "data_offsets");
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

static json_t *read_header(int descriptor, const char *path, uint64_t file_size, uint64_t *start)
{
    uint8_t first[64] = {0};
    size_t seen = smaller(sizeof first, file_size);
    if (!file_read_at(descriptor, path, 0, first, seen) || !file_refuse_pointer(path, first, seen))
        return NULL;
    uint64_t length;
    memcpy(&length, first, LENGTH_BYTES);
    *start = LENGTH_BYTES + length;
    if (seen > LENGTH_BYTES && (length > LARGEST_HEADER || first[LENGTH_BYTES] != '{')) {
        error_set("%s is not a safetensors file", path);
        return NULL;
    }
    if (seen <= LENGTH_BYTES || *start > file_size) {
        error_set("%s is cut off: its %" PRIu64 " bytes end within the header; download or save it again",
                  path, file_size);
        return NULL;
    }
    char *text = allocate(length, 1);
    json_t *header = NULL;
    if (text && file_read_at(descriptor, path, LENGTH_BYTES, text, length))
        header = json_parse(path, text, length);
    free(text);
    return header;
}

static json_t *open_header(const char *path, uint64_t *start, uint64_t *file_size)
{
    struct stat status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        error_set_system("cannot open %s", path);
        return NULL;
    }
    *file_size = fstat(descriptor, &status) == 0 ? status.st_size : 0;
    json_t *header = read_header(descriptor, path, *file_size, start);
    close(descriptor);
    return header;
}

json_t *safetensors_metadata(const char *path)
{
    uint64_t start, size;
    json_t *header = open_header(path, &start, &size), *metadata = json_member(header, "__metadata__");
    metadata = metadata || !header ? json_incref(metadata) : json_object();
    json_decref(header);
    return metadata;
}

static const char *keep_text(struct arena *arena, const char *text)
{
    return arena_copy(arena, text, strlen(text));
}

bool safetensors_list(const char *path, struct arena *arena, struct tensors *tensors)
{
    uint64_t start = 0, size = 0;
    json_t *header = open_header(path, &start, &size), *entry;
    bool ok = header && (path = keep_text(arena, path)) &&
              reserve(&tensors->items, &tensors->capacity, tensors->count + json_object_size(header),
                      sizeof *tensors->items);
    const char *name;
    json_object_foreach(header, name, entry)
    {
        if (!ok || strcmp(name, "__metadata__") == 0)
            continue;
        const char *type = json_text(entry, "dtype");
        struct tensor *tensor = &tensors->items[tensors->count++];
        *tensor = (struct tensor){
            .name = keep_text(arena, name), .path = path, .type = keep_text(arena, type ? type : "untyped")};
        ok = tensor->name && tensor->type && read_entry(tensor, entry, start, size);
    }
    json_decref(header);
    return ok;
}

const char *tensor_key(const char *name)
{
    static const char *const prefixes[] = {"model.", "language_model.", "model."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            name += strlen(prefixes[i]);
    return name;
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct tensor *)a)->key, ((const struct tensor *)b)->key);
}

bool tensors_sort(struct tensors *tensors)
{
    struct tensor *items = tensors->items;
    for (size_t i = 0; i < tensors->count; i++)
        items[i].key = tensor_key(items[i].name);
    if (tensors->count)
        qsort(items, tensors->count, sizeof *items, compare_keys);
    for (size_t i = 1; i < tensors->count; i++)
        if (compare_keys(&items[i - 1], &items[i]) == 0)
            return failure("tensor %s is there twice: in %s and in %s", items[i].key, items[i - 1].path,
                           items[i].path);
    return true;
}

struct tensor *tensors_find(const struct tensors *tensors, const char *key)
{
    struct tensor wanted = {.key = key};
    return tensors->count ? bsearch(&wanted, tensors->items, tensors->count, sizeof wanted, compare_keys)
                          : NULL;
}

bool tensor_read(const struct tensor *tensor, uint64_t offset, void *data, size_t size)
{
    if (offset > tensor->size || size > tensor->size - offset)
        return failure("%s: a read goes beyond tensor %s", tensor->path, tensor->name);
    int descriptor = open(tensor->path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return system_failure("cannot open %s", tensor->path);
    bool ok = file_read_at(descriptor, tensor->path, tensor->offset + offset, data, size);
    close(descriptor);
    return ok;
}

bool tensor_read_floats(const struct tensor *tensor, size_t first, size_t count, float *values)
{
    size_t size = dtype_size(tensor->dtype);
    if (!tensor_read(tensor, first * size, values, count * size))
        return false;
    for (size_t i = count; i-- > 0;) /* from the end, so that widening in place loses nothing */
        values[i] = dtype_load(tensor->dtype, values, i);
    return true;
}

bool safetensors_declare(struct safetensors_writer *writer, const char *name, enum dtype dtype,
                         const struct shape *shape, uint64_t *offset)
{
    writer->header = writer->header ? writer->header : json_object();
    if (json_object_get(writer->header, name))
        return failure("two tensors cannot both be named %s", name);
    *offset = writer->size;
    writer->size += shape_items(shape) * dtype_size(dtype);
    json_t *sizes = json_array();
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
    writer->metadata = writer->metadata ? writer->metadata : json_object();
    return json_object_set_new(writer->metadata, key, json_string(text)) == 0 ||
           failure("a header's \"%s\" must be valid UTF-8", key);
}

bool safetensors_begin(struct safetensors_writer *writer, const char *path, const char *maker)
{
    bool described = safetensors_annotate(writer, "format", maker) &&
                     json_object_set(writer->header, "__metadata__", writer->metadata) == 0;
    char *text = described ? json_dumps(writer->header, JSON_COMPACT) : NULL;
    if (!text)
        return failure("cannot describe the tensors of %s", path);
    uint64_t length = round_up(strlen(text), LENGTH_BYTES);
    writer->start = LENGTH_BYTES + length;
    bool ok = draft_open(&writer->draft, path) && draft_write(&writer->draft, &length, LENGTH_BYTES) &&
              draft_write(&writer->draft, text, strlen(text)) &&
              draft_write(&writer->draft, "        ", length - strlen(text));
    free(text);
    return ok;
}

bool safetensors_write(const struct safetensors_writer *writer, uint64_t offset, const void *data,
                       size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(writer->draft.descriptor, (const char *)data + done, size - done,
                               (off_t)(writer->start + offset + done));
        if (count < 0 && errno != EINTR)
            return system_failure("cannot write %s", writer->draft.path);
        done += count > 0 ? count : 0;
    }
    return true;
}

bool safetensors_close(struct safetensors_writer *writer, bool keep)
{
    keep = writer->draft.path && draft_close(&writer->draft, keep);
    json_decref(writer->header);
    json_decref(writer->metadata);
    *writer = (struct safetensors_writer){0};
    return keep;
}
