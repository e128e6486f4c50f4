/* Safetensors files: a JSON header that places each tensor, and then their bytes. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/shape.h"
#include "hub/store.h"
#include "weights/dtype.h"

enum { MOST_TENSORS = 1 << 21 };

struct tensor {
    const char *name, *path;
    const struct shard *shard;
    const char *type; /* as the file names it */
    enum dtype dtype;
    struct shape shape;
    uint64_t offset, size; /* bytes in the file */
    const char *key;
    bool used;

    /* Only in GGUF */
    const struct block_type *blocks; /* if it is quantised; its rows are then bytes */
    size_t interleaved;              /* the width for interleaved_row */
    enum { STORED_AS_IS, STORED_PLUS_ONE, STORED_NEGATED_EXP } change; /* which reading floats undoes */
};

struct tensors {
    struct tensor *items;
    size_t count, capacity;
};

/* "layers.0.mlp" for that name under "model.", "model.language_model." or "language_model.model.", and
 * under PEFT's prefix before those. */
const char *tensor_key(const char *name);

/* Gives each tensor its key and sorts by it. Fails if two have the same. */
bool tensors_sort(struct tensors *tensors);
bool tensors_sort_by_key(struct tensors *tensors); /* the same for keys that they have */

/* Replaces `from` with `to` in every key that has it, and sorts again. A ^ stands for a key's start. */
bool tensors_rename(struct tensors *tensors, struct arena *arena, const char *from, const char *to);
struct tensor *tensors_find(const struct tensors *tensors, const char *key);

/* Appends a file's tensors after checking that it holds them whole. Their strings live in `arena`. */
bool safetensors_list(const char *path, struct arena *arena, struct tensors *tensors);

/* The same for all of a store's files, whose headers it obtains. */
bool safetensors_list_store(struct store *store, struct arena *arena, struct tensors *tensors);

/* The header's texts by their keys, which may be none, or NULL. The caller owns the object. */
json_t *safetensors_metadata(const char *path);

/* All of a tensor, whose last axis makes a row. */
struct byte_region tensor_region(const struct tensor *tensor);

/* Appends the regions that tensor_read would read. */
bool tensor_want(const struct tensor *tensor, uint64_t offset, size_t size, struct byte_regions *wanted);

bool tensor_read(const struct tensor *tensor, uint64_t offset, void *data, size_t size);

/* Reads `count` numbers from item `first` on. The dtype is F32 to U8. */
bool tensor_read_floats(const struct tensor *tensor, size_t first, size_t count, float *values);

/* A file being written. Declare every tensor, begin, write the bytes in any order, and close. */
struct safetensors_writer {
    json_t *header, *metadata;
    uint64_t size, start; /* of all the tensors' bytes */
    bool is_private;      /* only its owner may read it */
    struct temp_file temp_file;
};

/* `offset` receives where the tensor starts among those bytes. A zeroed writer is empty. */
bool safetensors_declare(struct safetensors_writer *writer, const char *name, enum dtype dtype,
                         const struct shape *shape, uint64_t *offset);

/* Adds to the header's metadata. */
bool safetensors_annotate(struct safetensors_writer *writer, const char *key, const char *text);

/* `maker` is the header's "format", such as "mlx". */
bool safetensors_begin(struct safetensors_writer *writer, const char *path, const char *maker);

/* Any number of threads may write at once. */
bool safetensors_write(const struct safetensors_writer *writer, uint64_t offset, const void *data,
                       size_t size);

/* Frees the writer, and publishes the file if `keep`. Returns whether it was published. */
bool safetensors_close(struct safetensors_writer *writer, bool keep);
