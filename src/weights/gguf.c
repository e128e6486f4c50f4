#include "weights/gguf.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "weights/block_types.h"

enum { LARGEST_HEADER = 128 << 20, MOST_KEYS = 1 << 16, LONGEST_NAME = 256, LONGEST_JSON_LIST = 1 << 12 };
enum { MOST_DIMENSIONS = 4, USUAL_ALIGNMENT = 32 };

/* A header does not say how long it is, so it is read in pieces that grow within these sizes. */
enum { FIRST_PIECE = 16 << 10, LARGEST_PIECE = 4 << 20 };

enum gguf_value { U8, I8, U16, I16, U32, I32, F32, BOOLEAN, TEXT, LIST, U64, I64, F64, VALUE_TYPES };

static const uint8_t VALUE_BYTES[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, [U64] = 8, 8, 8};

struct header_reader {
    struct store *store;
    const struct shard *shard;
    struct buffer bytes; /* the file's first ones */
    size_t offset;
};

static bool cut_off(const struct shard *shard, const char *what)
{
    return failure("%s is cut off: its %" PRIu64 " bytes end within %.300s; download it again", shard->path,
                   shard->size, what);
}

static bool read_piece(struct header_reader *reader)
{
    size_t have = reader->bytes.size, size = smaller(larger(have, FIRST_PIECE), LARGEST_PIECE);
    struct byte_region piece =
        shard_bytes(reader->shard, (struct extent){have, smaller(have + size, reader->shard->size)});
    return (reader->shard->whole || store_obtain(reader->store, &(struct byte_regions){&piece, 1, 1})) &&
           buffer_extend(&reader->bytes, region_size(&piece)) &&
           shard_read(reader->shard, &piece, reader->bytes.data + have, 0);
}

/* Gives the next bytes, which move when more are read. */
static const uint8_t *take(struct header_reader *reader, uint64_t size)
{
    bool ok = size <= reader->shard->size - reader->offset || cut_off(reader->shard, "the header");
    ok = ok &&
         (reader->offset + size <= LARGEST_HEADER ||
          failure("%s has a header beyond the limit of %d MiB", reader->shard->path, LARGEST_HEADER >> 20));
    while (ok && reader->bytes.size < reader->offset + size)
        ok = read_piece(reader);
    return ok ? (const uint8_t *)reader->bytes.data + (reader->offset += size) - size : NULL;
}

static bool take_number(struct header_reader *reader, size_t size, uint64_t *number)
{
    const uint8_t *bytes = take(reader, size);
    *number = 0;
    return bytes && memcpy(number, bytes, size);
}

static bool take_name(struct header_reader *reader, char name[static LONGEST_NAME + 1])
{
    uint64_t size;
    const uint8_t *bytes = take_number(reader, 8, &size) ? take(reader, size) : NULL;
    if (!bytes)
        return false;
    bool plain = size <= LONGEST_NAME;
    for (size_t i = 0; plain && i < size; i++)
        plain = (name[i] = (char)bytes[i]) >= ' ' && bytes[i] < 0x7f;
    name[plain ? size : 0] = '\0';
    return plain ||
           failure("%s is damaged: a name is not ASCII of up to %d bytes", reader->shard->path, LONGEST_NAME);
}

/* Checks that the values are there. */
static bool skip_values(struct header_reader *reader, const char *key, uint64_t type, uint64_t count)
{
    if (type >= VALUE_TYPES || type == LIST)
        return failure("%s: the key %s has values of type %" PRIu64 ", which is not supported",
                       reader->shard->path, key, type);
    if (type != TEXT)
        return take(reader, smaller(count, SIZE_MAX / 8) * VALUE_BYTES[type]);
    for (uint64_t size; count > 0; count--)
        if (!take_number(reader, 8, &size) || !take(reader, size))
            return false;
    return true;
}

