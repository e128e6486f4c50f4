/* Inside the folder: how llama.cpp's converter writes each of our families. */
#pragma once

#include "weights/gguf.h"

/* A config that is being made from a file. */
struct gguf_translation {
    const struct gguf_architecture *architecture;
    struct store *store;
    const struct gguf_metadata *metadata;
    const struct tensors *tensors; /* sorted by their own names */
    json_t *config, *rope;         /* the second is its rope_parameters */
};

struct gguf_architecture {
    const char *name, *model_type;
    bool (*configure)(const struct gguf_translation *t); /* after what all have; or NULL */
    const char *const *names; /* a table that comes before the usual one, or NULL */
    bool interleaves;         /* each head's rows of q and k */
    /* If this is set, the converter adds 1 to every norm but the one of this name, which may be empty. */
    const char *unshifted_norm;
    const char *mtp_layer; /* the prefix of an MTP layer's keys, if that is not numbered after the others */
};

/* Each ends with one that has no name. */
extern const struct gguf_architecture QWEN_ARCHITECTURES[], DEEPSEEK_ARCHITECTURES[];

/* NULL, with an error, if there is none. */
const struct gguf_architecture *gguf_architecture_named(const char *path, const char *name);

/* What config.json would hold, or NULL. */
json_t *gguf_make_config(const struct gguf_architecture *architecture, struct store *store,
                         const struct gguf_metadata *metadata, const struct tensors *tensors);

/* If the file's mmproj is of a kind that we know and fits the model, this makes `config` the text_config of a
 * new one, and fills the image processor's. Otherwise it gives `config` back. NULL after a failure. */
json_t *gguf_add_tower(json_t *config, const struct gguf_metadata *metadata, const struct tensors *tensors,
                       json_t *processor);

/* A table of names is a list of pairs, and then NULL. The first of a pair is llama.cpp's, within its layer if
 * it has one, and with or without its last part. An empty second is not needed, and one that starts with ^ is
 * outside the layer. This gives the pair for a name, or NULL. */
const char *const *gguf_find_pair(const char *const *pairs, const char *name);

/* Gives the tensor the key that the pair has for `name`, after the prefix. */
bool gguf_set_key(struct arena *arena, struct tensor *tensor, const char *prefix, const char *const *pair,
                  const char *name);

/* The name within its layer. `layer` is SIZE_MAX outside those. */
const char *gguf_local_name(const char *name, size_t *layer);

/* For a tensor of the mmproj, and the whole config. */
bool gguf_translate_tower_tensor(struct arena *arena, const json_t *config, struct tensor *tensor);

/* For architectures. Keys lack the architecture's prefix. */
json_t *gguf_value(const struct gguf_translation *t, const char *key);
json_int_t gguf_integer(const struct gguf_translation *t, const char *key);
json_int_t gguf_layers(const struct gguf_translation *t);
PRINTF_LIKE(2) const struct tensor *gguf_tensor(const struct gguf_translation *t, const char *format, ...);

/* Of a matrix, or 1 for NULL. */
json_int_t gguf_rows(const struct tensor *tensor);
json_int_t gguf_columns(const struct tensor *tensor);

/* Takes `members`, which may be NULL after a failure. */
bool gguf_update(json_t *object, json_t *members);

/* A small tensor's floats as a new list, or NULL after a failure. */
json_t *gguf_numbers(const struct gguf_translation *t, const struct tensor *tensor);

/* Sets the keys of `object` that the file has. `pairs` are its keys and ours, and end with NULL. */
void gguf_copy(const struct gguf_translation *t, json_t *object, const char *const *pairs);

/* For each layer, one of two words, by a list of flags in the file. NULL if it has none. */
json_t *gguf_layer_words(const struct gguf_translation *t, const char *key, const char *if_set,
                         const char *if_clear);

/* The same by whether the layer has this matrix. */
json_t *gguf_layers_with(const struct gguf_translation *t, const char *matrix, const char *if_present,
                         const char *if_absent);

#define PAIRS(...)                                                                                           \
    (const char *const[])                                                                                    \
    {                                                                                                        \
        __VA_ARGS__, NULL                                                                                    \
    }
