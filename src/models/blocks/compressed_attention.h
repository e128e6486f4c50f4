/* The attention of DeepSeek V4 and V4.1. One vector is both key and value, for all heads. A query sees a
 * sliding window, a sink, and entries that each stand for a group of earlier tokens, in one softmax. */
#pragma once

#include "models/blocks/attention.h"

struct compressed_attention {
    size_t heads, head_dim, query_rank, window;
    size_t groups, group_rank; /* of the output's first projection, which is block-diagonal */
    size_t index_heads, index_dim, index_count;
    float epsilon;
    struct rope plain_rope, compressed_rope; /* for layers without and with compressed entries */
};

struct compressed_attention compressed_attention_configure(const struct scope *s, struct decoder *decoder);

/* The compressor's entry [tokens, 1, width] for the group that ends at each token, before RoPE. Groups of one
 * token need no pooling. */
yoke_array *compress(const struct scope *s, const struct compressed_attention *a, struct token_pool pool,
                     bool biased, size_t width, yoke_array *x);

/* A sparse cache of such entries, with the RoPE of each group's first token. `value_dim` is 0 for index keys.
 */
yoke_array *write_entries(const struct compressed_attention *a, size_t stride, size_t value_dim,
                          yoke_array *entry);

struct compressed_inputs {
    yoke_array *x, *query_latent;
    yoke_array *q, *kv;            /* [tokens, heads or 1, head_dim], with RoPE */
    yoke_array *entries, *indices; /* the family adds a sparse cache, and an indexer's picks in it; or NULL */
};

/* The two halves of attention, in its own scope. */
struct compressed_inputs project_compressed(const struct scope *s, const struct compressed_attention *a,
                                            bool has_entries, yoke_array *x);
yoke_array *attend_compressed(const struct scope *s, const struct compressed_attention *a,
                              const struct compressed_inputs *inputs);

struct index_queries {
    yoke_array *q, *weights;
};

/* In the indexer's scope. The references also scale the scores by positive constants, which change no pick.
 */
struct index_queries project_index_queries(const struct scope *s, const struct compressed_attention *a,
                                           const struct compressed_inputs *inputs);
