#include "engine/kv/kv_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "engine/kv/kv_transfer.h"
#include "models/fingerprint.h"

/* Only a file with images has the later version. */
static const char FORMAT[] = "yoke prompt cache", VERSION[] = "1", IMAGES_VERSION[] = "2";

/* An entry of the tensor "images". */
struct stored_image {
    uint64_t first, end, rows, columns, tile_rows, tile_columns;
    uint8_t digest[IMAGE_DIGEST_BYTES];
};

/* A tensor moves in blocks of whole rows, each with a checksum, so that nothing damaged reaches a cache. */
enum { BLOCK_BYTES = 4 << 20, CHECKSUM_BYTES = 16 };

/* A tensor as it should be in the file. */
struct kv_file_tensor {
    char name[48];
    enum dtype dtype;
    struct shape shape;
    const yoke_array *array; /* whose cache it is, from this position on */
    size_t position;
    uint64_t offset, checksums; /* where its bytes and their checksums are */
};

static size_t row_bytes(const struct kv_file_tensor *entry)
{
    return dtype_size(entry->dtype) * (entry->array ? entry->shape.sizes[1] * entry->shape.sizes[2] : 1);
}

static size_t block_rows(const struct kv_file_tensor *entry)
{
    return larger(BLOCK_BYTES / row_bytes(entry), 1);
}

static size_t block_count(const struct kv_file_tensor *entry)
{
    return divide_up(entry->shape.sizes[0], block_rows(entry));
}

struct kv_file_block {
    size_t first_row, rows;
    size_t start, size; /* in the tensor's bytes */
};

static struct kv_file_block block_of(const struct kv_file_tensor *entry, size_t index)
{
    size_t first = index * block_rows(entry),
           rows = smaller(block_rows(entry), entry->shape.sizes[0] - first);
    return (struct kv_file_block){first, rows, first * row_bytes(entry), rows * row_bytes(entry)};
}

static struct kv_file_tensor checksums_of(const struct kv_file_tensor *entry)
{
    struct kv_file_tensor checksums = {.dtype = DTYPE_U8, .shape = SHAPE(block_count(entry), CHECKSUM_BYTES)};
    snprintf(checksums.name, sizeof checksums.name, "%.37s.checksums", entry->name);
    return checksums;
}

static bool compute_checksum(const void *data, size_t size, uint8_t checksum[CHECKSUM_BYTES])
{
    return (sodium_init() >= 0 && crypto_generichash(checksum, CHECKSUM_BYTES, data, size, NULL, 0) == 0) ||
           failure("cannot start libsodium");
}

struct kv_file_tensors {
    struct kv_file_tensor *items;
    size_t count, capacity;
};

/* Names the last entry, such as layers.3.attention. A layer's second of a kind is layers.3.attention.2. */
static void name_cache(const struct kv_file_tensors *entries, size_t layer)
{
    struct kv_file_tensor *entry = &entries->items[entries->count - 1];
    enum operation operation = entry->array->operation;
    size_t length = (size_t)snprintf(entry->name, sizeof entry->name, "layers.%zu.%s", layer,
                                     operation == OP_KV_WRITE        ? "attention"
                                     : operation == OP_CAUSAL_CONV1D ? "convolution"
                                                                     : operation_of(entry->array)->name);
    unsigned char number = 1;
    for (const struct kv_file_tensor *other = entries->items; other < entry; other++)
        number += strncmp(other->name, entry->name, length) == 0;
    if (number > 1)
        snprintf(entry->name + length, sizeof entry->name - length, ".%d", number);
}

