/* A model's folder as one graph. Opening reads the config and the files' headers, and no weights. */
#pragma once

#include "models/family.h"
#include "text/tokens.h"

struct model_source {
    const char *folder;
    bool random;
    const char *quantize, *exceptions; /* as quant_policy_parse takes them */
    struct adapter *adapter;           /* may be NULL. It must outlast the model, and serves no other */
    bool is_draft_model;               /* the exceptions are another model's, and need not match */
};

/* What proposes draft tokens. It is zeroed if nothing does. */
struct speculator {
    struct model *draft_model; /* NULL for the MTP layer, whose arrays are in the model's own graph */
    /* The MTP layer's: [tokens, 2 * state_width]. A row has either the last layer's state in its first
     * half, or in its second what the MTP layer itself gave for the token before. The other half is
     * zero. */
    yoke_array *input;
    yoke_array *states, *logits;
    bool optional; /* a plan may go without it */
};

struct model {
    json_t *config, *text_config; /* config.json, and what the family reads of it */
    json_t *defaults;             /* the family's */
    json_t *generation_config;    /* NULL where the config was given */
    const char *type, *warning;
    const char *mlx_root; /* what precedes "layers" in mlx-lm's names */
    const struct family *family;
    struct decoder decoder;
    struct decoder *self; /* the family's whole struct */
    struct scope root;
    struct checkpoint checkpoint;
    struct graph *graph;
    yoke_array **states; /* [layers + 1]: what each layer takes, and then what the head does */
    yoke_array *logits;
    struct speculator speculator;
    struct tokens stops; /* from config.json and generation_config.json */
};

struct model *model_open(const struct model_source *source);

/* The same with the weights of a store, which it takes, and with this config. Either may be NULL for the
 * folder's own. */
struct model *model_open_with(const struct model_source *source, struct store *store, json_t *config);

void model_close(struct model *model); /* takes NULL too */

/* Makes the checkpoint's MTP layer the model's speculator. After a failure the model is as it was. */
bool model_add_prediction(struct model *model);

/* Makes a smaller model, which it takes, the speculator. */
void model_add_draft(struct model *model, struct model *draft_model);
void model_drop_speculator(struct model *model);

struct store *model_store(const struct model *model, size_t kind); /* NULL if it has none of that kind */

/* Equal on two machines if they would compute the same graph in the same formats. */
uint64_t model_fingerprint(const struct model *model);

/* Fails if there are more tokens than the context, or an id is outside the vocabulary. */
bool model_check_tokens(const struct model *model, const int32_t *tokens, size_t count);
