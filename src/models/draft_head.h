/* A draft head proposes tokens from the model's hidden states, as an MTP layer does, but has a folder of its
 * own. It joins the model's graph, and so shares the embedding and the LM head, and is split as they are. */
#pragma once

#include "models/model.h"

struct draft_head {
    json_t *config;   /* as its folder has it */
    json_t *settings; /* the same in transformers' terms, at one level */
    struct checkpoint checkpoint;
};

/* The config of what --draft-model names, which may be Mistral's params.json. The caller owns it. */
json_t *draft_read_config(const char *folder);

bool is_draft_head(const json_t *config);

/* Makes it the model's speculator. Takes the store, which is NULL for the folder's own files. After a failure
 * the model can only be closed. */
bool model_add_draft_head(struct model *model, const struct model_source *source, struct store *store,
                          json_t *config);

void draft_head_free(struct draft_head *head); /* takes NULL too */

struct draft_family {
    bool (*recognises)(const json_t *config);
    json_t *(*settings)(const json_t *config);
    const char *const *renames; /* as a family's */
    const char *file;           /* of its weights, unless they have transformers' names */
    void (*record)(const struct scope *s, struct model *model); /* fills the model's speculator */
};

extern const struct draft_family DFLASH, MISTRAL_EAGLE;

/* For those: the head's sizes, which must suit the model, and its two ends, which it may have copies of. */
struct decoder draft_configure(const struct scope *s, const struct model *model);
yoke_array *draft_embed(const struct scope *s, const struct model *model);
yoke_array *draft_logits(const struct scope *s, const struct model *model, yoke_array *x);
