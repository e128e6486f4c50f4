/* Gated DeltaNet: attention as a state of fixed size, which each token decays and then corrects. */
#pragma once

#include "models/config.h"

struct delta_net_block {
    size_t key_heads, key_dim, value_heads, value_dim, taps;
    float epsilon;
    bool interleaved;  /* as in Qwen3-Next, whose two projections go key head by key head */
    bool tiled;        /* value head h has key head h mod key_heads, where usually neighbours share one */
    bool sigmoid_gate; /* on the output, and not SiLU */
};

struct delta_net_block delta_net_configure(const struct scope *s, float epsilon);
yoke_array *delta_net(const struct scope *s, const char *name, const struct delta_net_block *d,
                      yoke_array *x);

/* For other forms of the delta rule. The first is a causal convolution with SiLU, by these rows of a filter.
 * The second normalises and scales q and k, [tokens, heads * width] like v, and runs the rule. */
yoke_array *short_conv(yoke_array *x, yoke_array *filter, size_t first_row);
yoke_array *delta_attention(const struct delta_net_block *d, yoke_array *const qkv[3], yoke_array *log_decay,
                            yoke_array *beta_logits);
