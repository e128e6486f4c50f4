/* The ends of a model, and the plain transformer between them that several families are. */
#pragma once

#include "models/blocks/attention.h"
#include "models/blocks/mlp.h"
#include "models/family.h"

/* The second also refuses an activation other than SiLU, and layers with configs of their own. */
struct decoder decoder_sizes(const struct scope *s);
struct decoder decoder_configure(const struct scope *s);

yoke_array *decoder_embed(const struct scope *s, void *decoder);
yoke_array *decoder_head(const struct scope *s, const void *decoder, yoke_array *x);
yoke_array *lm_head(const struct scope *s, const struct decoder *m,
                    yoke_array *x); /* the same, without its norm */

/* cap * tanh(multiplier * logits / cap), or the logits if the cap is 0. */
yoke_array *soft_cap(yoke_array *logits, float multiplier, float cap);

struct transformer {
    struct decoder decoder;
    struct attention_block attention;
    size_t window, first_sliding; /* layers from that one on have the window, unless layer_types differs */
    struct mlp_block mlp;
};

/* Reads what all such families have, and gives no sliding window. `partial_rotary` is rope_configure's. */
struct transformer transformer_configure(const struct scope *s, double partial_rotary);

/* The first half of a layer, and the whole. */
yoke_array *transformer_attend(const struct scope *s, const struct transformer *m, size_t index,
                               yoke_array *x);
yoke_array *transformer_layer(const struct scope *s, void *transformer, size_t index, yoke_array *x);

#define TRANSFORMER_FAMILY(defaults_text, configure_function)                                                \
    {                                                                                                        \
        .size = sizeof(struct transformer), .defaults = (defaults_text), .configure = (configure_function),  \
        .embed = decoder_embed, .layer = transformer_layer, .head = decoder_head,                            \
    }
