/* A model's folder as one graph. Opening reads the config and the files' headers, and no weights. */
#pragma once

#include "models/family.h"
#include "text/tokens.h"

struct model_source {
    const char *folder;
    bool random;
    const char *quantize, *exceptions; /* as policy_parse takes them */
};

struct model {
    json_t *config; /* config.json */
    const char *type, *warning;
    const char *mlx_root; /* what precedes "layers" in mlx-lm's names */
    const struct family *family;
    struct decoder decoder;
    struct checkpoint checkpoint;
    struct graph *graph;
    yoke_array **states; /* [layers + 1]: what each layer takes, and then what the head does */
    yoke_array *logits;
    struct tokens stops; /* from config.json and generation_config.json */
};

struct model *model_open(const struct model_source *source);

/* The same with the weights of a store, which it takes, and with this config. Either may be NULL for the
 * folder's own. */
struct model *model_open_with(const struct model_source *source, struct store *store, json_t *config);

void model_close(struct model *model); /* takes NULL too */

/* Equal on two machines if they would compute the same graph in the same formats. */
uint64_t model_fingerprint(const struct model *model);

/* Fails if there are more tokens than the context, or an id is outside the vocabulary. */
bool model_check_tokens(const struct model *model, const int32_t *tokens, size_t count);
