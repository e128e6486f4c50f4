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
    const char *const *names; /* pairs that come before the usual ones, and then NULL; or NULL */
    bool interleaves;         /* each head's rows of q and k */
    /* If this is set, the converter adds 1 to every norm but the one of this name, which may be empty. */
    const char *unshifted_norm;
};

/* NULL, with an error, if there is none. */
const struct gguf_architecture *gguf_architecture_named(const char *path, const char *name);

/* What config.json would hold, or NULL. */
json_t *gguf_make_config(const struct gguf_architecture *architecture, struct store *store,
                         const struct gguf_metadata *metadata, const struct tensors *tensors);

/* For architectures. Keys lack the architecture's prefix. */
json_t *gguf_value(const struct gguf_translation *t, const char *key);
json_int_t gguf_integer(const struct gguf_translation *t, const char *key);
json_int_t gguf_layers(const struct gguf_translation *t);
PRINTF_LIKE(2) const struct tensor *gguf_tensor(const struct gguf_translation *t, const char *format, ...);

/* A small tensor's floats as a new list, or NULL after a failure. */
json_t *gguf_numbers(const struct gguf_translation *t, const struct tensor *tensor);

/* Sets the keys of `object` that the file has. `pairs` are its keys and ours, and end with NULL. */
void gguf_copy(const struct gguf_translation *t, json_t *object, const char *const *pairs);

/* For each layer, one of two words, by a list of flags in the file. NULL if it has none. */
json_t *gguf_layer_words(const struct gguf_translation *t, const char *key, const char *if_set,
                         const char *if_clear);

#define PAIRS(...)                                                                                           \
    (const char *const[])                                                                                    \
    {                                                                                                        \
        __VA_ARGS__, NULL                                                                                    \
    }
