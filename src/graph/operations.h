/* The operations that a graph records. Shapes are in comments, where "tokens" is a first axis of DIM_TOKENS,
 * which is never the only one. */
#pragma once

#include "graph/graph.h"

yoke_array *yoke_numbers(struct graph *graph, struct shape shape, const float *numbers); /* copies them */
yoke_array *yoke_scalar(struct graph *graph, float number);
yoke_array *yoke_vector(struct graph *graph, const struct vector *vector);
yoke_array *yoke_positions(struct graph *graph);                    /* [tokens, 1] */
yoke_array *yoke_token_ids(struct graph *graph, size_t vocabulary); /* [tokens, 1]; for the first stage */
yoke_array *yoke_embed(struct graph *graph, const struct weight *weight); /* [tokens, columns] */

/* [tokens, pairs]: for each pair the position id of its axis, or the position in a step that has no ids. */
yoke_array *yoke_mrope_positions(struct graph *graph, size_t pairs, struct mrope mrope);

/* x [tokens, width], but an image's token gets the embedding that the step has for it. */
yoke_array *yoke_input_embeds(yoke_array *x);

/* One of ANY_UNARY, item by item. */
yoke_array *yoke_apply(enum operation function, yoke_array *x);

/* These broadcast as NumPy does. */
yoke_array *yoke_add(yoke_array *a, yoke_array *b);
yoke_array *yoke_multiply(yoke_array *a, yoke_array *b);
yoke_array *yoke_divide(yoke_array *a, yoke_array *b);
yoke_array *yoke_maximum(yoke_array *a, yoke_array *b);
yoke_array *yoke_swiglu(yoke_array *gate, yoke_array *up); /* silu(gate) * up */
yoke_array *yoke_shift(yoke_array *x, float term);
yoke_array *yoke_scale(yoke_array *x, float factor);
yoke_array *yoke_clamp(yoke_array *x, float lowest, float highest); /* either may be infinite */

/* Between indices and numbers. Numbers become indices below `index_limit`, which is otherwise 0. */
yoke_array *yoke_cast(yoke_array *x, enum item_type type, size_t index_limit);

yoke_array *yoke_reshape(yoke_array *x, struct shape shape);
yoke_array *yoke_flatten(yoke_array *x); /* [tokens, the rest] */

/* Along the axis that is `place` from the end, where 1 is the last. The axis stays, with size 1. */
yoke_array *yoke_sum(yoke_array *x, size_t place);

/* The rest work along the last axis. */
yoke_array *yoke_slice(yoke_array *x, size_t first, size_t count);
yoke_array *yoke_join(yoke_array *a, yoke_array *b);
yoke_array *yoke_softmax(yoke_array *x);
yoke_array *yoke_rms_norm(yoke_array *x, yoke_array *norm_weight, float epsilon); /* the weight may be NULL */

/* Turns the first pairs of items of x [tokens, heads, width] by the angles whose cosines and
 * sines are [tokens, pairs]. A pair is two neighbours if `adjacent`, else two items `pairs` apart. */
yoke_array *yoke_rope(yoke_array *x, yoke_array *cosines, yoke_array *sines, bool adjacent);

/* The places of the best scores, best first, and the items at such places. Ties go to the earlier. */
yoke_array *yoke_choose(yoke_array *scores, struct top_k choice);
yoke_array *yoke_take(yoke_array *x, yoke_array *places);

/* A table [rows, width] and places [tokens, picks] give [tokens, picks, width]. */
yoke_array *yoke_take_rows(yoke_array *table, yoke_array *places);

/* Each token's [size * size] is a matrix of positive numbers. This normalises its columns, and then, for each
 * further iteration, its rows and its columns again. Epsilon joins each sum. */
yoke_array *yoke_sinkhorn(yoke_array *x, struct sinkhorn settings);

/* [tokens, ..., columns] to [tokens, ..., rows]. With a stack, the axis before the last picks the matrix. */
yoke_array *yoke_matmul(yoke_array *x, const struct weight *weight);
yoke_array *yoke_matmul_transposed(yoke_array *x, const struct weight *weight); /* from rows to columns */

/* [tokens, columns] or [tokens, picks, columns] to [tokens, picks, rows], by the matrices that `places`
 * [tokens, picks] names. */
yoke_array *yoke_matmul_chosen(yoke_array *x, const struct weight *stack, yoke_array *places);

/* Token ids give [tokens, heads * width]: a row of the table for each head's hash of the latest ids. The host
 * reads the rows from disk, whatever the device. */
yoke_array *yoke_ngram_lookup(yoke_array *token_ids, const struct ngram_table *table);

/* For array.h. OP_INDEX_SELECT takes [a, i, c] and indices [a or 1, n] to [a, n, c], and OP_INDEX_ADD
 * reverses that. */
yoke_array *yoke_swap(yoke_array *x);                   /* [a, i, b, j, c] to [a, j, b, i, c] */
yoke_array *yoke_product(yoke_array *a, yoke_array *b); /* [a, m, k] and [a, k, n] to [a, m, n] */

/* A KV cache that holds k [tokens, KV heads, width], and v [tokens, KV heads, value width] or NULL. Any later
 * layer may attend to it. */
yoke_array *yoke_kv_write(yoke_array *k, yoke_array *v, struct kv_cache settings);

/* q [tokens, heads, width] gives [tokens, heads, value width].
 *
 * `sinks` is NULL or [heads]: a logit for each head that joins its softmax, and has no value.
 * `indices` is NULL, or an indexer's for a sparse cache: a query then sees only the entries that they name.
 * A query that sees no key gives zeros. */
yoke_array *yoke_attend(yoke_array *q, yoke_array *cache, yoke_array *sinks, yoke_array *indices,
                        struct attention settings);

/* q [tokens, heads, width] and a sparse cache of one KV head give [tokens, lists, indices], in rising order.
 * While there are too few blocks, the indices count up from 0, and attention ignores those beyond the cache.
 *
 * `weights` is NULL or [tokens, heads], for the heads' scores. `candidates` is NULL or another indexer's
 * list: entries outside it come last. */
yoke_array *yoke_indexer(yoke_array *q, yoke_array *cache, yoke_array *weights, yoke_array *candidates,
                         struct indexer settings);

/* Pools groups of `stride` tokens, each channel apart. The result [tokens, channels] is the mean over the
 * group so far, weighted by the softmax of `logits` plus `bias` [stride, channels], so a group's last token
 * has the whole group's. Both may be NULL. If groups overlap, the inputs have two halves, and the mean is
 * over the first half of the group before and the second of this one. */
yoke_array *yoke_token_pool(yoke_array *x, yoke_array *logits, yoke_array *bias, struct token_pool settings);

/* Each token gets the row of the one before it in its chunk, and the first gets zeros. */
yoke_array *yoke_token_shift(yoke_array *x);

/* Causal attention over a cache of its own. */
yoke_array *yoke_attention(yoke_array *q, yoke_array *k, yoke_array *v, float scale, struct kv_cache cache);

/* Causal, and each channel apart: x [tokens, channels], filter [channels, taps]. */
yoke_array *yoke_convolve(yoke_array *x, yoke_array *filter);

/* For each value head: S = S * decay; S += k (beta * (v - S'k))'; out = S'q. q and k are [tokens, key heads,
 * key width], v and the result [tokens, value heads, value width], decay and beta [tokens, value heads].
 * Or decay is [tokens, value heads, key width], for each row of S. */
yoke_array *yoke_delta_rule(yoke_array *q, yoke_array *k, yoke_array *v, yoke_array *decay, yoke_array *beta);
