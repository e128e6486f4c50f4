/* Multi-head latent attention. The cache holds one short latent and one rotary key for each token, shared by
 * all heads: queries are carried into the latent space, and results out of it. */
#pragma once

#include "models/blocks/rope.h"

struct latent_attention_block {
    size_t heads, query_rank; /* the second is 0 if queries have one projection */
    size_t latent_width, plain_width, rotary_width, value_width;
    bool bias;
    struct rope rope;
};

struct latent_attention_block latent_attention_configure(const struct scope *s, struct decoder *decoder);
yoke_array *latent_attention(const struct scope *s, const char *name, const struct latent_attention_block *a,
                             yoke_array *x);