/* The model's caches after so many tokens. The caller frees the items, also after a failure. */
static bool list_caches(const struct worker *worker, size_t tokens, struct kv_file_tensors *entries)
{
    const struct model *model = worker->model;
    for (size_t i = 0, layer = 0; i < model->logits->index; i++) {
        const yoke_array *array = model->graph->arrays[i];
        bool attends = array->operation == OP_KV_WRITE;
        size_t position = attends ? window_start(tokens, array->kv_cache.window) : 0;
        size_t rows = attends ? entries_of(array, position, tokens - position) : 1;
        if (cache_heads(array) == 0 || rows == 0)
            continue;
        if (!reserve(&entries->items, &entries->capacity, entries->count + 1, sizeof *entries->items))
            return false;
        while (model->states[layer + 1]->index < i)
            layer++;
        struct kv_file_tensor *entry = &entries->items[entries->count++];
        *entry = (struct kv_file_tensor){
            .dtype = DTYPE_U8,
            .shape = SHAPE(rows, cache_heads(array), device_record_bytes(worker->device, array)),
            .array = array,
            .position = position};
        name_cache(entries, layer);
    }
    return true;
}

/* What a cache depends on beside its tokens, as the header has it. */
struct origin {
    char config[17], weights[17];
    struct buffer flags;
};

/* The caller frees the flags, also after a failure. */
static bool find_origin(const struct worker_settings *settings, const struct model *model,
                        struct origin *origin)
{
    struct identity identity;
    struct buffer *flags = &origin->flags;
    if (!model_identify(model, &identity))
        return false;
    snprintf(origin->config, sizeof origin->config, "%016" PRIx64, identity.config);
    snprintf(origin->weights, sizeof origin->weights, "%016" PRIx64, identity.weights);
    if (settings->quantize)
        buffer_print(flags, " --quantize %s", settings->quantize);
    if (settings->exceptions)
        buffer_print(flags, " --quantize-except %s", settings->exceptions);
    if (model->root.adapter)
        buffer_append_text(flags, " --adapter-path");
    if (settings->kv_bits && (settings->kv_bits != 16 || settings->precise))
        buffer_print(flags, " --kv-bits %zu", settings->kv_bits);
    if (settings->precise)
        buffer_append_text(flags, " --precise");
    if (settings->random)
        buffer_append_text(flags, " --random-weights");
    if (flags->size)
        buffer_remove_front(flags, 1);
    return buffer_append(flags, "", 0);
}

static bool is_prompt_file(const char *path)
{
    json_t *metadata = safetensors_metadata(path);
    bool is = json_text_is(metadata, "format", FORMAT);
    json_decref(metadata);
    return is;
}

bool kv_file_probe(const char *path)
{
    struct temp_file temp_file;
    if (!file_check_replaceable(path, is_prompt_file, "a prompt cache") ||
        !temp_file_open_private(&temp_file, path))
        return false;
    temp_file_close(&temp_file, false);
    return true;
}

static bool write_metadata(struct safetensors_writer *writer, const struct worker_settings *settings,
                           const struct model *model, bool has_images)
{
    struct origin origin = {0};
    bool ok = find_origin(settings, model, &origin) &&
              safetensors_annotate(writer, "version", has_images ? IMAGES_VERSION : VERSION) &&
              safetensors_annotate(writer, "config", origin.config) &&
              safetensors_annotate(writer, "weights", origin.weights) &&
              safetensors_annotate(writer, "flags", origin.flags.data);
    if (ok) /* a folder's name need not be UTF-8, and the file is good without it */
        safetensors_annotate(writer, "model", settings->model);
    buffer_free(&origin.flags);
    return ok;
}

static bool declare(struct safetensors_writer *writer, struct kv_file_tensor *entry)
{
    struct kv_file_tensor checksums = checksums_of(entry);
    return safetensors_declare(writer, entry->name, entry->dtype, &entry->shape, &entry->offset) &&
           safetensors_declare(writer, checksums.name, checksums.dtype, &checksums.shape, &entry->checksums);
}

