/* A model's folder as one graph. Opening reads the config and the files' headers, and no weights. */
#pragma once

#include <stdatomic.h>

#include "models/pooling.h"
#include "models/vision/tower.h"
#include "text/tokens.h"

struct model_source {
    const char *folder;
    bool random;
    const char *quantize, *exceptions; /* as quant_policy_parse takes them */
    struct adapter *adapter;           /* may be NULL. It must outlast the model, and serves no other */
    bool is_draft_model;               /* the exceptions are another model's, and need not match */
};

enum { MOST_SELECTOR_CANDIDATES = 20 };

/* A draft head that proposes all but the first of a block of tokens at once. */
struct block_draft {
    size_t size; /* 0 for any other speculator */
    int32_t mask_token;
    /* DFlash2 picks a path through so many of each position's likeliest tokens, or this is 0. A candidate
     * gains the sum of its row of the second table, times the row of the first for the token before, times
     * the items that end the position's state. The tables stay on disk. */
    size_t candidates;
    const struct weight *predecessors, *successors;
};

/* What proposes draft tokens. It is zeroed if nothing does. */
struct speculator {
    struct model *draft_model; /* NULL for the others, whose arrays are in the model's own graph */
    struct draft_head *head;   /* or NULL */
    struct block_draft block;
    /* The MTP layer's or EAGLE's: [tokens, 2 * state_width]. A row has either the last layer's state in its
     * first half, or in its second what the speculator itself gave for the token before. The other half is
     * zero. A block draft's: [tokens, state_width + 1], a state and 0, or in the block zeros and 1. */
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
    struct pooling pooling;
    struct scope root;
    struct checkpoint checkpoint;
    struct weight *last_weight; /* these two are the latest in its lists that are not the speculator's */
    struct vector *last_vector;
    struct graph *graph;
    yoke_array **states; /* [layers + 1]: what each layer takes, and then what the head does */
    yoke_array *logits;
    struct speculator speculator;
    struct tokens stops; /* from config.json and generation_config.json */

    const struct tower_family *tower_family; /* NULL unless the config has a vision tower that we know */
    /* On rank 0; see models/images.h. Any thread may read these. */
    struct tower *tower;
    atomic_size_t most_image_tokens; /* for one image; 0 if it takes none */
    const char *_Atomic text_only_reason;
};

struct model *model_open(const struct model_source *source);

/* The same with the weights of a store, which it takes, and with this config. Either may be NULL for the
 * folder's own. */
struct model *model_open_with(const struct model_source *source, struct store *store, json_t *config);

void model_close(struct model *model); /* takes NULL too */

/* Adds to its warning, and gives the part that was added. The text is NULL after a failure. */
const char *model_warn(struct model *model, const char *text);

/* For speculators. The first records an MTP layer's input, and gives the state that it goes on from. */
yoke_array *model_prediction_input(struct model *model);
const struct weight *model_lm_head(const struct model *model);

/* Widens the last state by the outputs of these layers, which so reach rank 0 from any stage. */
void model_tap_layers(struct model *model, const size_t *layers, size_t count);

/* Opens a checkpoint, in the formats that either config states. The second fails for a tensor that was left
 * over. */
bool model_open_checkpoint(struct checkpoint *checkpoint, const struct model_source *source,
                           const json_t *text_config, const json_t *config);
bool model_check_used(struct checkpoint *checkpoint);

/* Makes a smaller model, which it takes, the speculator. That may be NULL after a failure. */
bool model_add_draft(struct model *model, struct model *draft_model);
void model_drop_speculator(struct model *model);

struct store *model_store(const struct model *model, size_t kind); /* NULL if it has none of that kind */

/* Equal on two machines if they would compute the same graph in the same formats. */
uint64_t model_fingerprint(const struct model *model);

/* Fails for an embedding model or a reranker. */
bool model_check_generates(const struct model *model);

/* Fails if there are more tokens than the context, or an id is outside the vocabulary. */
bool model_check_tokens(const struct model *model, const int32_t *tokens, size_t count);
