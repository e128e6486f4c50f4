/* MLA, or multi-head latent attention. The KV cache holds one short latent and one rotary key for each token,
 * shared by all heads: queries are carried into the latent space, and results out of it. */
#pragma once

#include "models/blocks/rope.h"

struct mla_block {
    size_t heads, query_rank; /* the second is 0 if queries have one projection */
    size_t kv_lora_rank, nope_dim, rope_dim, value_dim;
    bool bias;
    struct rope rope;
};

struct mla_block mla_configure(const struct scope *s, struct decoder *decoder);
yoke_array *mla(const struct scope *s, const char *name, const struct mla_block *a, yoke_array *x);