static bool write_block(const struct safetensors_writer *writer, const struct kv_file_tensor *entry,
                        size_t index, const void *data)
{
    struct kv_file_block block = block_of(entry, index);
    uint8_t checksum[CHECKSUM_BYTES];
    return compute_checksum(data, block.size, checksum) &&
           safetensors_write(writer, entry->offset + block.start, data, block.size) &&
           safetensors_write(writer, entry->checksums + index * sizeof checksum, checksum, sizeof checksum);
}

static bool write_whole(const struct safetensors_writer *writer, const struct kv_file_tensor *entry,
                        const void *data)
{
    for (size_t i = 0; i < block_count(entry); i++)
        if (!write_block(writer, entry, i, (const char *)data + block_of(entry, i).start))
            return false;
    return true;
}

static bool write_cache(const struct safetensors_writer *writer, const struct kv_file_tensor *entry,
                        struct kv_transfer *transfer, const struct sequence *sequence)
{
    void *records = allocate(block_of(entry, 0).size, 1);
    bool ok = records;
    for (size_t i = 0; ok && i < block_count(entry); i++) {
        struct kv_file_block block = block_of(entry, i);
        ok = (!atomic_load(&transfer->scheduler->interrupted) || failure("interrupted")) &&
             kv_transfer_read(transfer, sequence, entry->array, entry->position + block.first_row, block.rows,
                              records) &&
             write_block(writer, entry, i, records);
    }
    free(records);
    return ok;
}

static bool write_images(const struct safetensors_writer *writer, const struct kv_file_tensor *entry,
                         const struct image_spans *spans)
{
    struct stored_image *stored = allocate(spans->count, sizeof *stored);
    for (size_t i = 0; stored && i < spans->count; i++) {
        const struct image *image = &spans->items[i].image;
        stored[i] = (struct stored_image){spans->items[i].first, spans->items[i].end,
                                          image->rows,           image->columns,
                                          image->tile_rows,      .tile_columns = image->tile_columns};
        memcpy(stored[i].digest, image->digest, sizeof image->digest);
    }
    bool ok = stored && write_whole(writer, entry, stored);
    free(stored);
    return ok;
}

bool kv_file_save(const char *path, const char *note, const struct worker_settings *settings,
                  struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct worker *worker = &executor_leader(scheduler->executor)->worker;
    struct kv_file_tensor tokens = {.name = "tokens", .dtype = DTYPE_I32, .shape = SHAPE(sequence->sent)};
    struct kv_file_tensor text = {.name = "note", .dtype = DTYPE_U8, .shape = SHAPE(strlen(note))};
    size_t image_count = sequence->images.count;
    struct kv_file_tensor images = {
        .name = "images", .dtype = DTYPE_U8, .shape = SHAPE(image_count * sizeof(struct stored_image))};
    struct kv_file_tensors entries = {0};
    struct safetensors_writer writer = {.is_private = true};
    struct kv_transfer transfer;
    bool ok = kv_transfer_create(&transfer, scheduler) && kv_transfer_open(&transfer) &&
              list_caches(worker, sequence->sent, &entries) &&
              write_metadata(&writer, settings, worker->model, image_count) && declare(&writer, &tokens) &&
              (!image_count || declare(&writer, &images));
    for (size_t i = 0; ok && i < entries.count; i++)
        ok = declare(&writer, &entries.items[i]);
    ok = ok && declare(&writer, &text) && kv_file_probe(path) && safetensors_begin(&writer, path, FORMAT) &&
         write_whole(&writer, &tokens, sequence->tokens.ids) && write_whole(&writer, &text, note) &&
         write_images(&writer, &images, &sequence->images);
    for (size_t i = 0; ok && i < entries.count; i++)
        ok = write_cache(&writer, &entries.items[i], &transfer, sequence);
    free(entries.items);
    ok = kv_transfer_close(&transfer, ok);
    kv_transfer_free(&transfer);
    return safetensors_close(&writer, ok);
}

#define damaged(file, format, ...)                                                                           \
    failure("%s is damaged: " format "; save the prompt again", (file)->path, __VA_ARGS__)