struct span gguf_take_text(struct gguf_list *list)
{
    uint64_t size;
    if (list->type != TEXT || list->count == 0)
        return (struct span){"", 0};
    memcpy(&size, list->data, sizeof size);
    list->count--;
    list->data += sizeof size + size;
    return (struct span){(const char *)list->data - size, size};
}

double gguf_take_number(struct gguf_list *list)
{
    uint64_t bits = 0;
    double real;
    size_t size = VALUE_BYTES[list->type], unused = 64 - 8 * size;
    if (size == 0 || list->count == 0)
        return 0;
    memcpy(&bits, list->data, size);
    memcpy(&real, &bits, sizeof real);
    list->count--;
    list->data += size;
    bool is_signed = list->type == I8 || list->type == I16 || list->type == I32 || list->type == I64;
    return list->type == F64   ? real
           : list->type == F32 ? float_from_bits((uint32_t)bits)
           : is_signed         ? (double)((int64_t)(bits << unused) >> unused)
                               : (double)bits;
}

static json_t *take_json(struct gguf_list *list)
{
    if (list->type == TEXT) {
        struct span text = gguf_take_text(list);
        return json_of_bytes(text.data, text.size);
    }
    int64_t whole = -1; /* the multipliers of n-gram hashes need all their bits */
    if ((list->type == U64 || list->type == I64) && list->count)
        memcpy(&whole, list->data, sizeof whole);
    double number = gguf_take_number(list);
    if (whole >= 0)
        return json_integer(whole);
    bool is_real = list->type == F32 || list->type == F64 || fabs(number) > 0x1p53;
    return list->type == BOOLEAN ? json_boolean(number != 0)
           : !isfinite(number)   ? json_null()
           : is_real             ? json_real(number)
                                 : json_integer((json_int_t)number);
}

static json_t *json_of_list(struct gguf_list list)
{
    json_t *items = json_new_array();
    while (list.count > 0)
        json_array_append_new(items, take_json(&list));
    return items;
}

static const char *const LONG_LISTS[] = {"tokenizer.ggml.tokens", "tokenizer.ggml.token_type",
                                         "tokenizer.ggml.scores", "tokenizer.ggml.merges"};

/* What one file says. The long lists get their `data` once the header has stopped moving. */
struct gguf_file {
    json_t *values;
    struct gguf_list lists[COUNT_OF(LONG_LISTS)];
    size_t starts[COUNT_OF(LONG_LISTS)];
    size_t listed; /* items in the JSON's lists */
};

static bool read_value(struct header_reader *reader, struct gguf_file *file)
{
    char key[LONGEST_NAME + 1];
    uint64_t type, count = 1;
    if (!take_name(reader, key) || !take_number(reader, 4, &type))
        return false;
    bool is_list = type == LIST;
    if (is_list && !(take_number(reader, 4, &type) && take_number(reader, 8, &count)))
        return false;
    size_t start = reader->offset;
    if (!skip_values(reader, key, type, count))
        return false;
    struct gguf_list list = {type, count, (const uint8_t *)reader->bytes.data + start};
    for (size_t i = 0; i < COUNT_OF(LONG_LISTS); i++)
        if (strcmp(key, LONG_LISTS[i]) == 0) {
            file->lists[i] = list;
            file->starts[i] = start;
            return true;
        }
    if (count > LONGEST_JSON_LIST ||
        (file->listed += count) > JSON_MOST_VALUES / 8) /* no setting is that long */
        return true;
    return json_object_set_new(file->values, key, is_list ? json_of_list(list) : take_json(&list)) == 0 ||
           failure("out of memory for the metadata of %s", reader->shard->path);
}

/* Those that yoke does not read are known so that an error can name them. */
static const char *name_of_type(uint64_t number)
{
    static const char *const names[] = {
        [9] = "Q8_1", [15] = "Q8_K",  [24] = "I8", "I16",         [27] = "I64",
        "F64",        [34] = "TQ1_0", "TQ2_0",     [41] = "Q1_0", "Q2_0"};
    return number < COUNT_OF(names) && names[number] ? names[number] : "unknown";
}

