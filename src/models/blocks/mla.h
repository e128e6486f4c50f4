/* MLA, or multi-head latent attention. The KV cache holds one short latent and one rotary key for each token,
 * shared by all heads: queries are carried into the latent space, and results out of it. */
#pragma once

#include "models/blocks/attention.h"

struct mla_block {
    size_t heads, query_rank; /* the second is 0 if queries have one projection */
    size_t kv_lora_rank, nope_dim, rope_dim, value_dim;
    bool bias;
    float epsilon;    /* of the latent norms */
    struct rope rope; /* unless rope_dim is 0 */
};

struct mla_block mla_configure(const struct scope *s, struct decoder *decoder);
yoke_array *mla(const struct scope *s, const char *name, const struct mla_block *a, yoke_array *x);

/* Its two halves, in the attention's own scope, so that an indexer can come between them. */
struct mla_inputs {
    yoke_array *x, *q, *k;
    yoke_array *query_latent; /* after its norm; NULL if query_rank is 0 */
};

struct mla_inputs mla_project(const struct scope *s, const struct mla_block *a, yoke_array *x);
yoke_array *mla_attend(const struct scope *s, const struct mla_block *a, const struct mla_inputs *inputs,
                       struct selection selection);