static bool find_tensor(const struct kv_file *file, const struct kv_file_tensor *entry, uint64_t *offset)
{
    const struct tensor *tensor = tensors_find(&file->tensors, entry->name);
    if (!tensor || tensor->dtype != entry->dtype || !shape_equal(&tensor->shape, &entry->shape))
        return damaged(file, "it has no tensor %s of %s %s", entry->name, dtype_name(entry->dtype),
                       shape_text(&entry->shape).text);
    *offset = tensor->offset;
    return true;
}

static bool locate(const struct kv_file *file, struct kv_file_tensor *entry)
{
    struct kv_file_tensor checksums = checksums_of(entry);
    return find_tensor(file, entry, &entry->offset) && find_tensor(file, &checksums, &entry->checksums);
}

static bool read_block(const struct kv_file *file, const struct kv_file_tensor *entry, size_t index,
                       void *data)
{
    struct kv_file_block block = block_of(entry, index);
    uint8_t stored[CHECKSUM_BYTES], found[CHECKSUM_BYTES];
    return file_read_at(file->descriptor, file->path, entry->offset + block.start, data, block.size) &&
           file_read_at(file->descriptor, file->path, entry->checksums + index * sizeof stored, stored,
                        sizeof stored) &&
           compute_checksum(data, block.size, found) &&
           (memcmp(stored, found, sizeof stored) == 0 ||
            damaged(file, "tensor %s does not match its checksum", entry->name));
}

/* A tensor of one axis and any length, with a zero after it. */
static const void *read_whole(struct kv_file *file, struct kv_file_tensor entry, size_t *count)
{
    const struct tensor *tensor = tensors_find(&file->tensors, entry.name);
    *count = tensor ? tensor->size / dtype_size(entry.dtype) : 0;
    entry.shape = SHAPE(*count);
    char *data = locate(file, &entry) ? arena_allocate(&file->arena, *count + 1, row_bytes(&entry)) : NULL;
    for (size_t i = 0; data && i < block_count(&entry); i++)
        if (!read_block(file, &entry, i, data + block_of(&entry, i).start))
            return NULL;
    return data;
}

static bool check_format(const struct kv_file *file)
{
    static const char *const keys[] = {"config", "weights", "flags"};
    const char *version = json_text(file->metadata, "version");
    if (!json_text_is(file->metadata, "format", FORMAT) || !version)
        return failure("%s is not a prompt cache of yoke's; make one with `yoke cache_prompt`", file->path);
    if (strcmp(version, VERSION) != 0 && strcmp(version, IMAGES_VERSION) != 0)
        return failure("%s is a prompt cache of version %.20s, but yoke " YOKE_VERSION
                       " reads up to version %s; update yoke, or save the prompt again",
                       file->path, version, IMAGES_VERSION);
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!json_text(file->metadata, keys[i]))
            return damaged(file, "its header lacks \"%s\"", keys[i]);
    return true;
}

static bool read_images(struct kv_file *file)
{
    size_t size;
    const struct stored_image *stored =
        read_whole(file, (struct kv_file_tensor){.name = "images", .dtype = DTYPE_U8}, &size);
    struct image_spans *spans = &file->images;
    if (!stored ||
        !(spans->items = arena_allocate(&file->arena, size / sizeof *stored, sizeof *spans->items)))
        return false;
    for (size_t end = 0; spans->count < size / sizeof *stored; end = stored++->end) {
        if (stored->first < end || stored->end <= stored->first || stored->end > file->token_count)
            return damaged(file, "its image %zu is not among its tokens", spans->count + 1);
        struct image_span *span = &spans->items[spans->count++];
        *span = (struct image_span){stored->first,
                                    stored->end,
                                    {.rows = stored->rows,
                                     .columns = stored->columns,
                                     .tile_rows = stored->tile_rows,
                                     .tile_columns = stored->tile_columns}};
        memcpy(span->image.digest, stored->digest, sizeof stored->digest);
    }
    return true;
}

