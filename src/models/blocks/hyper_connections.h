/* mHC, or manifold-constrained hyper-connections. The residual is several streams, side by side in a row.
 * Each sublayer reads a weighted sum of them, and adds its result to a mix of them by a doubly stochastic
 * matrix. */
#pragma once

#include "models/family.h"

struct hyper_connections {
    struct sinkhorn sinkhorn; /* its size is the number of streams */
    float norm_epsilon;
};

struct hyper_connections hyper_connections_configure(const struct scope *s, const struct decoder *decoder);

/* A sublayer's weights: [tokens, streams] for reading and for adding, and [tokens, from * to] for the mix. */
struct stream_weights {
    yoke_array *pre, *post, *mix;
};

/* The tensors are fn, base and scale, after a prefix such as "attn_hc.". */
struct stream_weights weigh_streams(const struct scope *s, const char *prefix,
                                    const struct hyper_connections *h, yoke_array *streams);

/* `pre` alone, as a head has it. */
yoke_array *weigh_head_streams(const struct scope *s, const char *prefix, const struct hyper_connections *h,
                               yoke_array *streams);

yoke_array *repeat_streams(yoke_array *x, size_t count);
yoke_array *read_streams(yoke_array *streams, yoke_array *weights);
yoke_array *mean_of_streams(yoke_array *streams, size_t count);

/* `y` [tokens, hidden] times each stream's weight. */
yoke_array *spread_to_streams(yoke_array *y, yoke_array *weights);
yoke_array *write_streams(yoke_array *streams, const struct stream_weights *weights, yoke_array *y);

/* An MTP layer's input: a projection of each stream of `state` [tokens, streams, hidden], plus one of the
 * next token's embedding. A checkpoint may have both matrices side by side, as eh_proj. */
yoke_array *project_mtp_streams(const struct scope *s, const char *next_name, yoke_array *next,
                                const char *state_name, yoke_array *state);