/* A quantised tensor becomes rows of bytes. */
static bool settle_type(struct tensor *tensor, uint64_t number)
{
    const struct block_type *blocks = tensor->blocks = block_type_numbered(number);
    tensor->dtype = blocks         ? DTYPE_U8
                    : number == 0  ? DTYPE_F32
                    : number == 1  ? DTYPE_F16
                    : number == 26 ? DTYPE_I32
                    : number == 30 ? DTYPE_BF16
                    : number == 43 ? DTYPE_E4M3
                                   : DTYPE_OTHER;
    if (!tensor->dtype)
        return failure("%s: tensor %s has type %" PRIu64 " (%s), which is not supported", tensor->path,
                       tensor->name, number, name_of_type(number));
    tensor->type = blocks ? blocks->name : dtype_name(tensor->dtype);
    size_t *columns = &tensor->shape.sizes[tensor->shape.axes - 1];
    if (blocks && *columns % blocks->items)
        return failure("%s is damaged: the rows of tensor %s are no whole blocks of %s", tensor->path,
                       tensor->name, blocks->name);
    *columns = blocks ? *columns / blocks->items * blocks->bytes : *columns;
    tensor->size = dtype_size(tensor->dtype);
    for (size_t axis = 0; axis < tensor->shape.axes; axis++)
        if (__builtin_mul_overflow(tensor->size, tensor->shape.sizes[axis], &tensor->size) ||
            tensor->size == 0)
            return failure("%s is damaged: tensor %s has the shape %s", tensor->path, tensor->name,
                           shape_text(&tensor->shape).text);
    return true;
}

static bool read_tensor(struct header_reader *reader, const char *prefix, struct arena *arena,
                        struct tensors *tensors)
{
    char name[sizeof MMPROJ_PREFIX + LONGEST_NAME];
    uint64_t axes, type;
    if (!take_name(reader, stpcpy(name, prefix)) || !take_number(reader, 4, &axes) ||
        !reserve(&tensors->items, &tensors->capacity, tensors->count + 1, sizeof *tensors->items))
        return false;
    if (axes == 0 || axes > MOST_DIMENSIONS)
        return failure("%s is damaged: tensor %s has %" PRIu64 " dimensions", reader->shard->path, name,
                       axes);
    struct tensor *tensor = &tensors->items[tensors->count++];
    *tensor = (struct tensor){arena_copy(arena, name, strlen(name)), reader->shard->path, reader->shard,
                              .shape.axes = axes};
    for (uint64_t size; axes > 0; tensor->shape.sizes[--axes] = size) /* the columns come first */
        if (!take_number(reader, 8, &size))
            return false;
    return tensor->name && take_number(reader, 4, &type) && take_number(reader, 8, &tensor->offset) &&
           settle_type(tensor, type);
}

/* Offsets count from the header's aligned end. */
static bool place_tensors(const struct header_reader *reader, const json_t *values, struct tensor *tensors,
                          size_t count)
{
    const struct shard *shard = reader->shard;
    const json_t *given = json_member(values, "general.alignment");
    uint64_t alignment = given ? (uint64_t)json_integer_value(given) : USUAL_ALIGNMENT;
    if (alignment == 0 || alignment > UINT32_MAX || alignment & (alignment - 1))
        return failure("%s is damaged: general.alignment is no power of two", shard->path);
    uint64_t start = round_up(reader->offset, alignment), room = shard->size - smaller(start, shard->size);
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].size > room || tensors[i].offset > room - tensors[i].size)
            return cut_off(shard, tensors[i].name);
        tensors[i].offset += start;
    }
    return true;
}