bool kv_file_open(struct kv_file *file, const char *path)
{
    /* It stays open, because a new file may take its name while the model loads. */
    *file = (struct kv_file){.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return system_failure("cannot open %s", path);
    if (!S_ISREG(status.st_mode))
        return failure("%s is no plain file, and so no prompt cache", path);
    size_t note_size;
    bool ok = (file->path = arena_copy(&file->arena, path, strlen(path))) &&
              (file->metadata = safetensors_metadata(path)) && check_format(file) &&
              safetensors_list(path, &file->arena, &file->tensors) && tensors_sort(&file->tensors) &&
              (file->tokens = read_whole(file, (struct kv_file_tensor){.name = "tokens", .dtype = DTYPE_I32},
                                         &file->token_count)) &&
              (file->note = read_whole(file, (struct kv_file_tensor){.name = "note", .dtype = DTYPE_U8},
                                       &note_size)) &&
              (json_text_is(file->metadata, "version", VERSION) || read_images(file));
    file->model = json_text(file->metadata, "model");
    return ok;
}

void kv_file_close(struct kv_file *file)
{
    if (file->descriptor >= 0)
        close(file->descriptor);
    json_decref(file->metadata);
    free(file->tensors.items);
    arena_free(&file->arena);
}

static const char *or_defaults(const char *flags)
{
    return *flags ? flags : "the default settings";
}

static bool check_same(const struct kv_file *file, const char *key, const char *hash, const char *what)
{
    return json_text_is(file->metadata, key, hash) ||
           failure("%s was saved from another model, %s: %s", file->path,
                   file->model ? file->model : "which it does not name", what);
}

bool kv_file_check(const struct kv_file *file, const struct worker_settings *settings,
                   const struct model *model)
{
    struct origin origin = {0};
    const char *flags = json_text(file->metadata, "flags");
    bool ok = find_origin(settings, model, &origin) &&
              check_same(file, "config", origin.config, "config.json differs") &&
              (strcmp(flags, origin.flags.data) == 0 ||
               failure("%s was saved with %s, but this run has %s", file->path, or_defaults(flags),
                       or_defaults(origin.flags.data))) &&
              check_same(file, "weights", origin.weights, "the weights differ");
    buffer_free(&origin.flags);
    return ok;
}

static bool read_cache(const struct kv_file *file, const struct kv_file_tensor *entry,
                       struct kv_transfer *transfer, const struct sequence *sequence)
{
    void *records = allocate(block_of(entry, 0).size, 1);
    bool ok = records;
    for (size_t i = 0; ok && i < block_count(entry); i++) {
        struct kv_file_block block = block_of(entry, i);
        ok = read_block(file, entry, i, records) &&
             kv_transfer_write(transfer, sequence, entry->array, entry->position + block.first_row,
                               block.rows, records);
    }
    free(records);
    return ok;
}

bool kv_file_restore(const struct kv_file *file, struct scheduler *scheduler, struct sequence *sequence)
{
    struct kv_file_tensors entries = {0};
    struct kv_transfer transfer;
    bool ok = kv_transfer_create(&transfer, scheduler) && kv_transfer_open(&transfer) &&
              list_caches(&executor_leader(scheduler->executor)->worker, file->token_count, &entries);
    for (size_t i = 0; ok && i < entries.count; i++)
        ok = locate(file, &entries.items[i]);
    ok = ok && scheduler_assume(scheduler, sequence, kv_file_prompt(file));
    for (size_t i = 0; ok && i < entries.count; i++)
        ok = read_cache(file, &entries.items[i], &transfer, sequence);
    if (!ok)
        scheduler_submit(scheduler, sequence, (struct prompt){.tokens = file->tokens}, 0);
    free(entries.items);
    ok = kv_transfer_close(&transfer, ok);
    kv_transfer_free(&transfer);
    return ok;
}
