/* Rotary position embeddings: default, dynamic, linear, llama3, YaRN and LongRoPE. */
#pragma once

#include "models/family.h"

struct rope {
    yoke_array *cosines, *sines; /* [tokens, pairs] */
    yoke_array *query_scales;    /* [tokens, 1, 1] for llama_4_scaling_beta, or NULL */
    float all_dim_scale;         /* YaRN's mscale_all_dim as a factor, which is 1 without it */
    bool adjacent;               /* how items pair up; the family sets it */
};

/* For heads of `width`. `partial` is the family's default partial_rotary_factor, or 0 if it
 * rotates whole heads. YaRN may lengthen the decoder's context. */
struct rope rope_configure(const struct scope *s, struct decoder *decoder, size_t width, double partial);

/* x is [tokens, heads, width]. */
yoke_array *rope(const struct rope *r, yoke_array *x);
