/* Gated DeltaNet: attention as a state of fixed size, which each token decays and then corrects. */
#pragma once

#include "models/config.h"

struct delta_net_block {
    size_t key_heads, key_dim, value_heads, value_dim, taps;
    float epsilon;
};

struct delta_net_block delta_net_configure(const struct scope *s, float epsilon);
yoke_array *delta_net(const struct scope *s, const char *name, const struct delta_net_block *d,
                      yoke_array *x);