static bool check_opening(struct header_reader *reader)
{
    const char *path = reader->shard->path;
    uint64_t version;
    const uint8_t *magic = take(reader, 4);
    if (!magic || !file_refuse_pointer(path, magic, reader->bytes.size))
        return false;
    if (memcmp(magic, "GGUF", 4) != 0)
        return failure("%s is not a GGUF file", path);
    if (!take_number(reader, 4, &version))
        return false;
    if (version && version % (1 << 24) == 0)
        return failure("%s is a big-endian GGUF file, which is not supported", path);
    return version == 2 || version == 3 ||
           failure("%s has version %" PRIu64 " of GGUF, but yoke reads 2 and 3", path, version);
}

static bool check_part(const struct header_reader *reader, const json_t *values)
{
    size_t parts = reader->store->count - reader->store->sidecars;
    json_int_t count = json_integer_value(json_member(values, "split.count"));
    json_int_t number = json_integer_value(json_member(values, "split.no"));
    return ((size_t)number == reader->shard->number && larger(count, 1) == parts) ||
           failure("%s holds part %lld of %lld, but its name makes it part %zu of %zu; parts are named like "
                   "NAME-00001-of-00009.gguf",
                   reader->shard->path, number % INT32_MAX + 1, count ? count : 1,
                   (size_t)reader->shard->number + 1, parts);
}

static bool is_sidecar(const struct header_reader *reader)
{
    return reader->shard->number >= reader->store->count - reader->store->sidecars;
}

static bool is_mmproj(const json_t *values)
{
    return json_text_is(values, "general.architecture", "clip");
}

static bool read_file(struct header_reader *reader, struct gguf_file *file, struct arena *arena,
                      struct tensors *tensors)
{
    uint64_t tensor_count, key_count;
    size_t first = tensors->count;
    if (!check_opening(reader) || !take_number(reader, 8, &tensor_count) ||
        !take_number(reader, 8, &key_count))
        return false;
    if (tensor_count > MOST_TENSORS - first || key_count > MOST_KEYS)
        return failure("%s is beyond the limits of %d tensors and %d keys", reader->shard->path, MOST_TENSORS,
                       MOST_KEYS);
    bool ok = true;
    for (size_t i = 0; ok && i < key_count; i++)
        ok = read_value(reader, file);
    const char *prefix = !is_sidecar(reader) ? "" : is_mmproj(file->values) ? MMPROJ_PREFIX : MTP_PREFIX;
    for (size_t i = 0; ok && i < tensor_count; i++)
        ok = read_tensor(reader, prefix, arena, tensors);
    return ok && (is_sidecar(reader) || check_part(reader, file->values)) &&
           (tensor_count == 0 || place_tensors(reader, file->values, tensors->items + first, tensor_count));
}

bool gguf_list_store(struct store *store, struct arena *arena, struct tensors *tensors,
                     struct gguf_metadata *metadata)
{
    bool ok = true;
    for (size_t i = 0; ok && i < store->count; i++) {
        struct header_reader reader = {store, .shard = &store->shards[i]};
        struct gguf_file file = {.values = json_new_object()};
        ok = read_file(&reader, &file, arena, tensors);
        json_t **kept = !ok || !metadata || !is_sidecar(&reader) ? NULL
                        : is_mmproj(file.values)                 ? &metadata->mmproj
                                                                 : &metadata->mtp;
        if (kept && !*kept)
            *kept = json_incref(file.values);
        if (!ok || i > 0 || !metadata) {
            buffer_free(&reader.bytes);
            json_decref(file.values);
            continue;
        }
        for (size_t list = 0; list < COUNT_OF(LONG_LISTS); list++)
            file.lists[list].data = (const uint8_t *)reader.bytes.data + file.starts[list];
        *metadata =
            (struct gguf_metadata){reader.shard->path, file.values,   file.lists[0],         file.lists[1],
                                   file.lists[2],      file.lists[3], .header = reader.bytes};
    }
    return ok;
}

void gguf_metadata_free(struct gguf_metadata *metadata)
{
    json_decref(metadata->values);
    json_decref(metadata->mmproj);
    json_decref(metadata->mtp);
    buffer_free(&metadata->header);
}
