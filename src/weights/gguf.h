/* GGUF files: typed metadata and a record for each tensor, and then their bytes. */
#pragma once

#include "text/tokenizer/characters.h"
#include "weights/safetensors.h"

/* A list too long for JSON, such as the tokens. `data` points into the header. */
struct gguf_list {
    uint32_t type;
    size_t count;
    const uint8_t *data;
};

/* What the first file of a model says. */
struct gguf_metadata {
    const char *path;
    json_t *values; /* by their keys, but for the tokenizer's lists */
    struct gguf_list tokens, token_types, scores, merges;
    struct buffer header;
    json_t *mmproj, *mtp; /* the values of the sidecars, or NULL */
};

/* A sidecar's tensors have these before their names, which the model's may have too. */
#define MMPROJ_PREFIX "mmproj/"
#define MTP_PREFIX "mtp/"

/* Appends the tensors of all of a store's files, under their own names, after checking that they are whole.
 * `metadata` may be NULL. Free it after a failure too. */
bool gguf_list_store(struct store *store, struct arena *arena, struct tensors *tensors,
                     struct gguf_metadata *metadata);
void gguf_metadata_free(struct gguf_metadata *metadata);

/* These take a list's first item off. They give nothing or 0 if it has none, or another kind. */
struct span gguf_take_text(struct gguf_list *list);
double gguf_take_number(struct gguf_list *list);
