/* Attention in which groups of query heads share a key and a value head. */
#pragma once

#include "models/blocks/rope.h"

struct attention_block {
    size_t heads, n_kv_heads, width;
    bool input_bias, output_bias;
    bool head_norms; /* on queries and keys */
    bool wide_norms; /* the same, but over all heads at once */
    bool fused;      /* qkv_proj has the rows of all three */
    bool sinks;
    bool gated; /* q_proj also gives a gate for each head's output */
    enum attention_mask mask;
    float epsilon, scale;
    struct rope rope; /* the family sets it; a zeroed one rotates nothing */
};

struct attention_block attention_configure(const struct scope *s, const struct decoder *decoder);

/* `window` if layer_types calls the layer sliding, or without that list if it `slides`; else 0. */
size_t layer_window(const struct scope *s, size_t layer, size_t window, bool slides);

/* Scaled by the root of the heads' width. All are [tokens, heads, width]. */
yoke_array *attend(yoke_array *q, yoke_array *k, yoke_array *v, size_t window);

yoke_array *attention(const struct scope *s, const char *name, const struct attention_block *a, size_t window,
                      yoke_array *x);

/* An indexer's result, in which each index names `block` tokens. */
struct selection {
    yoke_array *indices;
    size_t block;
};

/* A sparse cache of index keys [tokens, 1, width], with an entry for every `stride` tokens. */
yoke_array *index_keys(yoke_array *keys, size_t stride);

yoke_array *sparse_attention(const struct scope *s, const char *name, const struct attention_block *a,
                             struct selection selection, yoke_array *x);
