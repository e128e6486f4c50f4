/* Rotary position embeddings: default, dynamic, linear, llama3, YaRN, LongRoPE and proportional. */
#pragma once

#include "models/family.h"

struct rope {
    yoke_array *cosines, *sines; /* [tokens, pairs] */
    yoke_array *query_scales;    /* [tokens, 1, 1] for llama_4_scaling_beta, or NULL */
    float all_dim_scale;         /* YaRN's mscale_all_dim as a factor, which is 1 without it */
    yoke_array *frequencies;
    float magnitude;
    bool trailing; /* it rotates a head's last items, and not its first; the family sets it */
    bool adjacent; /* how items pair up; the family sets it */
};

/* For heads of `width`. `partial` is the family's default partial_rotary_factor, or 0 if it
 * rotates whole heads. YaRN may lengthen the decoder's context. */
struct rope rope_configure(const struct scope *s, struct decoder *decoder, size_t width, double partial);

/* For a model with a RoPE for each type of layer. */
struct rope_variant {
    const char *name;      /* of its member in rope_parameters */
    const char *theta_key; /* of older configs */
    bool unscaled;         /* their rope_scaling is for the other type */
    bool is_rotary_width;  /* `width` is what it rotates, whatever partial_rotary_factor says */
    bool unit_magnitude;   /* YaRN's attention_factor is 1 unless it is given */
};

struct rope rope_configure_variant(const struct scope *s, struct decoder *decoder, size_t width,
                                   double partial, const struct rope_variant *variant);

/* Makes it interleaved M-RoPE, which differs only from an image on. */
struct rope rope_multimodal(const struct scope *s, const struct rope *r);

/* The rotation of the position so many tokens earlier, and the opposite rotation. */
struct rope rope_delayed(const struct rope *r, size_t tokens);
struct rope rope_inverse(const struct rope *r);

/* x is [tokens, heads, width]. */
yoke_array *rope(const struct rope *r, yoke_array *x);
